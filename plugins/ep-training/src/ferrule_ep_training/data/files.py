"""Reads tables, JSON and text as records, each with the place that it came from."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule_ep_training.data.decoded_file import DecodedFile, IsHeader, Record
from ferrule_ep_training.data.json_records import read_json
from ferrule_ep_training.data.tables import read_table
from ferrule_ep_training.settings import Settings

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_ROWS = 1024  # That are in memory at once.
_PARQUET_MAGIC = b"PAR1"
_OFFICE_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_FORMATS = "CSV, TSV, JSON Lines, JSON, Parquet or plain text"


def read_records(path: Path, settings: Settings, is_header: IsHeader) -> Iterator[Record]:
    """`is_header` tells a table's header from the titles above it. A bad row comes as its error."""
    if not path.exists() or path.is_dir():
        raise NoSuchFile(f"there is no file '{path}'. The data must be files of {_FORMATS}.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(_GZIP_MAGIC):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            start = file.peek(64)
            if start.startswith(_PARQUET_MAGIC):
                yield from _parquet(file, path)
                return
            if start.startswith(_OFFICE_MAGICS):
                raise InvalidArgument(f"'{path}' is a spreadsheet or a zip archive. Save it as {_FORMATS}.")
            encoding = next((name for bom, name in _BOMS if start.startswith(bom)), settings.encoding)
            text = DecodedFile(file, path, encoding)
            if suffix not in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES):
                suffix = _format_of(text, is_header)
            if suffix in _JSON_SUFFIXES:
                yield from read_json(text, is_header)
            elif suffix in _TABLE_SUFFIXES:
                yield from read_table(text, is_header, suffix, settings.quoting)
            else:
                yield from ((f"'{path}'", piece) for piece in text.chunks())
    except (OSError, EOFError, UnicodeError) as error:
        raise InvalidArgument(f"cannot read '{path}': {error}") from None


def _format_of(text: DecodedFile, is_header: IsHeader) -> str:
    """Spreadsheets save tables as .txt, and a pipe has no suffix at all."""
    if re.match(r'\s*\[?\s*\{\s*"', "".join(text.head)):
        return ".json"
    lines = [line for line in text.head if line.strip()]
    for number, line in enumerate(lines):
        for mark in ",\t;":
            # Below the first line, prose may happen to look like a header. Rows must then follow it.
            has_rows = number == 0 or all(mark in row for row in lines[number + 1 : number + 3] or [""])
            if has_rows and sum(is_header([cell]) for cell in line.split(mark)) > 1:
                return ".tsv"
    return ".txt"


def _parquet(file: IO[bytes], path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        rows = (
            row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_ROWS) for row in batch.to_pylist()
        )
        yield from ((f"'{path}' row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InvalidArgument(f"'{path}' is not a whole Parquet file: {error}") from None
