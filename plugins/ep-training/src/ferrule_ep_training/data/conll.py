"""Reads CoNLL: a word and its tag on each line, and an empty line after each sentence."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.decoded_file import DecodedFile, Record

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_COMMENT = re.compile(r"# ?[\w.]+ ?=|# (id|newdoc|newpar)\b")
_HEADER = re.compile(r"\s*(word|token)s?\s(.*\s)?(ner_?)?(tag|label|ner|pos)s?\s*", re.IGNORECASE)
_UNIVERSAL_COLUMNS = 10
_FEWEST_LINES = 3  # From which to tell the format.
_MOSTLY = 0.8
_MOST_WORDS = 1 << 20


def _cells(line: str, *, has_tabs: bool = False) -> list[str]:
    """Only tabs and spaces separate: a word may be a no-break space."""
    line = line.strip(" \t\n")
    if has_tabs or "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return list(filter(None, line.split(" ")))


def _is_note(line: str) -> bool:
    return line.startswith("-DOCSTART-") or bool(_COMMENT.match(line))


def _word_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """With their numbers, and the empty ones. A spreadsheet may have put a header first."""
    for number, line in enumerate(lines, 1):
        if not _is_note(line) and not (number == 1 and _HEADER.fullmatch(line)):
            yield number, line


def looks_like_conll(head: Sequence[str]) -> bool:
    """For a file whose name does not say so, as CoNLL-2003's train.txt. One odd line does not make it prose."""
    rows = [_cells(line) for _, line in _word_lines(head) if line.strip()]
    tagged = [len(row) for row in rows if len(row) > 1 and _ENTITY_TAG.fullmatch(row[-1]) and " " not in row[0]]
    return max(Counter(tagged).values(), default=0) >= max(_FEWEST_LINES, _MOSTLY * len(rows))


def read_conll(text: DecodedFile, *, is_universal: bool) -> Iterator[Record]:
    """The tag is the last column. In Universal Dependencies' ten columns, it is the part of speech."""
    lines = _word_lines(text.lines())
    head = [line.strip(" \t\n") for _, line in _word_lines(text.head) if line.strip() and not line.startswith("#")]
    has_tabs = 2 * sum("\t" in line for line in head) > len(head)  # Then a title's spaces make no columns.
    widths = Counter(len(_cells(line)) for line in head)
    width = _UNIVERSAL_COLUMNS if is_universal else max(widths, key=widths.__getitem__, default=None)
    for has_words, group in itertools.groupby(lines, lambda entry: bool(entry[1].strip(" \t\n"))):
        if not has_words:
            continue
        rows = [(n, _cells(line, has_tabs=has_tabs)) for n, line in itertools.islice(group, _MOST_WORDS + 1)]
        place = text.place(rows[0][0])
        if len(rows) > _MOST_WORDS:
            raise InvalidArgument(f"the sentence at {place} has over {_MOST_WORDS} words. An empty line ends one.")
        # A comment may stand before a sentence, but "#" is a word too.
        while rows and rows[0][1][0].startswith("#") and len(rows[0][1]) != (width or len(rows[-1][1])):
            del rows[0]
        if rows:
            width = width or len(rows[0][1])
            yield place, _sentence(text, rows, width, is_universal=is_universal)


def _sentence(
    text: DecodedFile, rows: list[tuple[int, list[str]]], width: int, *, is_universal: bool
) -> dict[str, list[str]] | InvalidArgument:
    for number, cells in rows:
        if len(cells) != width:
            return InvalidArgument(
                f"{text.place(number)} has {len(cells)} columns, but others have {width}: a word, and its tag last"
            )
    table = [cells for _, cells in rows]
    if is_universal:  # Lines numbered 3-4 or 5.1 are contractions and empty nodes.
        table = [[cells[1], cells[3]] for cells in table if cells[0].isdecimal()]
    elif width > 2 and [cells[0] for cells in table] == [str(n + 1) for n in range(len(table))]:
        table = [cells[1:] for cells in table]
    words = {"tokens": [cells[0] for cells in table]}
    return words if width == 1 else words | {"tags": [cells[-1] for cells in table]}
