"""The micro-kernel for 4-bit weights and rows that are rounded to int8, block by block.

For each block of the depth its panel holds lines of four codes in a word, in the order of a `StagedRow`. Then comes a
line of scales, and a line of minus the zero points times the scales.
"""

from __future__ import annotations

from ferrule_ep_cpu.kernels.dots import dot_quads
from ferrule_ep_cpu.kernels.kernel import ROUTINES, Kernel
from ferrule_ep_cpu.kernels.quantized_panels import StagedRow
from ferrule_ep_cpu.llvm.ir import IrFunction, Val
from ferrule_ep_cpu.target import Target


def multiply_rounded_tile(k: Kernel, top: StagedRow, panel: Val, out: Val) -> None:
    """Always of a full tile of rows, from `top` on."""
    assert top.steps is not None
    k.routine("tile_rounded", top.data, top.steps, top.block_sums, top.form.blocks, top.form.block, panel, out)


def _tile(name: str, target: Target) -> IrFunction:
    """A block's sums take all registers, so the totals stay in `out`."""
    f = IrFunction(name, ["ptr", "ptr", "ptr", "i64", "i64", "ptr", "ptr"], has_fma=target.has_fma)
    data, steps, block_sums, blocks, length, panel, out = f.parameters
    lanes = target.lanes
    line_bytes = 4 * target.tile_columns
    rows = range(target.tile_rows)
    offsets = range(0, line_bytes, 4 * lanes)
    for offset in range(0, len(rows) * line_bytes, 4 * lanes):
        f.store(out.at(offset), f.const(0, "float", lanes))
    cursor = f.variable(panel)
    with f.loop(0, blocks) as block:
        sums = [[f.variable(f.const(0, "i32", lanes)) for _ in offsets] for _ in rows]
        with f.loop(block * length, block * length + length, 4) as position:
            line = cursor.get()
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
    return f


ROUTINES["tile_rounded"] = _tile
