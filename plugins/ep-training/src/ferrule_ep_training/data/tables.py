"""Reads CSV and TSV as spreadsheets and scripts write them."""

from __future__ import annotations

import csv
import itertools
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.decoded_file import MAX_RECORD, DecodedFile, IsHeader, Record

UNNAMED = "unnamed column"
_BLANK = " \t\n,;|"
_MOST_REMEMBERED = 1000  # Cells that are kept to tell a swallowed row by its label.
_LONGEST_REMEMBERED = 80


def read_table(text: DecodedFile, is_header: IsHeader, suffix: str, quoting: str | None) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    skipped, mark = _find_header(text.head, is_header, suffix)
    if any(line.strip(_BLANK) and not line.lower().startswith("sep=") for line in text.head[:skipped]):
        warnings.warn(f"the header is at {text.place(skipped + 1)}; the lines above it are left out", stacklevel=2)
    splitter = _Splitter(text, skipped, mark, quoting)
    return named_cells(splitter.rows(), splitter.header, f"A cell that holds {mark!r} or a line break needs quotes.")


def _fits(cells: list[str], header: list[str]) -> bool:
    return not any(cell.strip() for cell in cells[len(header) :]) and not any(header[len(cells) :])


def named_cells(
    rows: Iterable[tuple[str, list[str] | InvalidArgument]], header: list[str], advice: str = ""
) -> Iterator[Record]:
    """The first row that is not blank fills `header`. `advice` is for a row of another length."""
    for place, cells in rows:
        if isinstance(cells, InvalidArgument):
            yield place, cells
        elif not any(cell.strip() for cell in cells):
            continue
        elif not header:
            header += [cell.strip() for cell in cells]
            if twice := next((name for name in header if name and header.count(name) > 1), None):
                raise InvalidArgument(f"{place} names the column {twice!r} twice. Rename one of them.")
        elif not _fits(cells, header):
            problem = f"{place} has {len(cells)} cells, but the header has {len(header)}"
            yield place, InvalidArgument(f"{problem}. {advice}")
        elif [cell.strip() for cell in cells[: len(header)]] == header:
            warnings.warn(f"{place} repeats the header, and is left out", stacklevel=2)
        else:
            numbered = enumerate(zip(header, cells, strict=False), 1)
            yield place, {name or f"{UNNAMED} {n}": cell for n, (name, cell) in numbered if name or cell.strip()}


def _find_header(head: list[str], is_header: IsHeader, suffix: str) -> tuple[int, str]:
    """The header's position, and the delimiter. Without a known column, the first line that has text."""
    marks = "\t,;|" if suffix != ".csv" else ",;\t|"
    widest = []
    for number, line in enumerate(head):
        if line.strip(_BLANK) and not re.fullmatch(r'"?sep=."?\s*', line, re.IGNORECASE):
            splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in marks}
            mark = max(marks, key=lambda mark: (is_header(splits[mark]), len(splits[mark])))
            widest.append((number, mark, splits[mark]))
    if not widest:
        return len(head), ","
    return widest[header_position([cells for _, _, cells in widest], is_header)][:2]


def header_position(rows: Sequence[list[str]], is_header: IsHeader) -> int:
    """The first row with a known column. A title may be such a word, as "Summary" is, but stands alone."""
    known = [sum(is_header([cell]) for cell in cells if cell.strip()) for cells in rows]
    first = next((n for n, count in enumerate(known) if count), 0)
    if rows and sum(bool(cell.strip()) for cell in rows[first]) == 1:
        return next((n for n, count in enumerate(known) if count > 1), first)
    return first


