"""From a text to another, with an encoder and a decoder: summaries, translations, descriptions of data."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array
from ferrule_ep_training import scoring
from ferrule_ep_training.data.examples import Example, Examples, padded
from ferrule_ep_training.data.forms import Form, Role, Row
from ferrule_ep_training.models.config import MODEL_FILE
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.huggingface import DECODER_FILE, ENCODER_FILE
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Head, Report
from ferrule_ep_training.tasks.language import TokenPrediction, answer_targets

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

_SOURCE = Role(
    "source",
    "the source",
    "source src prompt instruction question input inputtext document article dialogue mr text sentence content",
    flags=("prompt", "text"),
)
_TARGET = Role(
    "target",
    "the target",
    "target tgt completion response answer output targettext summary highlights abstract translation ref reference "
    "label",
    flags=("completion", "label"),
    is_target=True,
)
_CONTEXT = Role("context", "the end of the source", "input context passage", flags=("context",))
_SPARE_TOKENS = 16


class SequenceToSequence(TokenPrediction):
    forms = (
        Form(
            "a source and its target",
            (_SOURCE, _TARGET),
            (_CONTEXT,),
            second_text="To add it to the source, give --context-column",
        ),
    )
    head = Head("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM")
    defaults = Defaults(batch_size=16, epochs=3, fewest_steps=0, rate_factor=2)
    metrics = ("rougeL", "rouge1", "rouge2", "exact_match", "loss", "perplexity")
    own_settings = ("prefix",)

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        return bool(config.get("is_encoder_decoder"))

    @classmethod
    def survey(cls, rows: Iterable[Row], settings: Settings) -> Targets:
        """A prediction that runs far past every target is a loop. Few tokens have under two bytes."""
        longest = max(len(row["target"].encode()) for row in rows)
        return Targets(facts={"max_new_tokens": longest // 2 + _SPARE_TOKENS})

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        if not {"input_ids", "decoder_input_ids"} <= {found.name for found in draft.model.inputs}:
            raise InvalidArgument(
                "the model does not take input_ids and decoder_input_ids, so it has no encoder and decoder in one "
                "graph. Give a Hugging Face model such as T5 or BART."
            )

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self._prefix = self.record.get("prefix") or ""
        starts = (self.config.get(name) for name in ("decoder_start_token_id", "bos_token_id", "pad_token_id"))
        self._start = next((token for token in starts if isinstance(token, int)), 0)

    def encode_row(self, row: Row) -> Iterable[Example]:
        text = self._prefix + "\n\n".join(row[role] for role in ("source", "context") if role in row)
        tokens = self.encode_text(text, row["place"])
        targets = self.encode_text(row["target"], row["place"]) if "target" in row else np.zeros(0, np.int32)
        if (end := self.files.end_token) is not None and end not in targets[-1:]:
            targets = np.append(targets[: self.max_length - 1], np.int32(end))
        return [
            Example(len(tokens) + len(targets), len(targets), {"tokens": tokens, "targets": targets}, row.get("target"))
        ]

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        targets = examples.cells("targets", samples)
        shifted = [np.append(self._start, tokens[:-1]) for tokens in targets]
        return [*self.inputs.feed(examples.cells("tokens", samples), None, shifted).values(), *answer_targets(targets)]

    def evaluate(self, passes: Passes, examples: Examples, samples: Array) -> Report:
        report = super().evaluate(passes, examples, samples)
        pairs = zip(map(examples.note, samples), self._write(passes, examples, samples), strict=True)
        rows = [scoring.rouge(a, b) | {"exact_match": float(a.split() == b.split())} for a, b in pairs]
        return Report(report.scores | scoring.means(rows))

    def input_forms(self) -> list[Form]:
        return [dataclasses.replace(self.forms[0], required=(_SOURCE,))]

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{"prediction": text} for text in self._write(passes, examples, np.arange(len(examples)))]

    def _write(self, passes: Passes, examples: Examples, samples: Array) -> list[str]:
        """A source with several references is run once."""
        sources = examples.cells("tokens", samples)
        distinct = list({source.tobytes(): source for source in sources}.values())
        texts: dict[bytes, str] = {}
        for piece in passes.pieces(np.array([len(source) for source in distinct])):
            found = self._generate(passes, [distinct[n] for n in piece])
            texts |= {
                distinct[n].tobytes(): self.text_of(tokens).strip() for n, tokens in zip(piece, found, strict=True)
            }
        for part in passes.gather(texts):
            texts |= part
        return [texts[source.tobytes()] for source in sources]

    def _generate(self, passes: Passes, sources: list[Array]) -> list[list[int]]:
        """The likeliest token at each step. A row that has ended leaves the batch."""
        written = [[self._start] for _ in sources]
        active = np.arange(len(sources))
        cache = self._first_cache(passes, sources) if self.path.with_name(DECODER_FILE).exists() else {}
        stops = list(self.files.stop_tokens)
        for _ in range(min(self.max_new_tokens or self.record.get("max_new_tokens", self.max_length), self.max_length)):
            if cache:
                found = passes.call(DECODER_FILE, cache | {"input_ids": np.array([written[n][-1:] for n in active])})
                cache |= _as_past(found)
            else:
                feed = self.inputs.feed([sources[n] for n in active], None, [np.array(written[n]) for n in active])
                found = passes.call(MODEL_FILE, feed)
            tokens = found[self.outputs[0]][:, -1].argmax(-1)
            goes_on = ~np.isin(tokens, stops)
            if not goes_on.all():
                active = active[goes_on]
                cache = {name: x[goes_on] for name, x in cache.items()}
            if not len(active):
                break
            for n, token in zip(active, tokens[goes_on], strict=True):
                written[n].append(int(token))
        return [tokens[1:] for tokens in written]

    def _first_cache(self, passes: Passes, sources: list[Array]) -> dict[str, Array]:
        tokens, mask = padded(sources, self.inputs.pad_token)
        mask = mask.astype(np.int64)
        cache = _as_past(passes.call(ENCODER_FILE, {"input_ids": tokens, "attention_mask": mask}))
        empty = {name.replace(".encoder.", ".decoder."): x[:, :, :0] for name, x in cache.items()}
        return cache | empty | {"encoder_attention_mask": mask}

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        return super().show(examples, sample) | {"learnt": self.decode(examples.rows("targets", [sample]))}


def _as_past(outputs: Mapping[str, Array]) -> dict[str, Array]:
    return {name.replace("present", "past_key_values"): x for name, x in outputs.items() if name.startswith("present")}
