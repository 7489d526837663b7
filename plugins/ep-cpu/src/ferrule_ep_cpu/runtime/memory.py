"""Aligned memory, in huge pages where the system grants them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from typing import Any

import numpy as np

from ferrule.errors import Fail
from ferrule.graph import Array

ALIGNMENT = 128
_HUGE_PAGE = 2 << 20
RECYCLED_BYTES = 1 << 15
_REGION = 16 * _HUGE_PAGE  # At most. They start small, for the sake of small models.
_LEAST_IN_REGION = 1 << 17
_UNKNOWN_MEMORY = 1 << 46  # More than any machine has.


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX."""

    _fields_ = [
        ("size", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_memory", ctypes.c_uint64),
        ("others", ctypes.c_uint64 * 6),
    ]


@functools.cache
def machine_bytes() -> int:
    if sys.platform == "win32":
        status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
        is_known = ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status))
        return status.total_memory if is_known else _UNKNOWN_MEMORY
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (OSError, ValueError):
        return _UNKNOWN_MEMORY


def too_large(size: int, subject: str) -> Fail:
    return Fail(
        f"{subject} needs {size / 2**30:,.1f} GiB of memory, which is more than this machine can give "
        f"(it has {machine_bytes() / 2**30:,.1f} GiB). Use a smaller batch or shorter inputs."
    )


def aligned_zeros(size: int, subject: str = "the model") -> Array:
    """Bytes that take no memory until they are written."""
    if size > machine_bytes():
        raise too_large(size, subject)
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE") else ALIGNMENT
    try:
        if alignment == ALIGNMENT:
            block = np.zeros(size + alignment, np.uint8)
        else:
            pages = mmap.mmap(-1, round_up(size, alignment) + alignment, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            block = np.frombuffer(pages, np.uint8)
    except (MemoryError, OSError):
        raise too_large(size, subject) from None
    start = -block.ctypes.data % alignment
    return block[start : start + size]


class Regions:
    """Hands out weights' memory from large regions, since most weights are smaller than a huge page."""

    def __init__(self) -> None:
        self._rest = aligned_zeros(0)
        self._taken = 0

    def take(self, size: int) -> Array:
        self._taken += size
        if not _LEAST_IN_REGION <= size <= _REGION // 2:
            return aligned_zeros(size)
        if size > self._rest.size:
            self._rest = aligned_zeros(min(_REGION, round_up(2 * self._taken, _HUGE_PAGE)))
        taken = self._rest[:size]
        self._rest = self._rest[round_up(size) :]
        return taken


class Recycler:
    """Memory for one large output. Fresh pages cost a fault each, so memory that the caller let go is used again."""

    _KEPT = 2  # A decoder holds its previous cache while the next one is written.

    def __init__(self) -> None:
        self._blocks: list[tuple[Array, int]] = []  # With where each is aligned.

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        blocks = self._blocks
        for kept in blocks:
            # Every view of a block refers to it. With none, only its pair and this call do.
            if size <= kept[0].size - ALIGNMENT <= 2 * size and sys.getrefcount(kept[0]) == 2:
                return np.ndarray(shape, dtype, *kept)
        grows = bool(blocks) and blocks[-1][0].size - ALIGNMENT < size
        block = np.empty(size + grows * size // 8 + ALIGNMENT, np.uint8)
        blocks[:] = [*blocks[1 - self._KEPT :], (block, -block.ctypes.data % ALIGNMENT)]
        return np.ndarray(shape, dtype, *blocks[-1])
