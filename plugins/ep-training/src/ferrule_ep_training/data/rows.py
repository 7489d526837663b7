"""Reads the user's data as checked rows."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.columns import Columns, asked_columns, is_header
from ferrule_ep_training.data.decoded_file import Record
from ferrule_ep_training.data.files import read_records
from ferrule_ep_training.data.notices import Notices
from ferrule_ep_training.paths import local_path
from ferrule_ep_training.settings import Settings

_CHECKS: dict[str, Callable[[Any], Any]] = {
    "text": cells.text,
    "text_pair": cells.text,
    "prompt": cells.text,
    "context": cells.text,
    "completion": cells.text,
    "system": cells.text,
    "label": cells.label,
    "messages": cells.messages,
    "tools": cells.objects,
    "documents": cells.objects,
    "variables": cells.variables,
    "verdict": cells.verdict,
}


def sources_of(data: Any) -> list[Any]:
    """A list of paths is several files. Anything else is one source."""
    is_paths = isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data)
    sources = data if is_paths else [data]
    return [local_path(source, "the data") if isinstance(source, str | os.PathLike) else source for source in sources]


def source_name(source: Any) -> str:
    return f"'{source}'" if isinstance(source, Path) else "the data"


def records(source: Any, settings: Settings) -> Iterator[Record]:
    """`source` is a path, a Ray Data dataset, a pandas frame, a dict of columns or an iterable of dicts."""
    if isinstance(source, Path):
        return read_records(source, settings, lambda names: is_header(names, settings))
    if hasattr(source, "iter_batches") and hasattr(source, "context"):
        source = source.copy(source, _deep_copy=True)
        source.context.execution_options.preserve_order = True  # Or no checkpoint would fit a second reading.
        source = source.iter_rows()
    elif isinstance(source, Mapping) or hasattr(source, "itertuples"):
        source = _rows_of_columns(source)
    if not isinstance(source, Iterable):
        raise InvalidArgument(f"the data must be a path, a dataset, columns or rows, not {type(source).__name__}")
    return (
        (f"row {n}", dict(row) if isinstance(row, Mapping) else InvalidArgument(f"row {n} is not a dict"))
        for n, row in enumerate(source, 1)
    )


def _rows_of_columns(table: Any) -> Iterator[dict[str, Any]]:
    names = list(table.keys())
    for name in names:
        if names.count(name) > 1:
            raise InvalidArgument(f"the data names the column {name!r} twice. Rename one of them.")
        if isinstance(table[name], str | Mapping) or not hasattr(table[name], "__len__"):
            raise InvalidArgument(f"the column {name!r} is a {type(table[name]).__name__}, but must be a list")
    lengths = {name: len(table[name]) for name in names}
    if len(set(lengths.values())) > 1:
        raise InvalidArgument(f"the columns differ in length: {lengths}")
    return (dict(zip(names, row, strict=True)) for row in zip(*(table[name] for name in names), strict=True))


def read_rows(data: Any, settings: Settings, say: Callable[[str], None] = lambda _: None) -> Iterator[dict[str, Any]]:
    """Checked rows, keyed by role, with their "place". A piece of a plain text has the role "piece"."""
    for source in sources_of(data):
        yield from _read_source(source, settings, say)


def _read_source(source: Any, settings: Settings, say: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    name = source_name(source)
    notices = Notices(skips_bad_rows=settings.skip_bad_rows)
    has_labels_or_columns = settings.task == "classification" or asked_columns(settings)
    columns: Columns | None = None
    count = 0
    for place, record in records(source, settings):
        if isinstance(record, InvalidArgument):
            notices.bad_row(record)
        elif isinstance(record, str):
            if has_labels_or_columns:
                raise InvalidArgument(
                    f"{place} is plain text, which has no labels or other columns. A table's name must end in .csv."
                )
            count += 1
            yield {"place": place, "piece": record}
        else:
            columns = columns or Columns(place, list(record), settings)
            if row := _checked_row(place, record, columns, settings, notices):
                count += 1
                yield row
    notices.report()
    if not count:
        raise InvalidArgument(f"{name} has no rows to learn from")
    if columns is None:
        say(f"Read {name} as plain text")
    else:
        columns.check_unused(name)
        say(f"Read {count:,} rows of {name}: {columns.describe()}")


def _checked_row(
    place: str, record: dict[str, Any], columns: Columns, settings: Settings, notices: Notices
) -> dict[str, Any] | None:
    """None for one that is left out."""
    row: dict[str, Any] = {"place": place}
    roles = columns.roles(place, record)
    for role, name in roles.items():
        value = record.get(name)
        if role not in columns.form and cells.is_blank(value):
            continue
        if role == "verdict" and not settings.verdict_column:
            _require_plain_verdict(place, name, value)
        try:
            row[role] = _CHECKS[role](value)
        except ValueError as error:
            notices.bad_row(InvalidArgument(f"{place}: {name!r} {error if name in record else 'is missing'}"))
            return None
    if "verdict" in roles and "verdict" not in row:
        notices.count(f"rows that are learnt although {roles['verdict']!r} is empty", place)
    if not row.pop("verdict", True):
        notices.count(f"rows left out because {roles['verdict']!r} rejects their answer", place)
        return None
    return row


def _require_plain_verdict(place: str, name: str, value: Any) -> None:
    """A number may be a verdict, a score or a topic, and only the user knows which."""
    if cells.truth(value) is None:
        quoted = shlex.quote(name)
        raise InvalidArgument(
            f"{place}: {name!r} is {str(value)[:40]!r}, which may rate the answer. If it is 1 or 0, or yes or no, "
            f"--verdict-column {quoted} learns only the accepted answers. --ignore-column {quoted} learns all. "
            f"To predict it, give --label-column {quoted} with --text-column and --text-pair-column."
        )
