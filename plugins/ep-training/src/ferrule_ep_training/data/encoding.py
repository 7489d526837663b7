"""Turns rows into examples."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.generation.text import TextFiles
from ferrule_ep_training.data.examples import IGNORED, ExampleWriter
from ferrule_ep_training.data.files import Record
from ferrule_ep_training.data.rows import BadRows

_PASSAGE = 1 << 16  # Characters of plain text that are tokenized at once.
# Between a word and the single space before the next, where no common tokenizer joins anything.
_LAST_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)


class TextEncoder:
    def __init__(self, files: TextFiles, writer: ExampleWriter, max_length: int, *, skips_bad_rows: bool) -> None:
        self._files, self._writer, self._max_length, self._skips = files, writer, max_length, skips_bad_rows
        self._too_long, self._first_too_long = 0, ""

    def encode(self, rows: Iterable[dict[str, Any]], labels: Sequence[str] | None) -> None:
        first = next(rows := iter(rows))
        rows, bad = itertools.chain([first], rows), BadRows(skips=self._skips)
        if "piece" in first:
            self._pack(self._plain_text(row["piece"] for row in rows))
        elif labels is None and "text" in first:
            self._pack(self._files.encode(row["text"]) + self._end() for row in rows)
        else:
            numbers = {label: number for number, label in enumerate(labels or ())}
            for row in rows:
                try:
                    self._add_answer(row) if labels is None else self._add_labelled(row, numbers)
                except InvalidArgument as error:
                    bad.add(InvalidArgument(f"{row['place']}: {error}"))
        bad.report()
        if self._too_long:
            warnings.warn(
                f"examples cut to {self._max_length} tokens: {self._too_long}, first at {self._first_too_long}. "
                "Raise --max-length if the model allows it.",
                stacklevel=2,
            )
        self._too_long, self._first_too_long = 0, ""

    def _end(self) -> list[int]:
        return [] if self._files.end_token is None else [self._files.end_token]

    def _note_cut(self, place: str) -> None:
        self._too_long, self._first_too_long = self._too_long + 1, self._first_too_long or place

    def _add_labelled(self, row: dict[str, Any], numbers: dict[str, int]) -> None:
        if row["label"] not in numbers:
            raise InvalidArgument(f"the label {row['label']!r} is not in the training data")
        tokens, is_cut = encode_within(self._files, row["text"], self._max_length)
        if is_cut:
            self._note_cut(row["place"])
        label = np.array([numbers[row["label"]]], np.int64)
        self._writer.add(len(tokens), 1, {"tokens": np.array(tokens, np.int32), "labels": label})

    def _add_answer(self, row: dict[str, Any]) -> None:
        if "messages" in row:
            tokens, is_answer = self._chat(row["messages"])
        elif self._files.chat_template:
            turns = (("user", row["prompt"]), ("assistant", row["completion"]))
            tokens, is_answer = self._chat([{"role": role, "content": content} for role, content in turns])
        else:  # The prompt gets the tokens that it will have when it is asked.
            prompt, answer = self._files.encode(row["prompt"]), self._tokens(row["completion"]) + self._end()
            tokens, is_answer = prompt + answer, [False] * len(prompt) + [True] * len(answer)
        if not any(is_answer[1 : self._max_length + 1]):
            raise InvalidArgument(f"its answer does not start within {self._max_length} tokens (see --max-length)")
        if len(tokens) > self._max_length + 1:
            self._note_cut(row["place"])
        self._add_sequence(tokens[: self._max_length + 1], is_answer[: self._max_length + 1])

    def _tokens(self, text: str) -> list[int]:
        return list(self._files.tokenizer.encode(text, add_special_tokens=False).ids)

    def _chat(self, messages: list[dict[str, str]]) -> tuple[list[int], list[bool]]:
        if not self._files.chat_template:
            raise InvalidArgument("the model has no chat template. Use prompt and completion columns, or a chat model")
        whole, spans = self._files.render_chat(messages, opens_answer=False), []
        for n, message in enumerate(messages):
            if n and message["role"] == "assistant":
                before = self._files.render_chat(messages[:n])
                through = self._files.render_chat(messages[: n + 1], opens_answer=False)
                if not (whole.startswith(through) and through.startswith(before)):
                    raise InvalidArgument("the chat template rewrites earlier turns, so the answers cannot be found")
                spans.append((len(before), len(through)))
        encoded = self._files.tokenizer.encode(whole, add_special_tokens=False)
        return encoded.ids, [any(start < end <= stop for start, stop in spans) for _, end in encoded.offsets]

    def _add_sequence(self, tokens: Sequence[int], counts: Sequence[bool] | None = None) -> None:
        ids = np.array(tokens, np.int32)
        targets = ids[1:] if counts is None else np.where(counts[1:], ids[1:], IGNORED).astype(np.int32)
        self._writer.add(len(targets), int((targets != IGNORED).sum()), {"tokens": ids[:-1], "targets": targets})

    def _plain_text(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        held, size = list[str](), 0
        for piece in pieces:
            held.append(piece)
            size += len(piece)
            if size >= _PASSAGE:
                text = "".join(held)
                end = found.end() if (found := _LAST_BREAK.match(text)) else len(text)
                yield self._tokens(text[:end])
                held, size = [text[end:]], 0
        yield self._tokens("".join(held))

    def _pack(self, texts: Iterable[list[int]]) -> None:
        """Blocks overlap by one token, so each token but the very first is a target once."""
        tokens: list[int] = []
        for text in texts:
            tokens += text
            whole = (len(tokens) - 1) // self._max_length * self._max_length
            for start in range(0, whole, self._max_length):
                self._add_sequence(tokens[start : start + self._max_length + 1])
            del tokens[: max(whole, 0)]
        if len(tokens) > 1:
            self._add_sequence(tokens)


def encode_within(files: TextFiles, text: str, max_length: int) -> tuple[list[int], bool]:
    """A text's tokens, cut before the special ones are added, and whether it was cut."""
    encoded = files.tokenizer.encode(text, add_special_tokens=False)
    room = max(max_length - files.tokenizer.num_special_tokens_to_add(False), 1)
    is_cut = len(encoded) > room
    encoded.truncate(room)
    if not (tokens := files.tokenizer.post_process(encoded).ids):
        raise InvalidArgument("the text has no tokens")
    return tokens, is_cut


