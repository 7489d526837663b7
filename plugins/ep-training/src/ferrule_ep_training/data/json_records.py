"""Reads JSON Lines and JSON, as a stream."""

from __future__ import annotations

import itertools
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.decoded_file import CHUNK, MAX_RECORD, DecodedFile, IsHeader, Record

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,]*")
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items", "train")


def read_json(text: DecodedFile, is_header: IsHeader) -> Iterator[Record]:
    values = _json_values(text)
    first_two = list(itertools.islice(values, 2))
    for line, value in itertools.chain(first_two, values):
        place = text.place(line)
        rows = None
        if isinstance(value, dict):
            rows = _wrapped_rows(place, value, is_header)
            # Among other values, an object of lists is one row, such as a text's words and their tags.
            if rows is None and len(first_two) == 1:
                rows = _rows_of_columns(value)
        if isinstance(value, InvalidArgument):
            yield place, value
        elif rows is None:
            yield from _as_records(place, value)
        else:
            for number, row in enumerate(rows, 1):
                yield from _as_records(f"{place}, record {number}", row)


def _as_records(place: str, value: Any) -> Iterator[Record]:
    """An article in SQuAD's layout gives a record for each question."""
    paragraphs = value.get("paragraphs") if isinstance(value, dict) else None
    if not isinstance(paragraphs, list) or not any(isinstance(item, dict) and "qas" in item for item in paragraphs):
        yield _as_record(place, value)
        return
    for number, paragraph in enumerate(paragraphs, 1):
        questions = paragraph.get("qas") if isinstance(paragraph, dict) else None
        if not isinstance(questions, list) or not all(isinstance(question, dict) for question in questions):
            yield place, InvalidArgument(f"{place}, paragraph {number} has no list of questions under 'qas'")
            continue
        for count, question in enumerate(questions, 1):
            record = {key: question[key] for key in ("id", "question") if key in question}
            record["context"] = paragraph.get("context")
            if "answers" in question:
                record["answers"] = [] if question.get("is_impossible") is True else question["answers"]
            yield f"{place}, paragraph {number}, question {count}", record


def _as_record(place: str, value: Any) -> Record:
    if isinstance(value, str):
        return place, {"text": value}
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return place, {"messages": value}
    return place, value if isinstance(value, dict) else InvalidArgument(f"{place} is not a JSON object")


def _wrapped_rows(place: str, value: dict[str, Any], is_header: IsHeader) -> list[Any] | None:
    """The rows of {"data": [...]}. An object with columns of its own is a row, whatever else it holds."""
    for key in _WRAPPER_KEYS:
        rows = value.get(key)
        if not (isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)):
            continue
        if is_header([name for name, item in value.items() if not isinstance(item, list | dict)]):
            return None
        if not is_header(list(rows[0])) and is_header(list(value)):
            return None
        if others := [name for name, item in value.items() if name != key and isinstance(item, list | dict)]:
            warnings.warn(f"the rows at {place} are those of {key!r}; left out: {others[:20]}", stacklevel=2)
        return rows
    return None


def _rows_of_columns(value: dict[str, Any]) -> list[Any] | None:
    """The rows of an object of columns, as pandas writes by default."""
    columns = list(value.values())
    if columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[key] for name, column in value.items()} for key in columns[0]]
    is_table = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if is_table and "tokens" not in value and any(column and isinstance(column[0], str) for column in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _json_values(text: DecodedFile) -> Iterator[tuple[int, Any]]:
    """The items of one top-level array, or values that follow each other, with their lines."""
    chunks = text.chunks()
    buffer = ""
    position = 0
    line = 1
    repeated_keys: list[str] = []

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs):
            repeated_keys.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return made

    decoder = json.JSONDecoder(object_pairs_hook=make_object)

    def fill() -> bool:
        """At least doubles what is left, so that parsing a value again and again takes linear time."""
        nonlocal buffer, position
        pieces = [buffer[position:]]
        size = 0
        while size <= max(len(pieces[0]), CHUNK) and (piece := next(chunks, "")):
            pieces.append(piece)
            size += len(piece)
        buffer = "".join(pieces)
        position = 0
        return size > 0

    def advance(end: int) -> None:
        nonlocal position, line
        line = line + buffer.count("\n", position, end)
        position = end

    def peek(gap: re.Pattern[str]) -> str:
        while True:
            advance(gap.match(buffer, position).end())  # type: ignore[union-attr]
            if position < len(buffer) or not fill():
                return buffer[position : position + 1]

    in_array = peek(_SPACE) == "[" and not re.match(r'\[\s*\{\s*"(role|content)"', buffer[position:])
    if in_array:
        advance(position + 1)
    while (first := peek(_SEPARATOR)) or in_array:
        if in_array and first == "]":
            in_array = False
            advance(position + 1)
            continue
        repeated_keys.clear()
        try:
            value, end = decoder.raw_decode(buffer, position)
            if repeated_keys:
                value = InvalidArgument(f"{text.place(line)} has the key {repeated_keys[0][:40]!r} twice")
        except (ValueError, RecursionError) as error:
            at = getattr(error, "pos", position)
            is_cut = isinstance(error, json.JSONDecodeError) and not buffer[at:].partition("\n")[2].strip()
            if is_cut and len(buffer) - position > MAX_RECORD:
                raise InvalidArgument(
                    f"the value at {text.place(line)} has over {MAX_RECORD} characters. Use JSON Lines, or one array."
                ) from None
            if is_cut and fill():
                continue
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
            seen = line + buffer.count("\n", position, at)
            where = f" (line {seen})" if seen != line else ""
            problem = InvalidArgument(f"{text.place(line)} is not JSON: {reason}{where}")
            if in_array:
                raise problem from None
            value = problem
            end = buffer.find("\n", position) + 1 or len(buffer)
        yield line, value
        advance(end)
