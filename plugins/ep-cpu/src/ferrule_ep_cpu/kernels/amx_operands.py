"""How Intel's matrix unit takes its operands. Its eight registers each hold 16 rows of 16 words.

It multiplies bytes or bfloat16s. A float32 is exactly the sum of three bfloat16s, its planes.

A row is staged plane after plane. A panel of narrow words is read as it is stored. One of floats is staged as
[vector of columns, step, plane, 16 lines].
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ferrule_ep_cpu.kernels.amx_registers import BYTES as LINE
from ferrule_ep_cpu.kernels.amx_registers import SIDE
from ferrule_ep_cpu.kernels.kernel import Kernel, Routine
from ferrule_ep_cpu.kernels.tile import BFLOAT16, BYTES, FLOAT32, Words
from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike
from ferrule_ep_cpu.target import Target

TILE_ROWS = 2 * SIDE
MOST_DEPTH = 768  # Words that are staged at one time.


@dataclass(frozen=True)
class Operands:
    """A kind of word."""

    name: str
    stored: Words
    multiplied: Words
    planes: int = 1

    @property
    def is_float32(self) -> bool:
        return self.stored == FLOAT32

    @property
    def step(self) -> int:
        """Stored words of the depth that one instruction covers."""
        return 2 * SIDE if self.is_float32 else SIDE

    def plane_bytes(self, words: Val) -> Val:
        """Of a staged row. A spare line takes the last store, and an odd count keeps rows in different cache sets."""
        return ((words.f.ceildiv(words, self.step) + 1) | 1) * LINE

    @property
    def most_plane_bytes(self) -> int:
        return (MOST_DEPTH // self.step + 1) * LINE

    @property
    def vector_bytes(self) -> int:
        """Of a staged panel, for each 16 columns."""
        return MOST_DEPTH // self.step * self.planes * SIDE * LINE


EXACT_FLOATS = Operands("f32", FLOAT32, BFLOAT16, planes=3)
ROUNDED_FLOATS = Operands("rounded", FLOAT32, BFLOAT16)
OPERANDS = {
    FLOAT32: EXACT_FLOATS,
    BFLOAT16: Operands("bf16", BFLOAT16, BFLOAT16),
    BYTES: Operands("bytes", BYTES, BYTES),
}


@dataclass(frozen=True)
class Panel:
    """`depth` lines of words, and where they are staged. `stride` bytes part its lines, or a turned one's columns."""

    source: Val
    stride: Val
    depth: Val
    staged: Val


_Build = Callable[[Operands, str, Target], IrFunction]


def call(k: Kernel, build: _Build, operands: Operands, *arguments: ValLike) -> Val:
    return k.routine(f"amx{build.__name__}_{operands.name}", _routine(build, operands), *arguments)


@functools.cache
def _routine(build: _Build, operands: Operands) -> Routine:
    """Always the same object, since compiled routines are found by it."""
    return functools.partial(build, operands)
