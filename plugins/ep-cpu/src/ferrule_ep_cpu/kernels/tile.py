"""The matrix micro-kernel: a few rows times one panel of columns, summed in registers.

Each row is read where it lies, through a table of pointers with a line for each tap. That makes a convolution a
matrix product with no im2col buffer. A panel holds `tile_columns` words for each step of the depth. A word is a
float32, or two or four neighbouring narrower numbers of the depth.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ferrule.graph import Dim
from ferrule_ep_cpu.kernels.dots import dot_bfloat16, dot_pairs, dot_quads
from ferrule_ep_cpu.kernels.kernel import Kernel, Routine
from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike, Variable
from ferrule_ep_cpu.target import Target

UNROLL = 4
CACHE_LINE = 64
LINE_WORDS = CACHE_LINE // 4
_SUMS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Words:
    """How a panel is stored and multiplied."""

    name: str
    element: str  # Of the sums.
    bytes: int  # Of one word in the panel.
    load: Callable[[IrFunction, Val, int], Val]
    multiply_add: Callable[[IrFunction, Target, Val, Val, Val], Val]


FLOAT32 = Words("f32", "float", 4, lambda f, at, n: f.load(at, "float", n), lambda f, _, a, b, c: f.fma(a, b, c))
INT16 = Words("i16", "i32", 4, lambda f, at, n: f.load(at, "i16", 2 * n), dot_pairs)
INT8 = Words("i8", "i32", 2, lambda f, at, n: f.load(at, "i8", 2 * n).convert("sext", "i16"), dot_pairs)
BFLOAT16 = Words("bf16", "float", 4, lambda f, at, n: f.load(at, "i32", n), dot_bfloat16)
BYTES = Words("bytes", "i32", 4, lambda f, at, n: f.load(at, "i8", 4 * n), dot_quads)


class RowTiles:
    """Deals rows evenly to tiles, since a short tile runs at a fraction of the speed."""

    def __init__(self, k: Kernel, rows: Val) -> None:
        self.k = k
        self.count = k.ceildiv(rows, k.target.tile_rows)
        self._small = rows // self.count
        self._larger = rows % self.count

    def start(self, tile: Val) -> Val:
        return tile * self._small + self.k.min(tile, self._larger)


def multiply_tile(
    k: Kernel,
    words: Words,
    *,
    table: Val,
    rows: Val,
    depth: ValLike,
    panel: Val,
    out: Val,
    taps: ValLike = 1,
    table_stride: ValLike = 0,
    skip: ValLike = 0,
    step: ValLike = 4,
    panel_stride: ValLike | None = None,
    out_stride: ValLike | None = None,
    resume: ValLike = 0,
    ahead: Val | None = None,
    ahead_step: ValLike = 0,
) -> None:
    """Strides, `skip` and `step` are bytes: a row's word `n` is at its pointer plus `skip + n * step`.

    With `resume`, the sums start from what `out` holds. `ahead` is prefetched, `ahead_step` bytes for every
    `UNROLL` steps of the depth.
    """
    dense = k.target.tile_columns * words.bytes
    is_dense = panel_stride is None and k.lift(step).number == 4
    k.routine(
        f"tile_{words.name}_{'dense' if is_dense else 'strided'}",
        _tile_routine(words, is_dense),
        table,
        table_stride,
        taps,
        rows,
        skip,
        depth,
        step,
        panel,
        dense if panel_stride is None else panel_stride,
        out,
        k.target.tile_columns * 4 if out_stride is None else out_stride,
        resume,
        panel if ahead is None else ahead,
        ahead_step,
    )


def row_starts(k: Kernel, table: Val) -> list[Val]:
    """Of a full tile."""
    return [k.load(table.at(row, "ptr"), "ptr") for row in range(k.target.tile_rows)]


def inline_tile(k: Kernel, words: Words, starts: list[Val], depth: Dim, panel: Val) -> list[list[Val]]:
    """The sums of the rows at `starts`, in registers. For a shallow product a call would cost as much."""
    target = k.target
    line_bytes = k.target.tile_columns * words.bytes
    zeros = k.const(0, words.element, target.lanes)
    sums = [[k.variable(zeros) for _ in range(target.tile_vectors)] for _ in starts]
    for position, steps in k.vectors(0, k.dim(depth), 2, is_exact=depth % 2 == 0):
        for n in range(steps):
            lefts = [start.at(position * 4).further(4 * n) for start in starts]
            _add_products(k, target, words, lefts, panel.at(position * line_bytes).further(n * line_bytes), sums)
    return [[total.get() for total in row] for row in sums]


def _add_products(
    f: IrFunction, target: Target, words: Words, lefts: list[Val], line: Val, sums: list[list[Variable]]
) -> None:
    right = [
        words.load(f, line.further(words.bytes * target.lanes * v), target.lanes) for v in range(target.tile_vectors)
    ]
    for address, row in zip(lefts, sums, strict=True):
        left = f.load(address, words.element).splat(target.lanes)
        for total, column in zip(row, right, strict=True):
            total.set(words.multiply_add(f, target, left, column, total.get()))


@functools.cache
def _tile_routine(words: Words, is_dense: bool) -> Routine:
    """Always the same object, since compiled routines are found by it."""
    return functools.partial(_tile, words, is_dense)


def _tile(words: Words, is_dense: bool, name: str, target: Target) -> IrFunction:
    signature = "ptr i64 i64 i64 i64 i64 i64 ptr i64 ptr i64 i64 ptr i64"
    f = IrFunction(name, signature.split(), has_fma=target.has_fma)
    table, table_stride, taps, rows, skip, depth, step, panel, stride, out, out_stride, resume, *ahead = f.parameters
    lanes = target.lanes
    vectors = range(target.tile_vectors)
    line_bytes = target.tile_columns * words.bytes
    if is_dense:
        step = f.const(4)
        stride = f.const(line_bytes)

    def multiply(count: int) -> None:
        # Through a variable, so that the addresses are not all computed ahead of the choice of `count`.
        corner = f.variable(out).get()
        places = [[corner.at(out_stride * row + 4 * lanes * v) for v in vectors] for row in range(count)]
        sums = [[f.variable(f.const(0, words.element, lanes)) for _ in vectors] for _ in range(count)]
        pairs = [pair for row in zip(sums, places, strict=True) for pair in zip(*row, strict=True)]
        with f.when(resume.differs(0)):
            for total, place in pairs:
                total.set(f.load(place, words.element, lanes))
        # A short tile has too few sums to hide their latency, so steps of the depth take turns among copies.
        copies = max(_SUMS_IN_FLIGHT // len(pairs), 1) if is_dense and words == FLOAT32 else 1
        spares = [[[f.variable(f.const(0, "float", lanes)) for _ in row] for row in sums] for _ in range(copies - 1)]
        cursor = f.variable(panel)
        future = f.variable(ahead[0])

        def advance(starts: list[Val], position: Val, steps: int) -> None:
            line = cursor.get()
            for n in range(steps):
                lefts = [start.at(position * step).further(step * n) for start in starts]
                _add_products(f, target, words, lefts, line.further(stride * n), [sums, *spares][n % copies])
            cursor.set(line.at(stride * steps))

        with f.loop(0, taps) as tap:
            starts = [f.load(table.at(tap * table_stride + 8 * row), "ptr").at(skip) for row in range(count)]
            whole = depth // UNROLL * UNROLL if is_dense else f.const(0)
            if is_dense:
                with f.loop(0, whole, UNROLL) as position:
                    for offset in range(0, line_bytes, CACHE_LINE):
                        f.prefetch(future.get().at(offset))
                    future.set(future.get().at(ahead[1]))
                    advance(starts, position, UNROLL)
            with f.loop(whole, depth) as position:
                advance(starts, position, 1)
        for n, (total, place) in enumerate(pairs):
            f.store(place, sum((spare[n // len(vectors)][n % len(vectors)].get() for spare in spares), total.get()))

    for count in range(target.tile_rows, 0, -1):
        with f.when(rows.equals(count)):
            multiply(count)
            f.leave()
    return f
