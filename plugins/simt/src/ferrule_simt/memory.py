"""Pooled device memory. All work on a device is in one queue, so a block can be used again as soon as it is dropped."""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ferrule.errors import Fail
from ferrule.providers import Buffer, Device
from ferrule.toolkit import debug

# The driver's allocation, and an offset in bytes.
Pointer: TypeAlias = tuple[Any, int]

_SMALLEST = 512
# Idle blocks may take this much, or as much as was ever in use at once if that is more.
_IDLE_BYTES = 64 << 20


class MemoryBlock:
    """Goes back to its pool when the last buffer over it is dropped. Without a pool it is another library's."""

    __slots__ = ("is_exported", "memory", "pool", "size")

    def __init__(self, memory: Any, size: int, pool: MemoryPool | None = None) -> None:
        self.memory = memory
        self.size = size
        self.pool = pool
        self.is_exported = False  # Another queue may still be using it when it is dropped.

    @property
    def is_shared(self) -> bool:
        """Whether another library can reach it, so that no work on it may be left in the queue."""
        return self.pool is None or self.is_exported

    def __del__(self) -> None:
        # The collector can run this at any point, so it takes no lock.
        if self.pool is not None:
            self.pool.returned.append((self.memory, self.size, self.is_exported))


class SimtBuffer(Buffer):
    def __init__(
        self, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any], block: MemoryBlock, offset: int = 0
    ) -> None:
        super().__init__(device, shape, dtype)
        self.block = block
        self.offset = offset
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    @property
    def pointer(self) -> Pointer:
        return self.block.memory, self.offset

    @property
    def start(self) -> tuple[int, int]:
        """An address space, and the first byte in it."""
        return id(self.block.memory), self.offset

    def overlaps(self, other: Buffer) -> bool:
        if not isinstance(other, SimtBuffer):
            return False
        space, first = self.start
        other_space, second = other.start
        return space == other_space and max(first, second) < min(first + self.nbytes, second + other.nbytes)


class MemoryPool:
    """`reserve(bytes)` gives memory that frees itself when dropped, or raises MemoryError.

    `settle()` waits for every queue of the device. Without it, a block that was exported is freed, not used again.
    """

    def __init__(
        self,
        name: str,
        reserve: Callable[[int], Any],
        largest: int,
        limit: int,
        advice: str,
        settle: Callable[[], None] | None = None,
    ) -> None:
        self._settle = settle
        self._exported: dict[int, list[Any]] = {}
        self._name = name
        self._reserve = reserve
        self._largest = largest
        self._limit = limit
        self._advice = advice
        self.returned: collections.deque[tuple[Any, int, bool]] = collections.deque()
        # Were a block the only owner, the collector could free its memory and then hand that back to the pool.
        self._lent: dict[int, Any] = {}
        self._idle: dict[int, list[Any]] = {}
        self._lock = threading.Lock()
        self._used = self._peak = 0
        self.reserved = 0

    def take(self, nbytes: int) -> MemoryBlock:
        if nbytes > self._largest:
            raise Fail(
                f"a tensor needs {_amount(nbytes)}, but {self._name} allocates at most {_amount(self._largest)} at "
                "once. Use a smaller batch, or another provider."
            )
        # Exact sizes let a memory checker see an overrun.
        size = max(nbytes, 1) if debug.enabled("poison") else min(_size_class(nbytes), self._largest)
        with self._lock:
            self._collect()
            if self._settle is not None and size in self._exported and not self._idle.get(size):
                self._settle()
                for own, blocks in self._exported.items():
                    self._idle.setdefault(own, []).extend(blocks)
                self._exported = {}
            memory = self._idle[size].pop() if self._idle.get(size) else self._grow(size)
            self._lent[id(memory)] = memory
            self._used += size
            self._peak = max(self._peak, self._used)
        return MemoryBlock(memory, size, self)

    def release(self) -> None:
        with self._lock:
            self._collect()
            self._drop_idle()

    def _collect(self) -> None:
        while self.returned:
            memory, size, is_exported = self.returned.popleft()
            del self._lent[id(memory)]
            self._used -= size
            if is_exported and self._settle is None:
                self.reserved -= size
            else:
                (self._exported if is_exported else self._idle).setdefault(size, []).append(memory)

    def _drop_idle(self) -> None:
        self._idle = {}
        self._exported = {}
        self.reserved = self._used

    def _grow(self, size: int) -> Any:
        if self.reserved - self._used > max(self._peak, _IDLE_BYTES):
            self._drop_idle()
        for _ in range(2):
            if self.reserved + size <= self._limit:
                try:
                    memory = self._reserve(size)
                    self.reserved += size
                    return memory
                except MemoryError:
                    pass
            self._drop_idle()
        raise Fail(
            f"{self._name} is out of memory: {_amount(size)} more are needed, with {_amount(self._used)} in use. "
            + self._advice
        )


def _size_class(nbytes: int) -> int:
    """Four classes for each doubling, so that sizes that creep up, as a decoder's do, find blocks to use again."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


def _amount(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
