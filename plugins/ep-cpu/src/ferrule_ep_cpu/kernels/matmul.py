"""Matrix products and convolutions. A task is a block of rows times a few panels of columns."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import DType, dims
from ferrule.lowering import Product, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Counters, Kernel, generates
from ferrule_ep_cpu.kernels.packing import pack_panel
from ferrule_ep_cpu.kernels.tile import UNROLL, Words, multiply_tile
from ferrule_ep_cpu.llvm.ir import Val

import os
_BLOCK_TILES = int(os.environ.get("BT", 22))  # Tiles of rows in a block.
_KC = int(os.environ.get("KC", 4))
_TASK_DEPTH = 4096  # Steps of the depth that a task should take for each row, to repay its table of pointers.
_TASKS_PER_THREAD = 8
_MIN_TASK = 1 << 11  # Rows times steps of the depth.


@dataclass(frozen=True)
class PanelProduct:
    product: Product
    words: Words
    is_packed: bool  # Whether the right operand is stored as panels. If not, each task packs its own.


@generates(PanelProduct)
def generate_product(k: Kernel, kernel: PanelProduct) -> None:
    p, words, target = kernel.product, kernel.words, k.target
    columns, itemsize = target.tile_columns, p.dtype.itemsize
    line = columns * words.bytes
    steps = p.depth // 2 if p.dtype is DType.INT16 else p.depth
    depth, taps, rows, width = (k.dim(n) for n in (steps, volume(p.taps), volume(p.rows), volume(p.columns)))
    most_rows = target.tile_rows * _BLOCK_TILES * (1 if kernel.is_packed else 2)
    blocks, panels, batches = k.ceildiv(rows, most_rows), k.ceildiv(width, columns), k.dim(volume(p.batch))
    fair_share = batches * blocks * panels // (k.threads * _TASKS_PER_THREAD)
    span = k.min(k.ceildiv(_TASK_DEPTH, taps * depth), fair_share)
    span = k.max(k.max(span, k.const(_MIN_TASK) // (taps * depth * k.min(rows, most_rows))), 1)
    groups = k.ceildiv(panels, span)
    task = k.tasks(batches * blocks * groups)
    batch, block, first_panel = task // groups // blocks, task // groups % blocks, task % groups * span
    counters = k.decode(p.batch, batch)
    # Rows are dealt evenly to tiles, and tiles to blocks: a short tile runs at a fraction of the speed.
    all_tiles = k.ceildiv(rows, target.tile_rows)
    first_tile, last_tile = (all_tiles * n // blocks for n in (block, block + 1))
    small, larger = rows // all_tiles, rows % all_tiles

    def first_row_of(tile: Val) -> Val:
        return tile * small + k.min(tile, larger)

    first_row = first_row_of(first_tile)
    table = _point_at_rows(k, p, counters, first_row, first_row_of(last_tile), most_rows)

    # A part of a panel stays in the cache while every tile of the block passes over it.
    part = target.l2_bytes // _KC // line
    part_depth = k.max(k.ceildiv(k.ceildiv(depth, k.ceildiv(depth, part)), UNROLL) * UNROLL, UNROLL)
    part_taps = k.ceildiv(taps, k.ceildiv(taps, k.max(k.const(part) // depth, 1)))
    is_split = (part_depth < depth) | (part_taps < taps)
    sums = k.scratch(most_rows * columns * 4)
    packed = k.slot(p.right.slot) if kernel.is_packed else k.scratch((part + UNROLL) * line)
    emitter, (column, _) = Emitter(k), p.columns[0]
    with (
        k.loop(first_panel, k.min(first_panel + span, panels)) as panel,
        k.loop(0, taps, part_taps) as tap,
        k.loop(0, k.max(depth, 1), part_depth) as start,
    ):
        count, length = k.min(taps - tap, part_taps), k.min(depth - start, part_depth)
        first_column = panel * columns
        filled = k.min(width - first_column, columns)
        if kernel.is_packed:
            weights = packed.at((((batch * panels + panel) * taps + tap) * depth + start) * line)
        else:
            weights = packed
            down, across = (k.dim(stride) for stride in p.right.strides)
            with k.loop(0, count) as n:
                corner = k.dim(p.right.offset, counters | k.decode(p.taps, tap + n)) + first_column * across
                source = k.slot(p.right.slot).at(corner * itemsize + start * down * 4)
                pack_panel(k, source, (down * 4, across * itemsize), length, filled, packed.at(n * length * line))
        # The tiles share the work of fetching the next part.
        size, fetchers = count * length * line, k.max(last_tile - first_tile, UNROLL)
        with k.loop(first_tile, last_tile) as tile:
            top, bottom = first_row_of(tile), first_row_of(tile + 1)
            out = sums.at(k.select(is_split, (top - first_row) * columns * 4, 0))
            multiply_tile(
                k, words, table=table.at(tap * most_rows - first_row + top, "ptr"), table_stride=most_rows * 8, taps=count,
                rows=bottom - top, skip=start * k.dim(p.left_step) * 4, step=k.dim(p.left_step) * 4, depth=length,
                panel=weights, out=out, resume=tap + start,
                ahead=weights.at(size + size // fetchers * (tile - first_tile)) if kernel.is_packed else None,
                ahead_step=k.const(UNROLL * line) // fetchers if kernel.is_packed else 0,
            )  # fmt: skip
            is_last = (tap + count).equals(taps) & (start + length).equals(depth)
            with k.when(is_last), k.loop(top, bottom) as row:
                at = Point(counters | k.decode(p.rows, row))
                total = volume(p.columns)
                is_full = isinstance(total, int) and total % columns == 0
                lanes = min(columns, 2 * target.lanes) if is_full else target.lanes
                is_exact = isinstance(total, int) and total % lanes == 0
                for n, used in k.vectors(0, columns if is_full else filled, lanes, is_exact=is_exact):
                    acc = k.load(out.at((row - top) * columns + n, "float"), words.element, used)
                    emitter.store(p.store, at.along(column, first_column + n, used, acc))


def _point_at_rows(k: Kernel, p: Product, counters: Counters, first: Val, stop: Val, most_rows: int) -> Val:
    """The table of pointers, [tap, row]. A tap that falls in the padding points at zeros."""
    table, emitter, itemsize = k.scratch(volume(p.taps) * most_rows * 8), Emitter(k), p.dtype.itemsize
    zeros = k.zeros
    if p.left_mask is not None and not dims.is_nonnegative(256 - p.depth):
        zeros = k.scratch((p.depth + 16) * itemsize)
        with k.loop(0, k.dim(p.depth) * itemsize, 16) as position:
            k.store(zeros.at(position), k.const(0, "i8", 16))
    with k.loop(0, k.dim(volume(p.taps))) as tap, k.points(p.left_rows, first, stop) as (row, position):
        at = Point({**counters, **k.decode(p.taps, tap), **position})
        pointer = k.slot(p.left_slot).at(emitter.value(p.left_address, at) * itemsize)
        if p.left_mask is not None:
            pointer = k.select(emitter.value(p.left_mask, at), pointer, zeros)
        k.store(table.at(tap * most_rows - first + row, "ptr"), pointer)
    return table
