"""Counts what is left out or changed, so that each kind is reported once."""

from __future__ import annotations

import warnings
from collections import Counter

from ferrule.errors import InvalidArgument

_MOST_SHOWN = 5


class Notices:
    def __init__(self, *, skips_bad_rows: bool) -> None:
        self._skips_bad_rows = skips_bad_rows
        self._bad_count = 0
        self._first_bad: list[str] = []
        self._counts = Counter[str]()
        self._details: dict[str, str] = {}

    def bad_row(self, error: InvalidArgument) -> None:
        """Stops the job, unless the user chose to skip such rows."""
        if not self._skips_bad_rows:
            raise InvalidArgument(f"{str(error).removesuffix('.')}. Mend it, or use --skip-bad-rows.") from None
        self._bad_count += 1
        if len(self._first_bad) < _MOST_SHOWN:
            self._first_bad.append(str(error))

    def count(self, what: str, place: str, advice: str = "") -> None:
        self._counts[what] += 1
        self._details.setdefault(what, f"first at {place}. {advice}".rstrip())

    def note_cut(self, place: str, max_length: int) -> None:
        self.count(f"examples cut to {max_length} tokens", place, "Raise --max-length if the model allows it.")

    def report(self) -> None:
        if self._bad_count:
            lines = [f"bad rows left out: {self._bad_count}. The first:", *self._first_bad]
            warnings.warn("\n  ".join(lines), stacklevel=2)
        for what, count in self._counts.items():
            warnings.warn(f"{what}: {count}, {self._details[what]}", stacklevel=2)
        self.take()

    def take(self) -> list[tuple[str, int, str]]:
        """What was counted, how often and where first. It is then forgotten, as are the bad rows."""
        counted = [(what, count, self._details[what]) for what, count in self._counts.items()]
        self._bad_count = 0
        self._first_bad = []
        self._counts = Counter[str]()
        self._details = {}
        return counted

    def add(self, counted: list[tuple[str, int, str]]) -> None:
        """What another has taken."""
        for what, count, details in counted:
            self._counts[what] += count
            self._details.setdefault(what, details)
