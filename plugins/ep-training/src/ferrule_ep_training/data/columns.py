"""Decides what each column is for, and answers for those that are not used."""

from __future__ import annotations

import dataclasses
import functools
import re
import shlex
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.cells import is_blank, truth
from ferrule_ep_training.data.forms import Form, Role
from ferrule_ep_training.data.tables import UNNAMED
from ferrule_ep_training.settings import Settings

_LONGEST_NAME = 200
_MOST_LISTED = 20
_MOST_WATCHED = 1000  # Unused columns, and labels for each of them.
# Three words in a row, or a run of a script that has no spaces (Thai, Japanese, Chinese).
_PROSE = re.compile(r"\b[^\W\d_]+(?:[\s,'’-]+[^\W\d_]+)(?:\s+[^\W\d_]+)|[\u0e00-\u0e7f\u3040-\u9fff]{6}")  # noqa: RUF001
_PROSE_WITHIN = 300
_ABOUT_THE_ROW = ("id", "uuid", "guid", "url")  # Words with hyphens between them, but no prose.


@functools.lru_cache(maxsize=4096)
def _plain(name: object) -> str:
    return re.sub(r"[\s_\-\"\ufeff]+", "", str(name)).casefold()


def asked_columns(settings: Settings) -> dict[str, str]:
    """The columns that the user named, by flag."""
    named = {found.name: getattr(settings, found.name) for found in dataclasses.fields(settings)}
    del named["ignore_column"]
    return {key.removesuffix("_column"): name for key, name in named.items() if key.endswith("_column") and name}


def is_ignored(name: object, settings: Settings) -> bool:
    return _plain(name) in map(_plain, settings.ignore_column)


