"""The errors of a module as data, for a host that has no Python to word them."""

from __future__ import annotations

import enum
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from ferrule.errors import CHECK_MESSAGES, Fail, FerruleError
from ferrule.graph import Expr
from ferrule.module.statements import Check, Require
from ferrule.terminal import printable


class Finding(enum.Enum):
    """What a kernel's check reports. It gives two int64s, `found` and `limit`, which may hold the bits of floats."""

    FOUND = "found"
    LIMIT = "limit"
    WHERE = "where"  # " at [0, 7]", if an input holds `found` there.
    LENGTH = "length"  # `found` as a float64 that is a whole number.
    DISTANCE = "distance"  # `found` as a float64.
    STEP = "step"  # `limit` as a float64.
    START = "start"  # The low half of `found` as a float32,
    SPAN = "span"  # and its high half.


Part: TypeAlias = str | Expr | Finding


@dataclass(frozen=True)
class Message:
    kind: type[FerruleError]
    parts: tuple[Part, ...]


def message_of(cause: Require | Check) -> Message:
    """With the run's values in place of its sizes and findings, it is the error that a session raises."""
    kind, parts = (Fail, _of_guard(cause)) if isinstance(cause, Require) else _of_check(cause)
    return Message(kind, tuple(printable(part) if isinstance(part, str) else part for part in parts))


def _of_guard(require: Require) -> Iterator[Part]:
    guard = require.guard
    details = iter(guard.details)
    yield f"{guard.subject}: "
    for text, name, _, _ in string.Formatter().parse(guard.message):
        yield text
        if name is not None:
            yield from _shown(next(details))


def _shown(detail: Any) -> Iterator[Part]:
    if not isinstance(detail, tuple | list):
        yield detail if isinstance(detail, Expr) else format(detail)
        return
    yield "["
    for position, item in enumerate(detail):
        if position:
            yield ", "
        yield from _shown(item)
    yield "]"


def _of_check(check: Check) -> tuple[type[FerruleError], Iterator[Part]]:
    kind, template = CHECK_MESSAGES[check.problem]
    names = {"subject": f"node '{check.node}' ({check.op})", "node": check.node, "source": check.source}
    parts: list[Part] = []
    for text, name, _, _ in string.Formatter().parse(template):
        parts.append(text)
        if name is not None:
            parts.append(names[name] if name in names else Finding(name))
    return kind, iter(parts)