class _Splitter:
    """Splits lines into cells. A quote that is only part of a text must not swallow the rows below it."""

    def __init__(self, text: DecodedFile, skipped: int, mark: str, quoting: str | None) -> None:
        self.header: list[str] = []  # The caller fills it from the first row.
        self._text = text
        self._lines = itertools.islice(text.lines(), skipped, None)
        self._number = skipped + 1
        self._mark = mark
        self._quoting = quoting
        self._taken: list[str] = []  # The lines of the current row.
        self._returned: deque[str] = deque()  # Lines to read again.
        self._cells_seen: set[tuple[int, str]] = set()
        self._cells_swallowed: dict[tuple[int, str], str] = {}

    def fits(self, cells: list[str]) -> bool:
        return _fits(cells, self.header)

    def rows(self) -> Iterator[tuple[str, list[str] | InvalidArgument]]:
        reader = csv.reader(
            iter(self._take, None),
            delimiter=self._mark,
            strict=True,
            skipinitialspace=self._mark != "\t",
            quoting=csv.QUOTE_NONE if self._quoting == "none" else csv.QUOTE_MINIMAL,
        )
        while self._has_more():
            place = self._text.place(self._number)
            try:
                cells = next(reader)
            except csv.Error as error:
                yield place, self._after_bad_quote(place, error)
            else:
                yield place, cells if self._quoting else self._checked(place, cells)
            self._number += len(self._taken)
            self._taken.clear()
        if place_of_quote := next((at for cell, at in self._cells_swallowed.items() if cell in self._cells_seen), None):
            warnings.warn(self._describe_doubt(place_of_quote) + " They are read as one.", stacklevel=2)

    def _has_more(self) -> bool:
        if not self._returned:
            self._returned.extend(itertools.islice(self._lines, 1))
        return bool(self._returned)

    def _take(self) -> str:
        if not self._has_more():
            raise csv.Error("the file ends inside it")
        self._taken.append(self._returned.popleft())
        return self._taken[-1]

    def _unquoted(self, line: str) -> list[str]:
        return line.rstrip("\n").split(self._mark)

    def _after_bad_quote(self, place: str, error: csv.Error) -> list[str] | InvalidArgument:
        """The row ends with its first line, so that those below are read or reported in their turn."""
        self._returned.extendleft(reversed(self._taken[1:]))
        del self._taken[1:]
        cells = self._unquoted(self._taken[0])
        # Tab-separated files are often written with no quoting at all.
        if self._mark == "\t" and self._quoting is None and (not self.header or self.fits(cells)):
            return cells
        return InvalidArgument(
            f"{place} starts a row with a stray or unclosed quote ({error}). "
            'Quote the whole cell, and write " inside it as "". If no cell is quoted, give --quoting none.'
        )

    def _checked(self, place: str, cells: list[str]) -> list[str]:
        """Two stray quotes make a valid cell of all that lies between them."""
        if len(self._taken) == 1:
            if self._mark == "\t" and self.header and not self.fits(cells):
                return self._unquoted(self._taken[0])
            if len(self._cells_seen) < _MOST_REMEMBERED:
                self._cells_seen.update(self._short_cells(cells))
        elif len(self.header) > 1:
            first = self._unquoted(self._taken[0])
            last = self._unquoted(self._taken[-1])
            if self._mark == "\t" and self.fits(first) and self.fits(last):
                raise InvalidArgument(self._describe_doubt(place))
            # Prose has commas, so there the sign is a label that other rows have too, inside the quotes.
            if min(len(first), len(last)) >= len(self.header) and len(self._cells_swallowed) < _MOST_REMEMBERED:
                inside = {(-1, first[-1]), (0, last[0])}
                self._cells_swallowed = dict.fromkeys(inside, place) | self._cells_swallowed
        return cells

    @staticmethod
    def _short_cells(cells: list[str]) -> set[tuple[int, str]]:
        """The first and the last, where labels stand."""
        return {(n, cells[n]) for n in (0, -1) if len(cells) > 1 and 0 < len(cells[n]) <= _LONGEST_REMEMBERED}

    @staticmethod
    def _describe_doubt(place: str) -> str:
        return (
            f"{place} opens a quote that closes on a later line, but those lines look like rows of their own. "
            "Give --quoting none if quotes are part of the text, or --quoting standard if that is one cell."
        )
