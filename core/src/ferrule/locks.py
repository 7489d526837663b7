"""Locks that leave a process free to fork at any moment."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()

# A fork waits for whoever holds this. It is for short work that a child could not finish or repeat, such as an import.
no_fork = threading.RLock()
_held_during_fork: list[Any] = [no_fork]


class Lock:
    """Reentrant, and free in a child process even if another thread held it. Write `with lock.held:`."""

    def __init__(self) -> None:
        self.held = threading.RLock()
        _locks.add(self)


class cached_property(Generic[Result]):
    """Without the lock that Python 3.11's shares between all instances, which a fork can copy while it is held."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def hold_during_fork(lock: Any) -> None:
    """Make a fork wait for a reentrant lock. Its holders must not wait for `no_fork`, which is taken first."""
    with no_fork:
        _held_during_fork.append(lock)


def _before_fork() -> None:
    for lock in _held_during_fork:
        lock.acquire()


def _after_fork() -> None:
    for lock in reversed(_held_during_fork):
        lock.release()


def _after_fork_in_child() -> None:
    _after_fork()
    for lock in _locks:
        lock.held = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
