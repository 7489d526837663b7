"""The micro-kernel for 4-bit weights and rows that are rounded to int8, block by block.

For each block of the depth its panel holds lines of four codes in a word, in the order of a `StagedRow`. Then comes a
line of scales, and a line of minus the zero points times the scales.
"""

from __future__ import annotations

from ferrule_ep_cpu.kernels.dots import dot_quads
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.quantized_panels import StagedRow
from ferrule_ep_cpu.kernels.tile import CACHE_LINE
from ferrule_ep_cpu.llvm.ir import IrFunction, Val
from ferrule_ep_cpu.target import Target

_SHORT_TILE = 4  # Rows, as when a few prompts share a step.


def multiply_rounded_tile(
    k: Kernel, top: StagedRow, rows: Val, panel: Val, out: Val, ahead: Val, ahead_bytes: Val
) -> None:
    """Of the rows from `top` on. It may read a full tile of them, and it prefetches `ahead`."""
    assert top.steps is not None
    form = top.form
    ahead_step = ahead_bytes // (form.blocks * form.block // 4)
    staged = top.data, top.steps, top.block_sums, form.blocks, form.block
    k.routine("tile_rounded", _tile, *staged, panel, out, ahead, ahead_step, rows)


def _tile(name: str, target: Target) -> IrFunction:
    f = IrFunction(name, ["ptr", "ptr", "ptr", "i64", "i64", "ptr", "ptr", "ptr", "i64", "i64"], has_fma=target.has_fma)
    with f.when(f.parameters[-1] <= _SHORT_TILE):
        _multiply(f, target, _SHORT_TILE)
        f.leave()
    _multiply(f, target, target.tile_rows)
    return f


def _multiply(f: IrFunction, target: Target, height: int) -> None:
    """A block's sums take all registers, so the totals stay in `out`."""
    data, steps, block_sums, blocks, length, panel, out, ahead, ahead_step, _ = f.parameters
    lanes = target.lanes
    line_bytes = 4 * target.tile_columns
    rows = range(height)
    offsets = range(0, line_bytes, 4 * lanes)
    for offset in range(0, len(rows) * line_bytes, 4 * lanes):
        f.store(out.at(offset), f.const(0, "float", lanes))
    cursor = f.variable(panel)
    future = f.variable(ahead)
    with f.loop(0, blocks) as block:
        sums = [[f.variable(f.const(0, "i32", lanes)) for _ in offsets] for _ in rows]
        with f.loop(block * length, block * length + length, 4) as position:
            line = cursor.get()
            for offset in range(0, line_bytes // 2, CACHE_LINE):
                f.prefetch(future.get().at(offset))
            future.set(future.get().at(ahead_step))
            codes = [f.load(line.at(offset), "i32", lanes) for offset in offsets]
            for row in rows:
                quad = f.load(data.at(blocks * length * row).at(position), "i32").splat(lanes)
                for total, column in zip(sums[row], codes, strict=True):
                    total.set(dot_quads(f, target, column, quad, total.get()))
            cursor.set(line.at(line_bytes))
        line = cursor.get()
        for row in rows:
            step, block_sum = (f.load(x.at(blocks * row + block, "float"), "float") for x in (steps, block_sums))
            for total, offset in zip(sums[row], offsets, strict=True):
                place = out.at(row * line_bytes + offset)
                scale, shift, before = (
                    f.load(x, "float", lanes) for x in (line.at(offset), line.at(line_bytes + offset), place)
                )
                f.store(
                    place, f.fma(total.get().convert("sitofp", "float") * step, scale, f.fma(block_sum, shift, before))
                )
        cursor.set(line.at(2 * line_bytes))