def listing(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more


def _spelled(wishes: Iterable[str], names: Collection[str]) -> str | None:
    spelled = {_plain(name): name for name in reversed(list(names)) if len(str(name)) <= _LONGEST_NAME}
    return next((spelled[wish] for wish in wishes if wish in spelled), None)


class Matcher:
    """Finds the task and the form that a file's columns fit. Of several, the first is taken.

    `known` gives each role's column in the data that a model was trained on.
    """

    def __init__(
        self, forms: Sequence[tuple[str, Form]], settings: Settings, known: Mapping[str, str] | None = None
    ) -> None:
        self.settings = settings
        self.asked = asked_columns(settings)
        self._forms = sorted(forms, key=lambda entry: (entry[1].is_last_resort, entry[1].takes_anything))
        self._known = known or {}

    def find(self, role: Role, names: Collection[str]) -> str | None:
        for flag in role.flags:
            if flag in self.asked:
                return self.asked[flag] if self.asked[flag] in names else _spelled([_plain(self.asked[flag])], names)
        taken = set(map(_plain, [*self.asked.values(), *self.settings.ignore_column]))
        wishes = [_plain(self._known[role.key])] if role.key in self._known else []
        return _spelled((wish for wish in wishes + role.names.split() if wish not in taken), names)

    def is_header(self, cells: Sequence[str]) -> bool:
        return any(self.find(role, cells) for _, form in self._forms for role in form.required)

    def _assign(self, form: Form, sample: Mapping[str, list[Any]]) -> dict[Role, list[str]] | None:
        """The columns of each required role."""
        if not self.asked.keys() <= {flag for role in form.roles for flag in role.flags}:
            return None
        found: dict[Role, list[str]] = {}
        free = list(sample)
        for role in form.required:
            if role.gathers is None:
                name = self.find(role, free)
                found[role] = [] if name is None else [name]
            else:
                found[role] = [name for name in self._kept(free) if role.gathers(_plain(name), sample[name])]
            if not found[role]:
                return None
            free = [name for name in free if name not in found[role]]
        return found

    def _kept(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not is_ignored(name, self.settings) and not str(name).startswith(UNNAMED)]

    def match(self, place: str, records: Sequence[Mapping[str, Any]], *, is_named: bool) -> Columns:
        """`records` are the first ones. If the task `is_named`, their cells decide nothing."""
        sample: dict[str, list[Any]] = {}
        for record in records:
            for name, value in record.items():
                sample.setdefault(name, []).extend([] if is_blank(value) else [value])
        have = f"the columns at {place} are {listing(sample)}"
        required = {flag for _, form in self._forms for role in form.required for flag in role.flags}
        optional = {flag for _, form in self._forms for role in form.optional for flag in role.flags}
        for flag, name in self.asked.items():
            if flag in required - optional and _spelled([_plain(name)], sample) is None:
                raise InvalidArgument(f"there is no column {name!r}: {have}")
        for task, form in self._forms:
            if (found := self._assign(form, sample)) is None:
                continue
            cells = {role.key: [x for name in names for x in sample[name]] for role, names in found.items()}
            if not is_named and not form.fits(cells | {"columns": [x for names in found.values() for x in names]}):
                continue
            if form.takes_anything and len(self._kept(sample)) > 1 and not is_named:
                raise InvalidArgument(f"{have}. Give --label-column to classify, or --task {task} to use it alone.")
            return Columns(task, form, found, self)
        raise InvalidArgument(f"{have}. {self._advice()}")

    def _advice(self) -> str:
        tasks = dict.fromkeys(task for task, _ in self._forms)
        if len(tasks) > 1:
            return (
                "They fit no task, as text and label, prompt and completion, or messages would. Add a header, name "
                "them with --text-column, --label-column and the like, or name the --task to see what it reads."
            )
        usual = ([role.names.split()[0] for role in form.required if role.names] for _, form in self._forms)
        layouts = dict.fromkeys(" and ".join(names) for names in usual if len(names) > 1 or len(self._forms) < 3)
        flags = dict.fromkeys(role.flags[0] for _, form in self._forms for role in form.required if role.flags)
        named = ", ".join(f"--{flag.replace('_', '-')}-column" for flag in flags)
        return f"For {next(iter(tasks))} they must be {'; or '.join(layouts)}. Add a header, or name them with {named}."


@dataclass
class _Unused:
    """What an unused column has held so far."""

    place: str
    prose_rows: int = 0
    filled_rows: int = 0
    has_false: bool = False
    varies: bool = False  # Within a class. One that does not is the class's name or description.
    by_label: dict[object, int] = field(default_factory=dict)

    def see(self, value: Any, label: object) -> None:
        if is_blank(value):
            return
        text = str(value)
        self.filled_rows += 1
        self.prose_rows += not isinstance(value, Mapping) and bool(_PROSE.search(text, 0, _PROSE_WITHIN))
        self.has_false |= truth(value) is False
        if not self.varies and len(self.by_label) < _MOST_WATCHED:
            self.varies = self.by_label.setdefault(label, hash(text)) != hash(text)


class Columns:
    """The roles of one file's columns. In JSON, any record may bring a column that the first ones lack."""

    def __init__(self, task: str, form: Form, required: Mapping[Role, list[str]], matcher: Matcher) -> None:
        self.task = task
        self.form = form
        self._matcher = matcher
        self._required = dict(required)
        self.used = {name: role for role, names in required.items() for name in names}
        self._first = {role.key: names[0] for role, names in required.items()}
        self._unused: dict[str, _Unused] = {}
        self._names: Sequence[str] = ()
        self._roles = self._required
        self._taken = set(self.used)

    def roles(self, place: str, record: Mapping[str, Any]) -> dict[Role, list[str]]:
        """The names of each role's columns in this record. It takes note of the other columns."""
        if list(record) != self._names:
            self._names = list(record)
            self._find_optional(record)
        label = str(record.get(self._first["label"])) if "label" in self._first else None
        for name in [name for name in record if name not in self._taken]:
            if name not in self._unused and len(self._unused) < _MOST_WATCHED:
                self._unused[name] = _Unused(place)
            if name in self._unused and not self._repeats_used_text(record[name], record):
                self._unused[name].see(record[name], label)
        return self._roles

    def _find_optional(self, record: Mapping[str, Any]) -> None:
        self._roles = dict(self._required)
        self._taken = {name for names in self._required.values() for name in names}
        for role in self.form.optional:
            free = [name for name in record if name not in self._taken]
            if role.gathers is None:
                names = list(filter(None, [self._matcher.find(role, free)]))
            else:
                kept = (name for name in free if not is_ignored(name, self._matcher.settings))
                names = [name for name in kept if role.gathers(_plain(name), [record[name]])]
            if names:
                self._roles[role] = names
                self._taken.update(names)
                self.used |= dict.fromkeys(names, role)

    def _repeats_used_text(self, value: Any, record: Mapping[str, Any]) -> bool:
        """Public data often has a chat's first question, the whole chat or a sentence's words a second time."""
        for used in (record.get(name) for name in self._first.values()):
            items = used if isinstance(used, list) else [used]
            contents = [item.get("content") if isinstance(item, dict) else item for item in items]
            texts = [text for text in contents if isinstance(text, str)]
            if isinstance(value, list) and isinstance(used, list) and value == used:
                return True
            if isinstance(value, str) and (value in texts or "".join(value.split()) == "".join(texts)):
                return True
        return False

    def describe(self) -> str:
        by_role: dict[Role, list[str]] = {}
        for name, role in self.used.items():
            by_role.setdefault(role, []).append(name)
        used = ", ".join(f"{listing(names)} as {role.purpose}" for role, names in by_role.items())
        return f"{used}; not used: {listing(self._unused) or 'none'}"

    def check_unused(self, source: str) -> None:
        """Stops at a column that seems to matter, and warns of the others."""
        for flag, name in self._matcher.asked.items():
            if not any(flag in role.flags for role in self.used.values()):
                raise InvalidArgument(f"there is no column {name!r} in {source}, which has {self.describe()}")
        settings = self._matcher.settings
        doubtful = {name: seen for name, seen in self._unused.items() if not is_ignored(name, settings)}
        for name, seen in doubtful.items():
            if objection := self._objection(name, seen):
                what, remedy = objection
                raise InvalidArgument(
                    f"the column {name!r} at {seen.place} {what}, but would not be used. {remedy}, "
                    f"or leave it out with --ignore-column {shlex.quote(str(name))}."
                )
        if doubtful:
            advice = "If that is meant, --ignore-column says so."
            warnings.warn(f"columns of {source} that are not used: {listing(doubtful)}. {advice}", stacklevel=2)

    def _objection(self, name: str, seen: _Unused) -> tuple[str, str] | None:
        """What the column seems to be, and how to use it."""
        quoted = shlex.quote(str(name))
        if self.form.takes_anything:
            if self._matcher.settings.task is None and not str(name).startswith(UNNAMED):
                return "is not in the first rows", f"Give it to every row, or give --task {self.task}"
            return None
        if seen.has_false and any(role.key == "verdict" for role in self.form.optional):
            return (
                "may mark rejected answers",
                f"To learn only those that it calls true, give --verdict-column {quoted}",
            )
        follows_class = not seen.varies and seen.filled_rows > len(seen.by_label)
        if follows_class or seen.prose_rows * 2 <= seen.filled_rows or _plain(name) in _ABOUT_THE_ROW:
            return None
        has_context = any(role.key == "context" for role in self.used.values())
        if self.form.second_text and not has_context:
            return "holds text", f"{self.form.second_text} {quoted}"
        return "holds text", "Join it to a column that is used"
