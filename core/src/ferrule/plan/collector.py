"""Keeps Python's garbage collector from walking a large graph again and again while it is being compiled."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

# In nodes and inputs. A smaller graph meets no full collection anyway.
_LARGE_GRAPH = 2000
_RARELY = 1_000_003  # No program sets this itself.

_usual: list[int] = []  # The threshold to put back.


@contextlib.contextmanager
def without_full_collections(size: int) -> Iterator[None]:
    """Young objects are still collected, in every thread. Of overlapping uses, only the first has an effect."""
    young, middle, old = gc.get_threshold()
    if size < _LARGE_GRAPH or old == _RARELY:
        yield
        return
    _usual[:] = [old]
    gc.set_threshold(young, middle, _RARELY)
    try:
        yield
    finally:
        _restore()


def _restore() -> None:
    young, middle, old = gc.get_threshold()
    if old == _RARELY:
        gc.set_threshold(young, middle, *_usual)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)
