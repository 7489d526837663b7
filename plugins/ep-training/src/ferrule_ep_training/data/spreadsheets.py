"""Reads one sheet of a workbook from Excel or LibreOffice. Cells come as text, as they would from its CSV."""

from __future__ import annotations

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.columns import listing
from ferrule_ep_training.data.decoded_file import TITLE_LINES, IsHeader, Record
from ferrule_ep_training.data.tables import header_position, named_cells

SPREADSHEET_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MOST_BYTES = 2 << 30  # Unpacked. A sheet is read into memory whole.


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.15g}" if isinstance(value, float) else str(value)  # Spreadsheets keep 15 digits.


def read_spreadsheet(file: IO[bytes], path: Path, is_header: IsHeader, wanted: str | None) -> Iterator[Record]:
    import python_calamine

    try:
        if zipfile.is_zipfile(file) and sum(part.file_size for part in zipfile.ZipFile(file).filelist) > _MOST_BYTES:
            raise InvalidArgument(f"'{path}' unpacks to over {_MOST_BYTES >> 30} GiB. Save it as CSV.")
        file.seek(0)
        book = python_calamine.CalamineWorkbook.from_filelike(file)
        if wanted is not None and wanted not in book.sheet_names:
            raise InvalidArgument(f"'{path}' has no sheet {wanted!r}, only {listing(book.sheet_names)}")
        sheets = [book.get_sheet_by_name(name) for name in book.sheet_names if wanted in (None, name)]
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InvalidArgument(
            f"'{path}' is no spreadsheet that can be read ({error}). Unpack it if it is an archive, or save it as CSV."
        ) from None
    filled = [sheet for sheet in sheets if sheet.start is not None]
    tables = [sheet for sheet in filled if any(map(is_header, _head(sheet)))] or filled[:1]
    if len(tables) > 1:
        names = listing(sheet.name for sheet in tables)
        raise InvalidArgument(f"'{path}' has data in the sheets {names}. Choose one with --sheet.")
    if len(filled) > 1:
        others = listing(sheet.name for sheet in filled if sheet is not tables[0])
        warnings.warn(f"of '{path}', the sheet {tables[0].name!r} is read; left out: {others}", stacklevel=2)
    for sheet in tables:
        head = _head(sheet)
        skipped = header_position(head, is_header)
        if any(map(any, head[:skipped])):
            warnings.warn(f"the header is at '{path}' row {skipped + 1}; the rows above it are left out", stacklevel=2)
        numbered = itertools.islice(enumerate(_rows(sheet), 1), skipped, None)
        yield from named_cells(((f"'{path}' row {number}", cells) for number, cells in numbered), [])


def _rows(sheet: Any) -> Iterator[list[str]]:
    return (list(map(_as_text, row)) for row in sheet.iter_rows())


def _head(sheet: Any) -> list[list[str]]:
    return list(itertools.islice(_rows(sheet), TITLE_LINES))
