"""Continues a text: all of a plain one, or only the answers of a chat."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ferrule.graph import Array
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.answers import CONTEXT, PROMPT, TEMPLATE_ROLES, next_token_example
from ferrule_ep_training.data.examples import Example, Examples
from ferrule_ep_training.data.forms import TEXT, Form, Role, Row
from ferrule_ep_training.tasks.base import Defaults
from ferrule_ep_training.tasks.language import MESSAGES, Decoder, answer_targets

_PASSAGE = 1 << 16  # Characters of plain text that are tokenized at once.
# Between a word and the single space before the next, where no common tokenizer joins anything.
_LAST_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)
_KIND = "text to continue"
_COMPLETION = Role(
    "completion",
    "the answer",
    "completion response answer output",
    cells.text_or_turns,
    ("completion",),
    is_target=True,
)
_VERDICT = Role(
    "verdict",
    "the verdict on the answer",
    "label labels accepted correct iscorrect score rating reward",
    cells.verdict,
    ("verdict",),
)


class CausalLanguageModel(Decoder):
    forms = (
        Form(_KIND, (MESSAGES,), (*TEMPLATE_ROLES, _VERDICT)),
        Form(
            _KIND,
            (PROMPT, _COMPLETION),
            (CONTEXT, *TEMPLATE_ROLES, _VERDICT),
            second_text="To add it to the prompt, give --context-column",
        ),
        Form(_KIND, (TEXT,), is_last_resort=True),
    )
    defaults = Defaults(batch_size=8, epochs=3, fewest_steps=0, lora_rate=5e-4)
    metrics = ("loss", "perplexity")

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        return not config.get("is_encoder_decoder")

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        return super().recognizes(config) or "LMHeadModel" in str(config.get("architectures"))

    def encode(self, rows: Iterable[Row]) -> Iterator[Example]:
        for kind, group in itertools.groupby(rows, _kind):
            if kind == "text":
                yield from self._blocks(self.files.encode(row["text"]) + self.answers.end for row in group)
            elif kind == "answers":
                yield from super().encode(group)
            else:
                yield from self._blocks(self._plain_text(row["piece"] for row in group))

    def encode_row(self, row: Row) -> Iterable[Example]:
        return self.answers.examples(row)

    def _plain_text(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        held: list[str] = []
        size = 0
        for piece in pieces:
            held.append(piece)
            size += len(piece)
            if size >= _PASSAGE:
                text = "".join(held)
                end = found.end() if (found := _LAST_BREAK.match(text)) else len(text)
                yield self.answers.tokens(text[:end])
                held = [text[end:]]
                size = 0
        yield self.answers.tokens("".join(held))

    def _blocks(self, texts: Iterable[list[int]]) -> Iterator[Example]:
        """They overlap by one token, so each token but the very first is a target once."""
        tokens: list[int] = []
        for text in texts:
            tokens += text
            whole = (len(tokens) - 1) // self.max_length * self.max_length
            for start in range(0, whole, self.max_length):
                yield next_token_example(tokens[start : start + self.max_length + 1])
            del tokens[: max(whole, 0)]
        if len(tokens) > 1:
            yield next_token_example(tokens)

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return [*self.feed(examples, samples), *answer_targets(examples.cells("targets", samples))]

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        return {"learnt in « »": self.marked(examples.rows("tokens", [sample]), examples.rows("targets", [sample]))}

    def suggestion(self, out: str) -> str:
        return f"ferrule generate {shlex.quote(out)} --prompt 'some text'"


def _kind(row: Row) -> str:
    """Neighbours of one kind are cut into blocks together. Each plain file is a kind of its own, so none runs on."""
    if "piece" in row:
        return row["place"]
    return "text" if "text" in row else "answers"
