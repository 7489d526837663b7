"""Finds the columns that a task needs, and checks each row."""

from __future__ import annotations

import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.files import Record, read_records
from ferrule_ep_training.settings import Settings

# The usual names of each role, best first.
_NAMES = {
    "text": "text sentence content review utterance query message comment tweet document body input question",
    "label": "label labels category class target intent sentiment topic tag",
    "prompt": "prompt instruction question input query",
    "completion": "completion response answer output",
    "messages": "messages conversations conversation chat",
}
_FORMS = (("messages",), ("prompt", "completion"), ("text", "label"), ("text",))
_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_LONGEST_NAME = 200
_SECOND_TEXTS = {"input", "context", "system"}


def _plain(name: object) -> str:
    return re.sub(r"[\s_\-\"\ufeff]+", "", str(name)).casefold()


def records(data: Any, settings: Settings) -> Iterator[Record]:
    """`data` is a path, a Ray Data dataset, a pandas frame, a dict of columns or an iterable of dicts."""
    if isinstance(data, str | os.PathLike):
        return read_records(Path(data), settings.encoding, lambda cells: _is_header(cells, settings))
    if hasattr(data, "iter_batches") and hasattr(data, "context"):
        data = data.copy(data, _deep_copy=True)
        data.context.execution_options.preserve_order = True  # Or no checkpoint would fit a second reading.
        data = data.iter_rows()
    elif isinstance(data, Mapping) or hasattr(data, "itertuples"):
        names = list(data.keys())
        if len({len(data[name]) for name in names}) > 1:
            raise InvalidArgument(f"the columns differ in length: { {name: len(data[name]) for name in names} }")
        data = (dict(zip(names, row, strict=True)) for row in zip(*(data[name] for name in names), strict=True))
    if not isinstance(data, Iterable):
        raise InvalidArgument(f"the data must be a path, a dataset, columns or rows, not {type(data).__name__}")
    return (
        (f"row {n}", dict(row) if isinstance(row, Mapping) else InvalidArgument(f"row {n} is not a dict"))
        for n, row in enumerate(data, 1)
    )


def _column(role: str, names: Iterable[str], settings: Settings) -> str | None:
    names = list(names)
    asked = getattr(settings, f"{role}_column")
    if asked in names:
        return asked
    taken = {_plain(name) for other in _NAMES if other != role and (name := getattr(settings, f"{other}_column"))}
    wishes = [_plain(asked)] if asked else [wish for wish in _NAMES[role].split() if wish not in taken]
    spelled = {_plain(name): name for name in reversed(names) if len(str(name)) <= _LONGEST_NAME}
    return next((spelled[wish] for wish in wishes if wish in spelled), None)


def _is_header(cells: Sequence[str], settings: Settings) -> bool:
    return any(_column(role, cells, settings) for role in _NAMES)


def _choose_columns(place: str, names: Sequence[str], settings: Settings) -> dict[str, str]:
    found = {role: _column(role, names, settings) for role in _NAMES}
    asked = {role for role in _NAMES if getattr(settings, f"{role}_column")}
    have = f"the columns at {place} are {', '.join(repr(name[:40]) for name in map(str, names[:20]))}"
    for role in sorted(asked):
        if found[role] is None:
            raise InvalidArgument(f"there is no column {getattr(settings, f'{role}_column')!r}: {have}")
    for form in _FORMS:
        task = "classification" if "label" in form else "causal-lm"
        if all(found[role] for role in form) and asked <= set(form) and settings.task in (None, task):
            if form == ("text",) and len(names) > 1 and settings.task is None:
                raise InvalidArgument(
                    f"{have}. Give --label-column to classify, or --task causal-lm to model the text."
                )
            columns = {role: str(found[role]) for role in form}
            if "prompt" in form and (
                unused := [n for n in names if _plain(n) in _SECOND_TEXTS - {_plain(columns["prompt"])}]
            ):
                warnings.warn(f"the column {unused[0]!r} is not used. To use it, join it to the prompt.", stacklevel=2)
            return columns
    raise InvalidArgument(
        f"{have}. They must be text and label, prompt and completion, messages, or text alone. "
        "Add a header, or name them with --text-column, --label-column and the like."
    )


def _text(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, float) or (isinstance(value, str) and not value.strip()):
        raise ValueError("is empty")
    if not isinstance(value, str):
        raise ValueError(f"is a {type(value).__name__}, but must be text")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise ValueError("holds half of a surrogate pair")
    return str(value)


def _label(value: Any) -> str:
    """Spreadsheets and pandas turn the class 1 into 1.0."""
    value = value.item() if isinstance(value, np.generic) else value
    name = str(value).lower() if isinstance(value, bool) else _text(value).strip()
    return name.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", name) else name


def _messages(value: Any) -> list[dict[str, str]]:
    try:
        turns = json.loads(value) if isinstance(value, str) else value
        pairs = [(turn.get("role", turn.get("from")).lower(), turn.get("content", turn.get("value"))) for turn in turns]
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise ValueError("must be a list of objects, each with a role and a content") from None
    try:
        messages = [{"role": _SPEAKERS.get(role, role), "content": text and _text(text)} for role, text in pairs]
    except ValueError as error:
        raise ValueError(f"has a content that {error}") from None
    if any(not isinstance(turn["content"], str) for turn in messages):
        raise ValueError("has a message whose content is not text")
    if not any(turn["role"] == "assistant" for turn in messages[1:]):
        raise ValueError("has no answer by the assistant to learn")
    return messages


_CHECKS = {"text": _text, "prompt": _text, "completion": _text, "label": _label, "messages": _messages}


class BadRows:
    """Stops at the first, or counts them."""

    def __init__(self, *, skips: bool) -> None:
        self._skips, self._count, self._first = skips, 0, list[str]()

    def add(self, error: InvalidArgument) -> None:
        if not self._skips:
            raise InvalidArgument(f"{str(error).removesuffix('.')}. Mend it, or use --skip-bad-rows.") from None
        self._count += 1
        self._first += [str(error)][: 5 - len(self._first)]

    def report(self) -> None:
        if self._count:
            warnings.warn("\n  ".join([f"bad rows left out: {self._count}. The first:", *self._first]), stacklevel=2)


def read_rows(data: Any, settings: Settings) -> Iterator[dict[str, Any]]:
    """Checked rows, keyed by role, with their "place". A piece of a plain text has the role "piece"."""
    columns, bad, count = dict[str, str](), BadRows(skips=settings.skip_bad_rows), 0
    for place, record in records(data, settings):
        if isinstance(record, InvalidArgument):
            bad.add(record)
        elif isinstance(record, str):
            if settings.task == "classification" or settings.label_column:
                raise InvalidArgument(f"{place} is plain text, which has no labels. A table's name must end in .csv.")
            count += 1
            yield {"place": place, "piece": record}
        else:
            columns = columns or _choose_columns(place, list(record), settings)
            row = {"place": place}
            for role, name in columns.items():
                try:
                    row[role] = _CHECKS[role](record.get(name))  # type: ignore[assignment]
                except ValueError as error:
                    bad.add(InvalidArgument(f"{place}: {name!r} {error if name in record else 'is missing'}"))
                    break
            else:
                count += 1
                yield row
    bad.report()
    if not count:
        raise InvalidArgument(f"{f'{str(data)!r}' if isinstance(data, str | os.PathLike) else 'the data'} has no rows")
