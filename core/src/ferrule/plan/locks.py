"""Locks that a child process can take, even if another thread held them at the fork."""

from __future__ import annotations

import os
import threading
import weakref

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """Reentrant. Write `with lock.held:`."""

    def __init__(self) -> None:
        self.held = threading.RLock()
        _locks.add(self)


def _renew() -> None:
    for lock in _locks:
        lock.held = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
