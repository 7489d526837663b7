"""Decides which of the labels in the data are classes."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.cells import ClassName
from ferrule_ep_training.data.columns import listing

MAX_LABELS = 100_000
LITERAL_ADVICE = "If each label is a class of its own, give --literal-labels."
_NUMERIC_MARKS = {"-1", "-100", "-999"}
_NO_LABEL = {"nan", "null", "n/a", "#n/a", "<na>", "?", "-", "unlabeled", "unlabelled"}
_PERHAPS_NO_LABEL = {"none", "na", "unknown", "missing"}
_INTEGER = re.compile(r"-?\d{1,19}")
_SCORE = re.compile(r"[-+$€£]?(\d*[.,]\d+( stars?| ?[%€])?|\d+[.,]?\d*(e[-+]?\d+|\s?%|/\d+))", re.IGNORECASE)
_FEW_CLASSES = 20


def marks_no_label(label: str) -> bool:
    return label in _NUMERIC_MARKS or label.casefold() in _NO_LABEL


class LabelCounts:
    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._places: dict[str, str] = {}
        self._order: tuple[str, ...] = ()

    def __getitem__(self, label: str) -> int:
        return self._counts[label]

    def ordered(self, labels: Collection[str] | None = None) -> list[str]:
        """As the data set lists them, or else sorted."""
        labels = self._counts if labels is None else labels
        if self._order and set(labels) <= set(self._order):
            return list(self._order)
        return sorted(labels, key=int) if all(map(_INTEGER.fullmatch, labels)) else sorted(labels)

    def add(self, label: str, place: str) -> None:
        self._counts[label] += 1
        self._places.setdefault(label, place)
        if isinstance(label, ClassName):
            self._order = label.order
        if len(self._counts) > MAX_LABELS:
            raise InvalidArgument(f"{place} brings the labels to over {MAX_LABELS}. Is that the right column?")

    def classes(self, *, is_literal: bool) -> list[str]:
        """In their order. Unless `is_literal`, marks for "no label" are left out, and scores and sets are refused."""
        labels = list(self._counts)
        if not is_literal:
            labels = _without_marks(labels)
        if not is_literal and not self._order:
            self._refuse_scores(labels)
            self._refuse_sets(labels)
            self._warn_of_doubts(labels)
        if len(labels) < 2:
            found = f"the label {labels[0]!r}" if labels else "a mark for no label"
            others = " or none" if labels and len(self._counts) > 1 else ""
            raise InvalidArgument(f"every row has {found}{others}, but there must be two classes or more")
        return self.ordered(labels)

    def _refuse_scores(self, labels: list[str]) -> None:
        scores = [label for label in labels if _SCORE.fullmatch(label)]
        if scores and 2 * (len(scores) + sum(1 for label in labels if _INTEGER.fullmatch(label))) > len(labels):
            # "0,2" is more likely two classes than a decimal, if 0 and 2 are labels too.
            self._refuse_sets([x for x in labels if _INTEGER.fullmatch(x) or _is_set_of(x, self._counts)])
            raise InvalidArgument(
                f"the labels look like scores, such as {scores[0]!r} at {self._places[scores[0]]}. "
                f"To predict the number, give --task regression. {LITERAL_ADVICE}"
            )

    def _refuse_sets(self, labels: list[str]) -> None:
        """A name may hold a comma. It is a set if it is written like one, or shares a member with another label."""
        members = {label: {part.strip() for part in re.split("[,;|\n]", label)} - {""} for label in labels}
        uses = Counter(member for found in members.values() for member in found)
        for label, found in members.items():
            is_list = label[0] in "[({" and label[-1] in "])}" and len(found) > 1
            shares_member = len(found) > 1 and any(uses[member] > 1 for member in found)
            is_joined = re.search(r"[^\s\d][,;|]\S|^\d+([ ;|]\d+)+$", label)  # Prose has a space after a comma.
            if is_list or is_joined or shares_member or _is_set_of(label, members):
                raise InvalidArgument(
                    f"rows seem to have several labels, such as {label!r} at {self._places[label]}. "
                    f"If so, give --task multi-label. {LITERAL_ADVICE}"
                )

    def _warn_of_doubts(self, labels: list[str]) -> None:
        doubts = []
        rows = self._counts.total()
        numbers = [int(label) for label in labels if _INTEGER.fullmatch(label)]
        if len(labels) > max(rows / 2, _FEW_CLASSES):
            doubts.append(f"{rows} rows have {len(labels)} labels. Is that the right column?")
        elif len(numbers) == len(labels) > _FEW_CLASSES and max(numbers) - min(numbers) > 2 * len(numbers):
            doubts.append(f"labels from {min(numbers)} to {max(numbers)} look like scores, but are taken as classes.")
        spellings = Counter(map(_spelling, labels))
        if alike := sorted(label for label in labels if spellings[_spelling(label)] > 1):
            doubts.append(f"labels that differ only in case or spelling are different classes: {listing(alike)}.")
        if marks := [label for label in labels if label.casefold() in _PERHAPS_NO_LABEL]:
            doubts.append(f"the label {marks[0]!r} is taken as a class. If it means no label, remove those rows.")
        for doubt in doubts:
            warnings.warn(f"{doubt} {LITERAL_ADVICE}", stacklevel=2)


def _without_marks(labels: list[str]) -> list[str]:
    """-1 is a class on a scale around zero: beside other negative numbers, or with only 0 and 1."""
    others = [label for label in labels if not marks_no_label(label)]
    is_scale = set(others) <= {"0", "1", "+1"} or any(re.fullmatch(r"-\d+", label) for label in others)
    return [*others, "-1"] if is_scale and "-1" in labels else others


def _is_set_of(label: str, labels: Collection[str]) -> bool:
    parts = re.split(r"[\s,/+&]+", label)
    return len(parts) > 1 and all(part in labels for part in parts)


def _spelling(label: str) -> str:
    if _INTEGER.fullmatch(label):
        return str(int(label))
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold()).rstrip(".")
