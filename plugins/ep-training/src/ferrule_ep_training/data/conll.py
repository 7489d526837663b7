"""Reads CoNLL: a word and its tag on each line, and an empty line after each sentence."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.decoded_file import DecodedFile, Record

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_COMMENT = re.compile(r"# ?[\w.]+ ?=|# (id|newdoc|newpar)\b")
_HEADER = re.compile(
    r"(.*[\s,;|])?(word|token)s?[\s,;|](.*[\s,;|])?(ner_?)?(tag|label|ner|pos)s?([\s,;|].*)?\s*", re.IGNORECASE
)
_MARKS = ",;|"
_UNIVERSAL_COLUMNS = 10
_FEWEST_LINES = 3  # From which to tell the format.
_MOSTLY = 0.8
_LONGEST_HEADER = 200
_MOST_WORDS = 1 << 20


def _cells(line: str, mark: str = " ") -> list[str]:
    """Of white space, only tabs and spaces separate: a word may be a no-break space."""
    line = line.strip(" \t\n")
    if mark in _MARKS:
        cells = line.split(mark)
        if line.startswith(mark * 2) and cells[2]:  # The word is the separator itself.
            cells[:2] = [mark]
        elif re.match(f'".+"[{mark}]', line):
            cells = next(csv.reader([line], delimiter=mark))
        return [cell.strip(" ") for cell in cells]
    if mark == "\t" or "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return list(filter(None, line.split(" ")))


def _is_blank(line: str, mark: str) -> bool:
    """A spreadsheet saves an empty row with its separators."""
    return not line.strip(f" \t\n{mark}")


def _separator(head: Sequence[str]) -> str:
    lines = [line.strip(" \t\n") for _, line in _word_lines(head) if line.strip() and not line.startswith("#")]
    for mark in "\t" + _MARKS:  # With one of these, a title's spaces make no columns.
        if sum(mark in line for line in lines) > (0.5 if mark == "\t" else _MOSTLY) * len(lines):
            return mark
    return " "


def _rows(head: Sequence[str], mark: str) -> tuple[list[list[str]], int]:
    """Those of the usual width, and how many lines have words."""
    lines = [line for _, line in _word_lines(head) if not _is_blank(line, mark)]
    rows = [_cells(line, mark) for line in lines if not line.startswith("#")]
    widths = Counter(map(len, rows))
    return [row for row in rows if len(row) == max(widths, key=widths.__getitem__)], len(rows)


def _entity_columns(rows: list[list[str]]) -> list[int]:
    columns = list(enumerate(zip(*rows, strict=True)))[1:]
    return [n for n, cells in columns if sum(map(bool, map(_ENTITY_TAG.fullmatch, cells))) >= _MOSTLY * len(cells)]


def _is_note(line: str) -> bool:
    return line.startswith("-DOCSTART-") or bool(_COMMENT.match(line))


def _is_header(line: str) -> bool:
    cells = re.split(r"[\s,;|]+", line[:_LONGEST_HEADER])
    return bool(_HEADER.fullmatch(line[:_LONGEST_HEADER])) and not any(map(_ENTITY_TAG.fullmatch, cells))


def _word_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """With their numbers, and the empty ones. A spreadsheet may have put a header first."""
    for number, line in enumerate(lines, 1):
        if not _is_note(line) and not (number == 1 and _is_header(line)):
            yield number, line


def looks_like_conll(head: Sequence[str], *, may_be_table: bool) -> bool:
    """For a file whose name does not say so, as CoNLL-2003's train.txt. One odd line does not make it prose."""
    mark = _separator(head)
    rows, count = _rows(head, mark)
    rows = [row for row in rows if " " not in row[0]]
    if len(rows) < max(_FEWEST_LINES, _MOSTLY * count) or not (columns := _entity_columns(rows)):
        return False
    is_usual = mark not in _MARKS and columns[-1] == len(rows[0]) - 1
    has_sentences = any(_is_blank(line, mark) for line in head) and any(row[columns[-1]] != "O" for row in rows)
    return is_usual or has_sentences or not may_be_table


def read_conll(text: DecodedFile, *, is_universal: bool) -> Iterator[Record]:
    """The tag is the last column of entity tags, or else the last. In Universal Dependencies, the part of speech."""
    lines = _word_lines(text.lines())
    mark = _separator(text.head)
    usual, _ = _rows(text.head, mark)
    width = _UNIVERSAL_COLUMNS if is_universal else len(usual[0]) if usual else None
    tags = max(_entity_columns(usual), default=-1)
    is_numbered = tags != 1 and all(len(row) > 2 and row[0].isdecimal() for row in usual)  # By word or by sentence.
    for has_words, group in itertools.groupby(lines, lambda entry: not _is_blank(entry[1], mark)):
        if not has_words:
            continue
        rows = [(n, _cells(line, mark)) for n, line in itertools.islice(group, _MOST_WORDS + 1)]
        place = text.place(rows[0][0])
        if len(rows) > _MOST_WORDS:
            raise InvalidArgument(f"the sentence at {place} has over {_MOST_WORDS} words. An empty line ends one.")
        # A comment may stand before a sentence, but "#" is a word too.
        while rows and rows[0][1][0].startswith("#") and len(rows[0][1]) != (width or len(rows[-1][1])):
            del rows[0]
        if rows:
            width = width or len(rows[0][1])
            yield place, _sentence(text, rows, width, tags, is_universal=is_universal, is_numbered=is_numbered)


def _sentence(
    text: DecodedFile,
    rows: list[tuple[int, list[str]]],
    width: int,
    tags: int,
    *,
    is_universal: bool,
    is_numbered: bool,
) -> dict[str, list[str]] | InvalidArgument:
    for number, cells in rows:
        if len(cells) != width:
            return InvalidArgument(
                f"{text.place(number)} has {len(cells)} columns, but others have {width}: a word, and its tag last"
            )
    table = [cells for _, cells in rows]
    words = 0
    if is_universal:  # Lines numbered 3-4 or 5.1 are contractions and empty nodes.
        table = [cells for cells in table if cells[0].isdecimal()]
        words = 1
        tags = 3
    elif is_numbered:
        words = 1
    found = {"tokens": [cells[words] for cells in table]}
    return found if width == 1 else found | {"tags": [cells[tags] for cells in table]}
