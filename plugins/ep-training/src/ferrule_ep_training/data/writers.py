"""Writes a table of any size, in the format that its name ends in."""

from __future__ import annotations

import base64
import contextlib
import csv
import functools
import json
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument

Chunk = list[dict[str, Any]]

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_SHEET_ROWS = 1 << 20
_SHEET_CELL = 32767
_EXACT_INTEGERS = 10**15  # A spreadsheet rounds larger ones.
_ROW_GROUP_BYTES = 1 << 26


class Spool(contextlib.ExitStack):
    """Chunks of rows on disk, with their types. The file has no name, so only this process has written it."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._file = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._chunks = 0
        self.count = 0
        self.columns: dict[str, None] = {}

    def add(self, rows: Chunk) -> None:
        pickle.dump(rows, self._file)
        self._chunks += 1
        self.count += len(rows)
        self.columns |= {name: None for row in rows for name in row}

    def chunks(self) -> Iterator[Chunk]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._chunks))


class Table:
    """The `given` rows, with the columns that were `added` to each. One whose name is taken gets a number."""

    def __init__(self, given: Spool, added: Spool) -> None:
        self._given = given
        self._added = added
        self._names = {}
        for name in added.columns:
            choices = (name, *(f"{name}_{n + 2}" for n in range(len(given.columns))))
            self._names[name] = next(choice for choice in choices if choice not in given.columns)
        self.columns = [*given.columns, *self._names.values()]
        self.count = given.count

    def chunks(self) -> Iterator[Chunk]:
        for given, added in zip(self._given.chunks(), self._added.chunks(), strict=True):
            pairs = zip(given, added, strict=True)
            yield [row | {new: more.get(name) for name, new in self._names.items()} for row, more in pairs]

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row for chunk in self.chunks() for row in chunk)


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _cell(value: Any) -> Any:
    value = _plain(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts as a formula does. After an apostrophe, it is text."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def _write_separated(delimiter: str, table: Table, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_as_text, table.columns))
        writer.writerows([_as_text(_cell(row.get(name))) for name in table.columns] for row in table.rows())


def _write_json(table: Table, path: Path, *, is_array: bool) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("[\n" if is_array else "")
        for number, row in enumerate(table.rows(), 1):
            comma = "," if is_array and number < table.count else ""
            file.write(f"{json.dumps(_plain(row), ensure_ascii=False)}{comma}\n")
        file.write("]\n" if is_array else "")


def _write_parquet(table: Table, path: Path) -> None:
    """A column whose cells have no common type becomes text."""
    import pyarrow
    import pyarrow.parquet

    types = dict.fromkeys(table.columns, pyarrow.null())
    for chunk in table.chunks():
        for name, known in list(types.items()):
            try:
                found = pyarrow.array([row.get(name) for row in chunk], from_pandas=True).type
                schemas = [pyarrow.schema({"cell": kind}) for kind in (known, found)]
                types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError, UnicodeError):
                del types[name]

    def column(name: str, chunk: Chunk) -> Any:
        if name in types and "struct<>" not in str(types[name]):  # Parquet has no object without fields.
            return pyarrow.array([row.get(name) for row in chunk], types[name], from_pandas=True)
        cells = (_cell(row.get(name)) for row in chunk)
        return pyarrow.array([x if x is None else str(x).encode("utf-8", "replace") for x in cells], pyarrow.string())

    def batch(chunk: Chunk) -> Any:
        return pyarrow.record_batch({str(name): column(name, chunk) for name in table.columns})

    with pyarrow.parquet.ParquetWriter(path, batch([]).schema) as writer:
        group = []
        size = 0
        for chunk in table.chunks():
            group.append(batch(chunk))
            size += group[-1].nbytes
            if size > _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group = []
                size = 0
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))


def _write_workbook(table: Table, path: Path) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if not isinstance(value, str) and not (isinstance(value, int) and abs(value) >= _EXACT_INTEGERS):
            return value
        if len(str(value)) > _SHEET_CELL:
            raise InvalidArgument(f"a sheet's cell holds {_SHEET_CELL:,} characters, but one has more. Write a .csv.")
        text = WriteOnlyCell(sheet, _NOT_IN_XML.sub("\ufffd", str(value)))
        text.data_type = "s"  # Or one that starts with = is a formula.
        return text

    sheet.append([cell(name) for name in table.columns])
    for row in table.rows():
        sheet.append([cell(_cell(row.get(name))) for name in table.columns])
    book.save(path)


_WRITERS: dict[str, Callable[[Table, Path], None]] = {
    ".csv": functools.partial(_write_separated, ","),
    ".tsv": functools.partial(_write_separated, "\t"),
    ".jsonl": functools.partial(_write_json, is_array=False),
    ".json": functools.partial(_write_json, is_array=True),
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}


def writer_for(path: Path) -> Callable[[Table, Path], None]:
    if path.suffix.lower() not in _WRITERS:
        raise InvalidArgument(f"'{path.name}' must end in one of {', '.join(_WRITERS)}")
    return _WRITERS[path.suffix.lower()]


def require_room(path: Path, rows: int) -> None:
    if path.suffix.lower() == ".xlsx" and rows >= _SHEET_ROWS:
        raise InvalidArgument(f"a sheet holds {_SHEET_ROWS - 1:,} rows, but the data has {rows:,}. Write a .csv.")
