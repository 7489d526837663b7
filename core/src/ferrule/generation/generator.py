"""Opens a language model's folder, and turns prompts into jobs."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import read_model
from ferrule.generation import speech
from ferrule.generation.decoder import Decoder
from ferrule.generation.encoder import PromptEncoder
from ferrule.generation.jobs import Job
from ferrule.generation.layouts import find_layout
from ferrule.generation.results import Generation
from ferrule.generation.scheduler import Scheduler
from ferrule.generation.settings import Settings, settings_of
from ferrule.generation.signature import Signature
from ferrule.generation.text import TextFiles, piece_decoder
from ferrule.graph import Array
from ferrule.session.options import SessionOptions
from ferrule.session.session import InferenceSession


class Generator:
    """A language model with its tokenizer. Threads may share it, and their prompts then share its steps.

    `model` is a folder, or the decoder's file in it. `options` and `providers` are those of `InferenceSession`. At most
    `max_batch` prompts take a step together; the others wait.

    A prompt is a text or a list of tokens. For a speech model it is a WAV file, or an array of floats at 16 kHz. The
    keywords of each method are the fields of `Settings`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: SessionOptions | None = None,
        providers: Any = None,
        *,
        max_batch: int = 16,
    ) -> None:
        if not isinstance(max_batch, numbers.Integral) or max_batch < 1:
            raise InvalidArgument(f"max_batch is {max_batch!r}, but must be a positive integer")
        layout = find_layout(Path(model))
        self._files: TextFiles = TextFiles(layout.decoder)
        session = InferenceSession(layout.decoder, options, providers)
        self._refuse_classifier(session, model)
        starter, encoder = (
            InferenceSession(path, options, providers) if path else None for path in (layout.starter, layout.encoder)
        )
        signature = Signature(read_model(layout.decoder), self._files.settings)
        self._encoder: PromptEncoder | None = PromptEncoder(encoder) if encoder else None
        self._decoder: Decoder = Decoder(session, signature, starter, session._engine.providers[0].provider.device)
        self._scheduler: Scheduler = Scheduler(self._decoder, max_batch)

    def generate(self, prompt: Any, **settings: Any) -> Any:
        """A finished `Generation`. For a list of prompts it is a list, and they share their steps."""
        is_list = isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], numbers.Number))
        chosen = settings_of(settings)
        found = []
        for number, each in enumerate(prompt if is_list else [prompt]):
            found.append(self._submit(each, chosen))
            if number >= self._scheduler.max_batch:  # So that only a few prompts' encodings wait in memory.
                found[number - self._scheduler.max_batch]._finished()
        for generation in found:
            generation._finished()
        return found if is_list else found[0]

    def stream(self, prompt: Any, **settings: Any) -> Generation:
        """It runs as you read it, and whenever another prompt takes a step."""
        return self._submit(prompt, settings_of(settings))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Generation:
        """`stream`, for the assistant's next turn. The cache of earlier turns is used again.

        `tools` are JSON schemas, and `variables` are others that the template reads, such as `enable_thinking`.
        """
        template = self._files.chat_template
        if template is None:
            raise InvalidArgument("the model has no chat template")
        if isinstance(messages, str) or not messages or not all(isinstance(turn, Mapping) for turn in messages):
            raise InvalidArgument("messages must be a list such as [{'role': 'user', 'content': 'Hello'}]")
        text = template.render(messages, add_generation_prompt=True, **{**(variables or {}), "tools": tools})
        return self._submit(self._files.encode(text, add_special_tokens=False), settings_of(settings))

    def _submit(self, prompt: Any, settings: Settings) -> Generation:
        files = self._files
        source = None
        if self._encoder is None:
            tokens = self._tokens(prompt, spare=1)
        elif self._encoder.hears:
            source = self._encoder.hear(prompt, files.settings.get("num_mel_bins"))
            tokens = self._speech_task(source, settings)
        else:
            source = self._encoder.read(self._tokens(prompt, spare=0))
            starts = (files.settings.get(f"{name}_token_id") for name in ("decoder_start", "bos", "pad"))
            tokens = [next((token for token in starts if token is not None), 0)]
        context = files.settings.get("max_target_positions") or files.context_length
        room = settings.max_tokens if context is None else min(settings.max_tokens, context - len(tokens))
        ends = files.stop_tokens if settings.end_tokens is None else set(settings.end_tokens)
        own = {} if source is None else files.settings
        job = Job(tokens, source, settings, own, ends, room, piece_decoder(files.tokenizer, tokens))
        generation = Generation(job, self._scheduler)
        self._scheduler.submit(job)
        return generation

    def _tokens(self, prompt: Any, spare: int) -> list[int]:
        if isinstance(prompt, str):
            tokens = self._files.encode(prompt.encode(errors="replace").decode())  # A lone surrogate is no character.
        elif isinstance(prompt, list | tuple | np.ndarray) and all(map(_is_token, prompt)):
            tokens = list(map(int, prompt))
        else:
            raise InvalidArgument(f"a prompt is a text or a list of tokens, not {prompt!r:.80}. Messages go to `chat`.")
        context = self._files.context_length
        if not tokens:
            raise InvalidArgument("the prompt has 0 tokens. Give a longer one.")
        if context is not None and len(tokens) + spare > context:
            raise InvalidArgument(
                f"the prompt has {len(tokens)} tokens, and the model reads at most {context}. Give a shorter one."
            )
        return tokens

    def _speech_task(self, source: Mapping[str, Array], settings: Settings) -> list[int]:
        vocabulary = {
            token.content: number for number, token in self._files.tokenizer.get_added_tokens_decoder().items()
        }
        if "<|startoftranscript|>" not in vocabulary:
            raise InvalidArgument("of the models that take sound, Ferrule drives only Whisper")
        is_multilingual = self._files.settings.get("is_multilingual", True)
        return speech.task_tokens(
            vocabulary, settings, is_multilingual, lambda start: self._decoder.start(source).read([start])
        )

    def _refuse_classifier(self, session: InferenceSession, name: object) -> None:
        labels = self._files.settings.get("id2label")
        shape = session.get_outputs()[0].shape
        if isinstance(labels, dict) and shape and shape[-1] == len(labels) < self._files.tokenizer.get_vocab_size():
            raise InvalidArgument(f"'{name}' scores {len(labels)} labels, not the next token. Use `ferrule classify`.")


def _is_token(x: object) -> bool:
    return isinstance(x, numbers.Integral) and int(x) >= 0
