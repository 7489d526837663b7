"""Reads tables, JSON and text as records, each with the place that it came from."""

from __future__ import annotations

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

from ferrule.errors import InvalidArgument, NoSuchFile

# A place such as "'train.csv' line 7", and the record there. A string is a piece of plain text.
Record: TypeAlias = tuple[str, dict[str, Any] | str | InvalidArgument]

MAX_RECORD = 1 << 26  # Characters in a cell or a JSON value.
_CHUNK = 1 << 16
_TITLE_LINES = 30  # How far down a table's header may be.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_SPACE, _SEPARATOR = re.compile(r"\s*"), re.compile(r"[\s,]*")
_FORMATS = "CSV, TSV, JSON Lines, JSON, Parquet or plain text"


def read_records(path: Path, encoding: str | None, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Record]:
    """`is_header` tells a table's header from the titles above it. A bad row comes as its error."""
    if not path.exists() or path.is_dir():
        raise NoSuchFile(f"there is no file '{path}'. The data must be one file of {_FORMATS}.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            start = file.peek(64)
            if start.startswith(b"PAR1"):
                yield from _parquet(file, path)
                return
            if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise InvalidArgument(f"'{path}' is a spreadsheet or a zip archive. Save it as {_FORMATS}.")
            text = _Text(file, path, next((name for bom, name in _BOMS if start.startswith(bom)), encoding))
            if suffix in (".json", ".jsonl", ".ndjson"):
                yield from _json(text)
            else:
                yield from (
                    _table(text, is_header, suffix) if suffix in (".csv", ".tsv", ".tab") else _guess(text, is_header)
                )
    except (OSError, EOFError, UnicodeError) as error:
        raise InvalidArgument(f"cannot read '{path}': {error}") from None


class _Text:
    """Decoded text, in which every line ends in a line feed."""

    def __init__(self, file: IO[bytes], path: Path, encoding: str | None) -> None:
        try:
            self._file = io.TextIOWrapper(file, encoding or "utf-8", errors="surrogateescape")
        except LookupError:
            raise InvalidArgument(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from None
        self.path, self._line = path, 1
        self.head = list(itertools.islice(self._more(), _TITLE_LINES))

    def _more(self) -> Iterator[str]:
        while piece := self._file.readline(_CHUNK):
            if ("\0" in piece or not piece.isascii()) and (bad := _UNDECODED.search(piece)):
                raise InvalidArgument(
                    f"{self.place(self._line)} is not {self._file.encoding} text: it has the byte "
                    f"{ord(bad[0]) & 0xFF:#04x}. Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
                )
            self._line += piece.endswith("\n")
            yield piece

    def chunks(self) -> Iterator[str]:
        """Lines, with long ones in pieces."""
        return itertools.chain(self.head, self._more())

    def lines(self) -> Iterator[str]:
        pieces: list[str] = []
        for piece in self.chunks():
            pieces.append(piece)
            if piece.endswith("\n"):
                yield "".join(pieces)
                pieces.clear()
            elif len(pieces) * _CHUNK > MAX_RECORD:
                raise InvalidArgument(f"{self.place(self._line)} has over {MAX_RECORD} characters")
        yield "".join(pieces)

    def place(self, line: int) -> str:
        return f"'{self.path}' line {line}"


def _guess(text: _Text, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Record]:
    """Spreadsheets save tables as .txt, and a pipe has no suffix at all."""
    first = next((line for line in text.head if line.strip()), "")
    if re.match(r'\s*\[?\s*\{\s*"', "".join(text.head)):
        return _json(text)
    if any(sum(is_header([cell]) for cell in first.split(mark)) > 1 for mark in ",\t;"):
        return _table(text, is_header, "")
    return ((f"'{text.path}'", piece) for piece in text.chunks())


def _find_header(head: list[str], is_header: Callable[[Sequence[str]], bool], suffix: str) -> tuple[int, str]:
    """The header's position, and the delimiter. Without a known column, the first line that has text."""
    marks = "\t,;|" if suffix != ".csv" else ",;\t|"
    widest = []
    for number, line in enumerate(head):
        if line.strip(" \t\n,;|") and not re.fullmatch(r'"?sep=."?\s*', line, re.IGNORECASE):
            splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in marks}
            mark = max(marks, key=lambda mark: (is_header(splits[mark]), len(splits[mark])))
            widest.append((is_header(splits[mark]), number, mark))
    _, number, mark = max(widest, key=lambda found: found[0], default=(False, len(head), ","))
    return number, mark


def _table(text: _Text, is_header: Callable[[Sequence[str]], bool], suffix: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    skipped, mark = _find_header(text.head, is_header, suffix)
    if any(line.strip(" \t\n,;|") and not line.lower().startswith("sep=") for line in text.head[:skipped]):
        warnings.warn(f"the header is at {text.place(skipped + 1)}; the lines above it are left out", stacklevel=2)
    header: list[str] | None = None
    for number, cells in _rows(itertools.islice(text.lines(), skipped, None), mark):
        place = text.place(skipped + number)
        if isinstance(cells, csv.Error):
            problem = f"{place} starts a row with a stray or unclosed quote ({cells})"
            yield place, InvalidArgument(f'{problem}. Quote the whole cell, and write " inside it as "".')
        elif not any(cell.strip() for cell in cells):
            continue
        elif header is None:
            header = [cell.strip() for cell in cells]
            if twice := next((name for name in header if name and header.count(name) > 1), None):
                raise InvalidArgument(f"{place} names the column {twice!r} twice. Rename one of them.")
        elif any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
            problem = f"{place} has {len(cells)} cells, but the header has {len(header)}"
            yield place, InvalidArgument(f"{problem}. A cell that holds {mark!r} or a line break needs quotes.")
        elif [cell.strip() for cell in cells[: len(header)]] == header:
            warnings.warn(f"{place} repeats the header, and is left out", stacklevel=2)
        else:
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _rows(lines: Iterator[str], mark: str) -> Iterator[tuple[int, list[str] | csv.Error]]:
    taken: list[str] = []

    def remembering() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader, number = csv.reader(remembering(), delimiter=mark, strict=True, skipinitialspace=mark != "\t"), 1
    while True:
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Tab-separated files are often written with no quoting at all.
            yield number, taken[0].rstrip("\n").split(mark) if mark == "\t" and len(taken) == 1 else error
        number += len(taken)
        taken.clear()


def _json(text: _Text) -> Iterator[Record]:
    for line, value in _json_values(text):
        place = text.place(line)
        if isinstance(value, InvalidArgument):
            yield place, value
        elif (rows := _wrapped_rows(value)) is not None:
            yield from (_as_record(f"{place}, record {n}", row) for n, row in enumerate(rows, 1))
        else:
            yield _as_record(place, value)


def _as_record(place: str, value: Any) -> Record:
    if isinstance(value, str):
        return place, {"text": value}
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return place, {"messages": value}
    return place, value if isinstance(value, dict) else InvalidArgument(f"{place} is not a JSON object")


def _wrapped_rows(value: Any) -> list[Any] | None:
    """The rows of {"data": [...]}, or of an object of columns, as pandas writes by default."""
    if not isinstance(value, dict) or not value:
        return None
    for key in ("data", "rows", "records", "examples", "items", "train"):
        if isinstance(value.get(key), list) and all(isinstance(row, dict) for row in value[key]):
            return list(value[key])
    columns = list(value.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{name: column[key] for name, column in value.items()} for key in columns[0]]
    is_table = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if is_table and any(column and isinstance(column[0], str) for column in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _json_values(text: _Text) -> Iterator[tuple[int, Any]]:
    """The items of one top-level array, or values that follow each other, with their lines."""
    chunks, decoder = text.chunks(), json.JSONDecoder()
    buffer, position, line = "", 0, 1

    def fill() -> bool:
        """At least doubles what is left, so that parsing a value again and again takes linear time."""
        nonlocal buffer, position
        pieces, size = [buffer[position:]], 0
        while size <= max(len(pieces[0]), _CHUNK) and (piece := next(chunks, "")):
            pieces.append(piece)
            size += len(piece)
        buffer, position = "".join(pieces), 0
        return size > 0

    def advance(end: int) -> None:
        nonlocal position, line
        line, position = line + buffer.count("\n", position, end), end

    def peek(gap: re.Pattern[str]) -> str:
        while True:
            advance(gap.match(buffer, position).end())  # type: ignore[union-attr]
            if position < len(buffer) or not fill():
                return buffer[position : position + 1]

    in_array = peek(_SPACE) == "[" and not re.match(r'\[\s*\{\s*"(role|content)"', buffer[position:])
    advance(position + in_array)
    while (first := peek(_SEPARATOR)) or in_array:
        if in_array and first == "]":
            in_array = False
            advance(position + 1)
            continue
        try:
            value, end = decoder.raw_decode(buffer, position)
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
            problem = InvalidArgument(f"{text.place(line)} is not JSON: {reason}" + f" (line {seen})" * (seen != line))
            if in_array:
                raise problem from None
            value, end = problem, buffer.find("\n", position) + 1 or len(buffer)
        yield line, value
        advance(end)


def _parquet(file: IO[bytes], path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"'{path}' row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InvalidArgument(f"'{path}' is not a whole Parquet file: {error}") from None
