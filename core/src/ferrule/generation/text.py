"""The files beside a model that turn text into tokens: its tokenizer, chat template and settings."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from ferrule.errors import InvalidArgument, NoSuchFile

_INSTALL = "generating text needs these packages: pip install 'tokenizers>=0.21,<1' jinja2"


class TextFiles:
    """Looks in the model's folder and then in its parent, since hubs keep the model in `onnx/`."""

    def __init__(self, model: Path) -> None:
        self._folders: tuple[Path, ...] = model.absolute().parent, model.absolute().parent.parent
        try:
            import tokenizers
        except ImportError:
            raise InvalidArgument(_INSTALL) from None
        if not tokenizers.__version__.startswith("0."):  # Version 1 has another interface.
            raise InvalidArgument(f"tokenizers {tokenizers.__version__} is installed, but {_INSTALL}")
        path = self.find("tokenizer.json")
        if path is None:
            raise NoSuchFile(f"there is no tokenizer.json beside '{model}'. Copy the model's own into its folder.")
        self._folders = (path.parent,) if path.parent == self._folders[0] else self._folders
        try:
            self.tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing more specific.
            raise InvalidArgument(f"'{path}' is not a tokenizer: {error}") from None
        self._compiled: Any = None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self._tokens, self.runtime = self._json("tokenizer_config.json"), self._json("genai_config.json")
        self.settings = self.runtime.get("model", {}) | self._json("config.json") | self._json("generation_config.json")

    def find(self, name: str) -> Path | None:
        return next((folder / name for folder in self._folders if (folder / name).is_file()), None)

    def _json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        try:
            found = {} if path is None else json.loads(path.read_bytes())
        except ValueError as error:
            raise InvalidArgument(f"'{path}' is not JSON: {error}") from None
        if not isinstance(found, dict):
            raise InvalidArgument(f"'{path}' must hold a JSON object")
        return found

    def _special(self, name: str) -> str:
        token = self._tokens.get(name) or ""
        return str(token.get("content", "") if isinstance(token, dict) else token)

    @property
    def end_token(self) -> int | None:
        """The one that ends a text."""
        named = self.tokenizer.token_to_id(self._special("eos_token"))
        return min(self.stop_tokens, default=None) if named is None else named

    @property
    def stop_tokens(self) -> set[int]:
        given = self.settings.get("eos_token_id")
        tokens = [
            *(given if isinstance(given, list) else [given]),
            self.tokenizer.token_to_id(self._special("eos_token")),
        ]
        return {token for token in tokens if isinstance(token, int)}

    @property
    def context_length(self) -> int | None:
        lengths = (self.settings.get(name) for name in ("context_length", "max_position_embeddings", "n_positions"))
        return next((length for length in lengths if isinstance(length, int)), None)

    @functools.cached_property
    def chat_template(self) -> str | None:
        path, given = self.find("chat_template.jinja"), self._tokens.get("chat_template")
        if isinstance(given, list):
            given = next((entry.get("template") for entry in given if entry.get("name") == "default"), None)
        return path.read_text("utf-8-sig", errors="replace") if path else given

    def encode(self, prompt: str) -> list[int]:
        return list(self.tokenizer.encode(prompt).ids)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return list(self.tokenizer.encode(self.render_chat(messages), add_special_tokens=False).ids)

    def render_chat(self, messages: list[dict[str, str]], *, opens_answer: bool = True) -> str:
        """The template comes with the model, so it runs in Jinja's sandbox."""
        if (template := self.chat_template) is None:
            raise InvalidArgument("the model has no chat template. Use --no-chat to continue the prompt as it is.")
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise InvalidArgument(_INSTALL) from None

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        names = {name: self._special(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        try:
            if self._compiled is None:
                self._compiled = ImmutableSandboxedEnvironment(
                    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
                ).from_string(template, {"raise_exception": refuse, "strftime_now": time.strftime})
            return self._compiled.render(names, messages=messages, add_generation_prompt=opens_answer)
        except Exception as error:  # A template can raise anything.
            raise InvalidArgument(f"the model's chat template failed: {error}. Try --no-chat.") from None

    def stream(self, context: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """A character that spans tokens comes once it is whole."""
        from tokenizers.decoders import DecodeStream

        decoder = DecodeStream(skip_special_tokens=True)
        for token in context[-8:]:  # Whether a word gets its space depends on what came before.
            decoder.step(self.tokenizer, token)
        return filter(None, (decoder.step(self.tokenizer, token) for token in tokens))
