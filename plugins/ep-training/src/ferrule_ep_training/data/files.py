"""Reads tables, JSON and text as records, each with the place that it came from."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.arrow import ARROW_MAGICS, PARQUET_MAGIC, read_arrow
from ferrule_ep_training.data.conll import CONLL_SUFFIXES, looks_like_conll, read_conll
from ferrule_ep_training.data.decoded_file import DecodedFile, IsHeader, Record
from ferrule_ep_training.data.json_records import read_json
from ferrule_ep_training.data.spreadsheets import SPREADSHEET_MAGICS, SPREADSHEET_SUFFIXES, read_spreadsheet
from ferrule_ep_training.data.tables import read_table
from ferrule_ep_training.settings import Settings

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
DATA_SUFFIXES = (
    *_JSON_SUFFIXES,
    *_TABLE_SUFFIXES,
    *CONLL_SUFFIXES,
    *SPREADSHEET_SUFFIXES,
    ".parquet",
    ".arrow",
    ".feather",
    ".txt",
    ".md",
)
_GZIP_MAGIC = b"\x1f\x8b"
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: Path, settings: Settings, is_header: IsHeader, *, names_classes: bool) -> Iterator[Record]:
    """`is_header` tells a table's header from the titles above it. A bad row comes as its error."""
    suffix = suffix_of(path)
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(_GZIP_MAGIC):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            start = file.peek(64)
            if start.startswith((PARQUET_MAGIC, *ARROW_MAGICS)):
                yield from read_arrow(file, path, names_classes=names_classes)
                return
            if start.startswith(SPREADSHEET_MAGICS):
                yield from read_spreadsheet(file, path, is_header, settings.sheet)
                return
            encoding = next((name for bom, name in _BOMS if start.startswith(bom)), settings.encoding)
            text = DecodedFile(file, path, encoding)
            if suffix not in (*_JSON_SUFFIXES, *CONLL_SUFFIXES) and looks_like_conll(
                text.head, may_be_table=suffix in _TABLE_SUFFIXES
            ):
                suffix = CONLL_SUFFIXES[0]
            if suffix not in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, *CONLL_SUFFIXES):
                suffix = _format_of(text, is_header)
            if suffix in _JSON_SUFFIXES:
                yield from read_json(text, is_header)
            elif suffix in _TABLE_SUFFIXES:
                yield from read_table(text, is_header, suffix, settings.quoting)
            elif suffix in CONLL_SUFFIXES:
                yield from read_conll(text, is_universal=suffix == ".conllu")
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
