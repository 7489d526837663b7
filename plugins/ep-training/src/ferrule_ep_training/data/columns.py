"""Decides what each column is for, and answers for those that are not used."""

from __future__ import annotations

import functools
import re
import shlex
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.cells import is_blank, truth
from ferrule_ep_training.data.tables import UNNAMED
from ferrule_ep_training.settings import Settings


@dataclass(frozen=True)
class _Role:
    purpose: str
    names: str  # The usual ones, best first.


_ROLES = {
    "text": _Role(
        "the text",
        "text sentence content review utterance query message comment tweet document body input question "
        "text1 texta sentence1 sentencea question1 premise",
    ),
    "text_pair": _Role("the second text", "textpair text2 textb sentence2 sentenceb question2 hypothesis"),
    "label": _Role("the class", "label labels category class target intent sentiment topic tag"),
    "prompt": _Role("the prompt", "prompt instruction question input query"),
    "context": _Role("the end of the prompt", "input context passage"),
    "completion": _Role("the answer", "completion response answer output"),
    "messages": _Role("the chat", "messages conversations conversation chat"),
    "system": _Role("the system message", "system systemprompt"),
    "tools": _Role("the tools", "tools"),
    "documents": _Role("the documents", "documents"),
    "variables": _Role("the template's variables", "chattemplatekwargs"),
    "verdict": _Role("the verdict on the answer", "label labels accepted correct iscorrect score rating reward"),
}
_BESIDE_ANSWERS = ("system", "tools", "documents", "variables", "verdict")
# The roles that a row must have, and those that it may have. The first form that fits is taken.
_FORMS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("messages",): _BESIDE_ANSWERS,
    ("prompt", "completion"): ("context", *_BESIDE_ANSWERS),
    ("text", "text_pair", "label"): (),
    ("text", "label"): (),
    ("text",): (),
}
_LONGEST_NAME = 200
_MOST_LISTED = 20
_MOST_WATCHED = 1000  # Unused columns, and labels for each of them.
# Three words in a row, or a run of a script that has no spaces (Thai, Japanese, Chinese).
_PROSE = re.compile(r"\b[^\W\d_]+(?:[\s,'’-]+[^\W\d_]+)(?:\s+[^\W\d_]+)|[\u0e00-\u0e7f\u3040-\u9fff]{6}")  # noqa: RUF001
_PROSE_WITHIN = 300


@functools.lru_cache(maxsize=4096)
def _plain(name: object) -> str:
    return re.sub(r"[\s_\-\"\ufeff]+", "", str(name)).casefold()


def asked_columns(settings: Settings) -> dict[str, str]:
    """The columns that the user named, by role."""
    return {role: name for role in _ROLES if (name := getattr(settings, f"{role}_column", None))}


def is_ignored(name: object, settings: Settings) -> bool:
    return _plain(name) in map(_plain, settings.ignore_column)


def _find(role: str, names: Collection[str], settings: Settings) -> str | None:
    asked = asked_columns(settings)
    if role in asked and asked[role] in names:
        return asked[role]
    if role in asked:
        wishes = [_plain(asked[role])]
    else:
        taken = set(map(_plain, [*asked.values(), *settings.ignore_column]))
        wishes = [wish for wish in _ROLES[role].names.split() if wish not in taken]
    spelled = {_plain(name): name for name in reversed(list(names)) if len(str(name)) <= _LONGEST_NAME}
    return next((spelled[wish] for wish in wishes if wish in spelled), None)


def is_header(cells: Sequence[str], settings: Settings) -> bool:
    return any(_find(role, cells, settings) for form in _FORMS for role in form)


