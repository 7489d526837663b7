"""Lays out a matrix's columns as panels: in NumPy for a weight, and natively for an operand that changes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ferrule.graph import Array, Constant
from ferrule.lowering import CodedMatrix
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike
from ferrule_ep_cpu.target import Target

BLOCK = 8


class Panels(Constant):
    """Marks a [*batch, *taps, depth, width] weight that its kernel reads as panels."""

    __slots__ = ("batch_rank", "columns")

    def __init__(self, weight: Constant, batch_rank: int = 0, columns: int | None = None) -> None:
        """`columns` is the panels' width, where that is not the target's."""
        super().__init__(weight.dtype, weight.shape, weight.read, (weight.key, "panels", batch_rank, columns))
        self.batch_rank = batch_rank
        self.columns = columns


class CodePanels(Constant):
    __slots__ = ("matrix",)

    def __init__(self, matrix: CodedMatrix) -> None:
        super().__init__(matrix.dtype, matrix.shape, matrix.read, (matrix.key, "codes"))
        self.matrix = matrix


def pack_weight(weight: Array, batch_rank: int, per_word: int, columns: int, allocate: Callable[[int], Array]) -> Array:
    """[*batch, *taps, depth, width] -> [*batch, panel, *taps, depth, columns], in words of `per_word` elements."""
    weight = weight.reshape(*weight.shape[:-2], weight.shape[-2] // per_word, per_word, weight.shape[-1])
    *leading, pair, width = weight.shape
    whole = width // columns
    panels = -(-width // columns)
    shape = (*leading[:batch_rank], panels, *leading[batch_rank:], columns, pair)
    packed = allocate(int(np.prod(shape)) * weight.itemsize).view(weight.dtype).reshape(shape)
    target = np.moveaxis(packed, (batch_rank, -2), (-2, -1))  # [*leading, pair, panel, column]
    source = weight[..., : whole * columns].reshape(*leading, pair, whole, columns)
    for member in range(pair):
        target[..., member, :whole, :] = source[..., member, :, :]
    if whole < panels:
        target[..., whole, : width - whole * columns] = weight[..., whole * columns :]
    return packed


def pack_panel(
    k: Kernel, source: Val, strides: tuple[ValLike, ValLike], depth: ValLike, width: Val, panel: Val
) -> None:
    """Copy `depth` by `width` words into a panel, and zero its other columns. Strides are bytes."""
    k.routine("pack", _pack, source, *strides, depth, width, panel)


def transposed(rows: list[Val]) -> list[Val]:
    """An 8 by 8 or a 16 by 16 block, in the shuffles that x86 and Arm both have."""
    side = len(rows)
    # Each 4 by 4 block is turned within its 128-bit lane, and then the blocks change places.
    starts = range(0, side, 4)

    def within_lanes(*picks: int) -> list[int]:
        return [start + pick for start in starts for pick in picks]

    def whole_lanes(parity: int) -> list[int]:
        return [start + n for start in range(4 * parity, 2 * side, 8) for n in range(4)]

    stages = [
        (1, within_lanes(0, side, 1, side + 1), within_lanes(2, side + 2, 3, side + 3)),
        (2, within_lanes(0, 1, side, side + 1), within_lanes(2, 3, side + 2, side + 3)),
        *((distance, whole_lanes(0), whole_lanes(1)) for distance in (4, 8) if distance < side),
    ]
    for distance, low, high in stages:
        rows = [rows[n & ~distance].shuffle(high if n & distance else low, rows[n | distance]) for n in range(side)]
    return [rows[n] for n in within_lanes(0, 2, 1, 3)]


def _pack(name: str, target: Target) -> IrFunction:
    f = IrFunction(name, ["ptr", "i64", "i64", "i64", "i64", "ptr"])
    source, down, across, depth, width, panel = f.parameters
    columns = target.tile_columns

    def place(row: Val, column: ValLike) -> Val:
        return panel.at(row * columns, "float").at(column, "float")

    with f.when(across.equals(4) & width.equals(columns)):
        with f.loop(0, depth) as row:
            f.store(place(row, 0), f.load(source.at(row * down), "float", columns))
        f.leave()
    with f.loop(0, f.select(width < columns, depth, 0)) as row:
        f.store(place(row, 0), f.const(0, "float", columns))
    block_rows = f.select(down.equals(4), depth // BLOCK * BLOCK, 0)
    block_columns = width // BLOCK * BLOCK
    with f.loop(0, block_columns, BLOCK) as column, f.loop(0, block_rows, BLOCK) as row:
        lines = [f.load(source.at((column + n) * across).at(row, "float"), "float", BLOCK) for n in range(BLOCK)]
        for n, line in enumerate(transposed(lines)):
            f.store(place(row + n, column), line)
    with (
        f.loop(f.select(block_columns.equals(width), block_rows, 0), depth) as row,
        f.loop(f.select(row < block_rows, block_columns, 0), width) as column,
    ):
        f.store(place(row, column), f.load(source.at(row * down).at(column * across), "float"))
    return f
