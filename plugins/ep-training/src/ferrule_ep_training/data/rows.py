"""Reads the user's data as checked rows, and finds its task."""

from __future__ import annotations

import dataclasses
import itertools
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.columns import Columns, Matcher
from ferrule_ep_training.data.decoded_file import Record
from ferrule_ep_training.data.folders import TRAINING
from ferrule_ep_training.data.forms import Form, Role, Row
from ferrule_ep_training.data.notices import Notices
from ferrule_ep_training.data.records import records, source_name, sources_of
from ferrule_ep_training.models.config import is_encoder
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks import TASKS, task_class

# The first records decide the task: so many, or as many as have so many characters.
_SAMPLE_RECORDS = 1000
_SAMPLE_CHARACTERS = 1 << 20


class RowReader:
    """Reads the files of one job. The first decides the task, unless the settings name it.

    `config` is the model's, which rules some tasks out. `known` is as for `Matcher`.
    """

    def __init__(
        self,
        settings: Settings,
        config: Mapping[str, Any] | None = None,
        say: Callable[[str], None] = lambda _: None,
        *,
        known: Mapping[str, str] | None = None,
        names_classes: bool = True,
    ) -> None:
        self.task = settings.task
        self.kind: str | None = None
        self.columns = dict(known or {})  # By role, as the first file names them.
        self._first_place = ""
        self._settings = settings
        self._config = config or {}
        self._say = say
        self._names_classes = names_classes and not settings.literal_labels

    def _forms(self) -> list[tuple[str, Form]]:
        names = [self.task] if self.task else [name for name in TASKS if task_class(name).suits(self._config)]
        forms = [(name, form) for name in names for form in task_class(name).forms_for(self._settings)]
        if self.task is not None or not is_encoder(self._config):
            return forms
        # Such a model cannot write answers, so it takes them as spans or matches, where no other task wants them.
        spare = [(name, dataclasses.replace(form, fits=form.fits_encoder)) for name, form in forms]
        return sorted(forms + spare, key=lambda entry: task_class(entry[0]).writes_text)

    def read(self, data: Any, split: Sequence[str] = TRAINING) -> Iterator[Row]:
        """A piece of a plain text has the role "piece"."""
        for source in sources_of(data, split):
            yield from self._read_source(source)

    def _read_source(self, source: Any) -> Iterator[Row]:
        name = source_name(source)
        notices = Notices(skips_bad_rows=self._settings.skip_bad_rows)
        matcher = Matcher(self._forms(), self._settings, self.columns)
        found = records(source, self._settings, matcher.is_header, names_classes=self._names_classes)
        first = first_records(found, notices)
        if not first:
            notices.report()
            raise InvalidArgument(f"{name} has no rows to learn from")
        columns = self._match(first, matcher)
        count = 0
        for place, record in itertools.chain(first, found):
            if isinstance(record, InvalidArgument):
                notices.bad_row(record)
                continue
            if isinstance(record, str):
                row: Row | None = {"place": place, "piece": record}
            else:
                row = self._checked(place, record, columns, source, notices)
            if row:
                count += 1
                yield row
        notices.report()
        if not count:
            raise InvalidArgument(f"{name} has no rows to learn from")
        if isinstance(first[0][1], str):
            self._say(f"Read {name} as plain text")
        else:
            columns.check_unused(name)
            self._say(f"Read {count:,} rows of {name}: {columns.describe()}")

    def _match(self, first: list[Record], matcher: Matcher) -> Columns:
        place, record = first[0]
        try:
            sample = [{"text": record}] if isinstance(record, str) else [x for _, x in first if isinstance(x, dict)]
            columns = matcher.match(place, sample, is_named=self.task is not None)
        except InvalidArgument:
            if not isinstance(record, str):
                raise
            raise InvalidArgument(
                f"{place} is plain text, which has no labels or other columns. A table's name must end in .csv."
            ) from None
        if self.kind is None:
            self.task = columns.task
            self.kind = columns.form.kind
            self._first_place = place
            self.columns |= {role.key: str(name) for name, role in columns.used.items() if role.gathers is None}
        elif columns.form.kind != self.kind:
            before = f"{self._first_place} has" if self._first_place else "the model was trained on"
            raise InvalidArgument(
                f"{place} has {columns.form.kind}, but {before} {self.kind}. "
                "All files must be for one task: give them the same columns, or use --ignore-column."
            )
        return columns

    def _checked(
        self, place: str, record: dict[str, Any], columns: Columns, source: Any, notices: Notices
    ) -> Row | None:
        """None for one that is left out."""
        roles = columns.roles(place, record)
        verdict = next((names[0] for role, names in roles.items() if role.key == "verdict"), None)
        if verdict and not self._settings.verdict_column and not cells.is_blank(record[verdict]):
            _require_plain_verdict(place, verdict, record[verdict])
        try:
            row = checked_row(place, record, roles, columns.form, source)
        except InvalidArgument as error:
            notices.bad_row(error)
            return None
        if verdict and "verdict" not in row:
            notices.count(f"rows that are learnt although {verdict!r} is empty", place)
        if not row.pop("verdict", True):
            notices.count(f"rows left out because {verdict!r} rejects their answer", place)
            return None
        return row


def first_records(found: Iterator[Record], notices: Notices) -> list[Record]:
    """Takes those that show what the columns are for."""
    first: list[Record] = []
    size = 0
    for place, record in found:
        if isinstance(record, InvalidArgument):
            notices.bad_row(record)
            continue
        first.append((place, record))
        size += len(str(record))
        if len(first) == _SAMPLE_RECORDS or size > _SAMPLE_CHARACTERS:
            break
    return first


def checked_row(place: str, record: Mapping[str, Any], roles: Mapping[Role, list[str]], form: Form, source: Any) -> Row:
    row: Row = {"place": place}
    for role, names in roles.items():
        value = {name: record.get(name) for name in names} if role.gathers else record.get(names[0])
        if cells.is_blank(value) and role in form.optional:
            continue
        if role.is_path and isinstance(value, str) and value.strip() and isinstance(source, Path):
            value = (source if source.is_dir() else source.parent) / value.strip().replace("\\", "/")
        try:
            row[role.key] = role.check(value)
        except ValueError as error:
            what = f"{names[0]!r} {error if names[0] in record else 'is missing'}"
            raise InvalidArgument(f"{place}: {error if role.gathers else what}") from None
    return row


def _require_plain_verdict(place: str, name: str, value: Any) -> None:
    """A number may be a verdict, a score or a topic, and only the user knows which."""
    if cells.truth(value) is None:
        quoted = shlex.quote(name)
        raise InvalidArgument(
            f"{place}: {name!r} is {str(value)[:40]!r}, which may rate the answer. If it is 1 or 0, or yes or no, "
            f"--verdict-column {quoted} learns only the accepted answers. --ignore-column {quoted} learns all. "
            f"To predict it, give --label-column {quoted} with --text-column and --text-pair-column."
        )