def encode_tensors(records: Iterable[Record], model: Model, writer: ExampleWriter, shapes: dict[str, Any]) -> None:
    """Each record holds one sample of each of the model's inputs. `shapes` remembers those of the first."""
    for place, record in records:
        if isinstance(record, InvalidArgument):
            raise record
        columns = {}
        for found in model.inputs:
            if not isinstance(record, dict) or found.name not in record:
                raise InvalidArgument(f"{place} has no column for the model's input '{found.name}'")
            dtype = found.type.dtype.numpy  # type: ignore[union-attr]
            try:
                given = np.asarray(record[found.name])
                given = given.astype(dtype) if given.dtype.kind == "U" else given
                columns[found.name] = given.astype(dtype, casting="same_kind")[None]
            except (TypeError, ValueError, OverflowError) as error:
                raise InvalidArgument(f"{place}: '{found.name}' must hold numbers of type {dtype}: {error}") from None
            declared = (found.shape or (None, *given.shape))[1:]
            fits = len(declared) == given.ndim and all(
                size == actual for size, actual in zip(declared, given.shape, strict=True) if isinstance(size, int)
            )
            if not fits or shapes.setdefault(found.name, given.shape) != given.shape or not given.size:
                wanted = list(shapes.get(found.name, declared))
                raise InvalidArgument(f"{place}: '{found.name}' has the shape {list(given.shape)}, not {wanted}")
        writer.add(1, 1, columns)
