"""The memory of one run at a time: an arena that all of a session's modules take turns in."""

from __future__ import annotations

import ctypes

from ferrule.graph import Array
from ferrule_ep_cpu.runtime.layout import Arena
from ferrule_ep_cpu.runtime.memory import aligned_zeros, machine_bytes

POISON = 0xFF  # As a float, NaN.


class Workspace:
    def __init__(self) -> None:
        self.arena = Arena()
        self.address = ctypes.addressof(self.arena)
        self.block = aligned_zeros(0)
        self.outgrown: list[Array] = []  # Blocks that the current run still has buffers in.
        self._outgrown_bytes = 0

    def grow(self, needed: int, subject: str) -> None:
        """Give the current run a block of `needed` bytes or more."""
        if self.arena.used:
            self.outgrown.append(self.block)
            self._outgrown_bytes += self.arena.used
            spare = self._outgrown_bytes
        else:  # Room to grow, since a decoder's sizes rise a little with every token.
            spare = needed // 4 if self.block.size else 0
        self._replace(needed + (spare if 2 * (needed + spare) < machine_bytes() else 0), subject)

    def merge(self) -> None:
        """After a run that took several blocks: one block in which such a run fits."""
        total = self._outgrown_bytes + self.arena.used
        self.release()
        if 2 * total < machine_bytes():
            self._replace(total + total // 4, "a run")

    def release(self) -> None:
        self.outgrown = []
        self._outgrown_bytes = 0
        self.block = aligned_zeros(0)
        self.arena.size = self.arena.used = 0

    def _replace(self, size: int, subject: str) -> None:
        self.block = aligned_zeros(0)
        self.arena.size = self.arena.used = 0
        self.block = aligned_zeros(size, subject)
        self.arena.base = self.block.ctypes.data
        self.arena.size = size
