"""Turns rows of text into examples."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.generation.text import TextFiles
from ferrule.graph import Array
from ferrule_ep_training.data.chats import Chat
from ferrule_ep_training.data.columns import is_ignored, listing
from ferrule_ep_training.data.examples import IGNORED, ExampleWriter
from ferrule_ep_training.data.labels import LITERAL_ADVICE, marks_no_label
from ferrule_ep_training.data.notices import Notices
from ferrule_ep_training.settings import Settings

_PASSAGE = 1 << 16  # Characters of plain text that are tokenized at once.
# Between a word and the single space before the next, where no common tokenizer joins anything.
_LAST_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_COLUMNS = ("messages", "system", "tools", "documents", "variables")
# Without one of these, an answer is wrong or has no cause. Any other field that a template omits is reported.
_ESSENTIAL_FIELDS = ("tool_calls", "function_call", "tools", "documents", "reasoning_content", "reasoning", "thinking")


class TextEncoder:
    """Writes the examples of one part of the data: that to train on, or that to evaluate on."""

    def __init__(self, files: TextFiles, writer: ExampleWriter, settings: Settings) -> None:
        assert settings.max_length is not None
        self._files = files
        self._writer = writer
        self._settings = settings
        self._max_length = settings.max_length
        self._notices = Notices(skips_bad_rows=settings.skip_bad_rows)

    def encode(self, rows: Iterable[dict[str, Any]], labels: Sequence[str] | None) -> None:
        numbers = {label: number for number, label in enumerate(labels or ())}
        for kind, group in itertools.groupby(rows, _kind):
            if kind == "text":
                self._pack(self._files.encode(row["text"]) + self._end() for row in group)
            elif kind != "example":
                self._pack(self._plain_text(row["piece"] for row in group))
            else:
                for row in group:
                    self._add_example(row, numbers)
        self._notices.report()

    def _add_example(self, row: dict[str, Any], numbers: dict[str, int]) -> None:
        try:
            if "label" in row:
                self._add_labelled(row, numbers)
            else:
                self._add_answers(row)
        except InvalidArgument as error:
            self._notices.bad_row(InvalidArgument(f"{row['place']}: {error}"))

    def _end(self) -> list[int]:
        return [] if self._files.end_token is None else [self._files.end_token]

    def _note_cut(self, place: str) -> None:
        advice = "Raise --max-length if the model allows it."
        self._notices.count(f"examples cut to {self._max_length} tokens", place, advice)

    def _add_labelled(self, row: dict[str, Any], numbers: dict[str, int]) -> None:
        label = row["label"]
        if label not in numbers:
            if self._settings.literal_labels or not marks_no_label(label):
                raise InvalidArgument(f"the label {label!r} is not in the training data")
            self._notices.count(
                f"rows left out because {label!r} marks them as unlabelled", row["place"], LITERAL_ADVICE
            )
            return
        encoded = encode_within(self._files, row["text"], row.get("text_pair"), self._max_length)
        if encoded.is_cut:
            self._note_cut(row["place"])
        columns: dict[str, Array] = {
            "tokens": np.array(encoded.tokens, np.int32),
            "labels": np.array([numbers[label]], np.int64),
        }
        if "text_pair" in row:
            columns["token_types"] = np.array(encoded.types, np.int8)
        self._writer.add(len(encoded.tokens), 1, columns)

    def _add_answers(self, row: dict[str, Any]) -> None:
        if self._files.chat_template or any(column in row for column in _CHAT_COLUMNS):
            sequences = list(self._chat(row))
        else:  # The prompt gets the tokens that it will have when it is asked.
            prompt = self._files.encode(_prompt(row))
            answer = self._tokens(row["completion"]) + self._end()
            sequences = [(prompt + answer, [False] * len(prompt) + [True] * len(answer))]
        room = self._max_length + 1  # The last token is only a target.
        fitting = [(tokens, is_answer) for tokens, is_answer in sequences if any(is_answer[1:room])]
        if sequences and not fitting:
            raise InvalidArgument(f"its answer does not start within {self._max_length} tokens (see --max-length)")
        if any(len(tokens) > room for tokens, _ in sequences):
            self._note_cut(row["place"])
        for tokens, is_answer in fitting:
            self._add_sequence(tokens[:room], is_answer[:room])

    def _tokens(self, text: str) -> list[int]:
        return self._files.encode(text, add_special_tokens=False)

    def _chat(self, row: dict[str, Any]) -> Iterator[tuple[list[int], list[bool]]]:
        """Tokens, and whether each is part of an answer."""
        if self._files.chat_template is None:
            if "messages" in row:
                advice = "Use prompt and completion columns, or a chat model"
            else:
                advice = "Use a chat model, or leave the system message and the tools out with --ignore-column"
            raise InvalidArgument(f"the model has no chat template. {advice}")
        messages = [
            {
                key: value
                for key, value in turn.items()
                if key in ("role", "content") or not is_ignored(key, self._settings)
            }
            for turn in _messages(row)
        ]
        variables = row.get("variables", {}) | {name: row[name] for name in ("tools", "documents") if name in row}
        try:
            chat = Chat(self._files.chat_template, messages, variables)
        except InvalidArgument as error:
            if any("tool_calls" in turn for turn in messages):
                raise InvalidArgument(f"{error}. This chat has 'tool_calls', which it may not support") from None
            raise
        self._account_for(chat, messages, row["place"])
        for transcript in chat.transcripts():
            encoded = self._files.tokenizer.encode(transcript.text, add_special_tokens=False)
            ends = [end for _, end in encoded.offsets]
            yield encoded.ids, [any(start < end <= stop for start, stop in transcript.answers) for end in ends]

    def _account_for(self, chat: Chat, messages: list[dict[str, Any]], place: str) -> None:
        """Refuses or counts each part of a chat that will not be learnt as the user may expect."""
        omitted = list(dict.fromkeys(chat.unrendered()))
        if essential := [field for field, _ in omitted if field in _ESSENTIAL_FIELDS]:
            flags = " ".join(f"--ignore-column {field}" for field in essential)
            raise InvalidArgument(
                f"the model's chat template leaves out {listing(essential)}. "
                f"Use a model whose template does not, or give {flags}"
            )
        for field, role in omitted:
            self._notices.count(
                f"chats in which the template leaves out all or part of {field!r} in a turn by {role!r}", place
            )
        if messages[0]["role"] == "assistant":
            self._notices.count("opening turns by the assistant, which answer nothing and are not learnt", place)
        if messages[-1]["role"] != "assistant":
            self._notices.count("chats whose last turn has no answer to learn", place)
        for turn in messages:
            if turn["role"] not in _USUAL_ROLES:
                self._notices.count(f"turns by {turn['role']!r}, which are read but not learnt as answers", place)
            elif turn["role"] == "assistant" and not turn.get("weight", 1):
                self._notices.count("answers that are not learnt because their weight is 0", place)

    def _add_sequence(self, tokens: Sequence[int], counts: Sequence[bool] | None = None) -> None:
        ids = np.array(tokens, np.int32)
        targets = ids[1:] if counts is None else np.where(counts[1:], ids[1:], IGNORED).astype(np.int32)
        self._writer.add(len(targets), int((targets != IGNORED).sum()), {"tokens": ids[:-1], "targets": targets})

    def _plain_text(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        held: list[str] = []
        size = 0
        for piece in pieces:
            held.append(piece)
            size += len(piece)
            if size >= _PASSAGE:
                text = "".join(held)
                end = found.end() if (found := _LAST_BREAK.match(text)) else len(text)
                yield self._tokens(text[:end])
                held = [text[end:]]
                size = 0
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


def _kind(row: dict[str, Any]) -> str:
    """Neighbours of one kind are packed together. Each plain file is a kind of its own, so that none runs on."""
    if "piece" in row:
        return row["place"]
    return "text" if "text" in row and "label" not in row else "example"


def _prompt(row: dict[str, Any]) -> str:
    return f"{row['prompt']}\n\n{row['context']}" if "context" in row else row["prompt"]


def _messages(row: dict[str, Any]) -> list[dict[str, Any]]:
    if "messages" in row:
        messages = row["messages"]
    else:
        messages = [{"role": "user", "content": _prompt(row)}, {"role": "assistant", "content": row["completion"]}]
    system = {"role": "system", "content": row.get("system")}
    return [system, *messages] if "system" in row and messages[0] != system else messages


@dataclass(frozen=True)
class EncodedText:
    tokens: list[int]
    types: list[int]  # Which text of a pair each token belongs to.
    is_cut: bool


def encode_within(files: TextFiles, text: str, pair: str | None, max_length: int) -> EncodedText:
    """The tokens are cut before the special ones are added. Of a pair, the longer text is cut first."""
    parts = [files.tokenizer.encode(part, add_special_tokens=False) for part in (text, pair) if part is not None]
    room = max(max_length - files.tokenizer.num_special_tokens_to_add(pair is not None), len(parts))
    is_cut = sum(map(len, parts)) > room
    for done, part in enumerate(sorted(parts, key=len)):
        part.truncate(room // (len(parts) - done))
        room -= len(part)
    encoded = files.tokenizer.post_process(parts[0], None if pair is None else parts[1])
    if not encoded.ids:
        raise InvalidArgument("the text has no tokens")
    return EncodedText(encoded.ids, encoded.type_ids, is_cut)