def listing(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more


def _choose_form(place: str, names: Sequence[str], settings: Settings) -> tuple[str, ...]:
    asked = asked_columns(settings)
    have = f"the columns at {place} are {listing(names)}"
    for role in sorted(asked):
        if any(role in form for form in _FORMS) and _find(role, names, settings) is None:
            raise InvalidArgument(f"there is no column {asked[role]!r}: {have}")
    kept = [name for name in names if not is_ignored(name, settings) and not str(name).startswith(UNNAMED)]
    if {"chosen", "rejected"} <= set(map(_plain, kept)):
        raise InvalidArgument(
            f"{have}. Training on preferences is not supported. To learn the chosen answers alone, give "
            "--ignore-column rejected, with --completion-column chosen or --messages-column chosen."
        )
    for form, optional in _FORMS.items():
        task = "classification" if "label" in form else "causal-lm"
        is_wanted = set(asked) <= {*form, *optional} and settings.task in (None, task)
        if is_wanted and all(_find(role, names, settings) for role in form):
            if form == ("text",) and len(kept) > 1 and settings.task is None:
                raise InvalidArgument(
                    f"{have}. Give --label-column to classify, or --task causal-lm to model the text."
                )
            return form
    raise InvalidArgument(
        f"{have}. They must be text and label, prompt and completion, messages, or text alone. "
        "Add a header, or name them with --text-column, --label-column and the like."
    )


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
        self.prose_rows += bool(_PROSE.search(text, 0, _PROSE_WITHIN))
        self.has_false |= truth(value) is False
        if not self.varies and len(self.by_label) < _MOST_WATCHED:
            self.varies = self.by_label.setdefault(label, hash(text)) != hash(text)


class Columns:
    """The first record decides the form. In JSON, any record may bring a column that the first lacks."""

    def __init__(self, place: str, names: Sequence[str], settings: Settings) -> None:
        self.form = _choose_form(place, names, settings)
        self._settings = settings
        self._required = {role: str(_find(role, names, settings)) for role in self.form}
        self._used = {name: role for role, name in self._required.items()}
        self._unused: dict[str, _Unused] = {}
        self._names: Sequence[str] = ()
        self._roles = self._required

    def roles(self, place: str, record: Mapping[str, Any]) -> dict[str, str]:
        """The name of each role's column in this record. It takes note of the other columns."""
        if list(record) != self._names:
            self._names = list(record)
            self._roles = dict(self._required)
            for role in _FORMS[self.form]:
                free = [name for name in record if name not in self._roles.values()]
                if (name := _find(role, free, self._settings)) is not None:
                    self._roles[role] = name
                    self._used[name] = role
        label = str(record.get(self._required["label"])) if "label" in self.form else None
        for name in [name for name in record if name not in self._roles.values()]:
            if name not in self._unused and len(self._unused) < _MOST_WATCHED:
                self._unused[name] = _Unused(place)
            if name in self._unused and not self._repeats_used_text(record[name], record):
                self._unused[name].see(record[name], label)
        return self._roles

    def _repeats_used_text(self, value: Any, record: Mapping[str, Any]) -> bool:
        """Public chat data often has its first question in a column of its own as well."""
        turns = record.get(self._required.get("messages", ""))
        texts = [turn.get("content") for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
        texts += [record.get(name) for name in self._required.values()]
        return isinstance(value, str) and any(isinstance(text, str) and text == value for text in texts)

    def describe(self) -> str:
        used = ", ".join(f"{name!r} as {_ROLES[role].purpose}" for name, role in self._used.items())
        return f"{used}; not used: {listing(self._unused) or 'none'}"

    def check_unused(self, source: str) -> None:
        """Stops at a column that seems to matter, and warns of the others."""
        for role, name in asked_columns(self._settings).items():
            if role not in self._used.values():
                raise InvalidArgument(f"there is no column {name!r} in {source}, which has {self.describe()}")
        doubtful = {name: seen for name, seen in self._unused.items() if not is_ignored(name, self._settings)}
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
        if self.form == ("text",):
            if self._settings.task is None and not str(name).startswith(UNNAMED):
                return "is not in the first row", "Give it to every row, or give --task causal-lm to model the text"
            return None
        if "label" not in self.form and seen.has_false:
            return (
                "may mark rejected answers",
                f"To learn only those that it calls true, give --verdict-column {quoted}",
            )
        follows_class = not seen.varies and seen.filled_rows > len(seen.by_label)
        if follows_class or seen.prose_rows * 2 <= seen.filled_rows:
            return None
        if self.form == ("text", "label"):
            return "holds text", f"To classify pairs of texts, give --text-pair-column {quoted}"
        if "prompt" in self.form and "context" not in self._used.values():
            return "holds text", f"To add it to the prompt, give --context-column {quoted}"
        return "holds text", "Join it to a column that is used"
