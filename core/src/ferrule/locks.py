"""Locks that leave a process free to fork at any moment."""

from __future__ import annotations

import logging  # noqa: F401  Were it first imported while a fork waits, only half of its own fork handlers would run.
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_held_during_fork: list[Any] = []

# A fork goes ahead after this long, since the forking thread may itself be what the others wait for.
_FORK_PATIENCE_SECONDS = 10


class _NoFork:
    """Any number of threads may be inside at once."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.inside: list[int] = []

    def __enter__(self) -> None:
        with self.changed:
            self.inside.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self.changed:
            self.inside.remove(threading.get_ident())
            self.changed.notify_all()


# A fork waits for the threads that are in a `with no_fork:`. It is for imports, whose locks a child would never get.
no_fork = _NoFork()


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
    """Make a fork wait for a reentrant lock. Its holders must not enter `no_fork`."""
    with no_fork.changed:
        _held_during_fork.append(lock)


def _before_fork() -> None:
    own = {threading.get_ident()}
    no_fork.changed.acquire()
    no_fork.changed.wait_for(lambda: own.issuperset(no_fork.inside), _FORK_PATIENCE_SECONDS)
    for lock in _held_during_fork:
        lock.acquire()


def _after_fork() -> None:
    for lock in _held_during_fork:
        lock.release()
    no_fork.changed.release()


def _after_fork_in_child() -> None:
    no_fork.inside = [thread for thread in no_fork.inside if thread == threading.get_ident()]
    _after_fork()
    for lock in _locks:
        lock.held = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
