"""A product's tasks on the matrix unit. Each stages a part of the depth of its rows, and then meets all its panels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ferrule.graph import Dim, dims
from ferrule.lowering import Product, scalars, volume
from ferrule_ep_cpu.kernels import amx, amx_staging
from ferrule_ep_cpu.kernels.amx_operands import (
    EXACT_FLOATS,
    MOST_DEPTH,
    OPERANDS,
    ROUNDED_FLOATS,
    TILE_ROWS,
    Operands,
    Panel,
)
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.product_task import Division, PanelProduct, ProductSizes, ProductTask
from ferrule_ep_cpu.kernels.tile import FLOAT32, multiply_tile
from ferrule_ep_cpu.llvm.ir import Val

_BLOCK_TILES = 7  # At the most depth. Their staged rows fill half of the second-level cache.
_BLOCK_ROWS = _BLOCK_TILES * TILE_ROWS
_MOST_BLOCK_TILES = 22  # Shallower rows of floats take less room, and more of them share each staged panel.
_MOST_PANELS = 8  # Of a task whose depth has several parts, since it keeps all their sums.
_TASKS_PER_THREAD = 2
# With less, staging costs more than the unit saves.
_LEAST_DEPTH = {True: 96, False: 16}  # Words, by whether they are float32.
_LEAST_COLUMNS = {True: 96, False: 16}
_LEAST_ROWS = {True: 56, False: 5}


def on_unit(kernel: PanelProduct) -> PanelProduct:
    """The same product, for the matrix unit if there is one and that pays."""
    p = kernel.product
    operands = ROUNDED_FLOATS if kernel.rounds_tiles else OPERANDS.get(kernel.words)
    if operands is None or not kernel.target.has_matrix_unit:
        return kernel
    if p.left_step != 1 and not (operands.is_float32 and _has_turned_rows(p)):
        return kernel
    words = volume(p.taps) * p.depth // (4 // p.dtype.itemsize)
    if not may_pay(operands, volume(p.rows), words, volume(p.columns)):
        return kernel
    return replace(kernel, unit=operands, has_enough_rows=dims.is_nonnegative(volume(p.rows) - least_rows(operands)))


def may_pay(operands: Operands, rows: Dim, words: Dim, columns: Dim) -> bool:
    limits = (rows, _LEAST_ROWS), (words, _LEAST_DEPTH), (columns, _LEAST_COLUMNS)
    return not any(dims.is_nonnegative(least[operands.is_float32] - 1 - size) for size, least in limits)


def _has_turned_rows(p: Product) -> bool:
    """Whether the rows lie side by side, as those of a transposed matrix do."""
    is_matrix = len(p.left_rows) == 1 and not p.taps and p.left_mask is None
    return is_matrix and scalars.step_of(p.left_address, p.left_rows[0][0]) == 1


def least_rows(operands: Operands) -> int:
    return _LEAST_ROWS[operands.is_float32]


class _FullTiles:
    def __init__(self, k: Kernel, rows: Val) -> None:
        self._k = k
        self._rows = rows
        self.count = k.ceildiv(rows, TILE_ROWS)

    def start(self, tile: Val) -> Val:
        return self._k.min(tile * TILE_ROWS, self._rows)


def divide_for_unit(k: Kernel, operands: Operands, sizes: ProductSizes) -> Division:
    """Each task stages its own operands, so there are as few as keep the threads evenly busy."""
    tiles = _FullTiles(k, sizes.rows)
    most_tiles = _MOST_BLOCK_TILES if operands.is_float32 else _BLOCK_TILES
    part_taps, part_depth = sizes.parts(MOST_DEPTH, operands.step)
    has_parts = sizes.taps * sizes.depth > MOST_DEPTH
    plane_bytes = operands.plane_bytes(part_taps * k.min(part_depth, sizes.depth))
    by_staged_rows = k.const(_BLOCK_TILES * operands.most_plane_bytes) // plane_bytes
    by_totals = k.const(_BLOCK_TILES * _MOST_PANELS) // k.min(sizes.panels, _MOST_PANELS)
    block_tiles = k.min(by_staged_rows, most_tiles)
    blocks = k.ceildiv(tiles.count, k.select(has_parts, k.min(block_tiles, by_totals), block_tiles))
    groups = k.select(has_parts, k.ceildiv(sizes.panels, _MOST_PANELS), k.min(sizes.panels, 1))
    least = k.select(k.threads > 1, k.threads * _TASKS_PER_THREAD, 1)
    wanted = k.ceildiv(k.ceildiv(k.max(sizes.batches * blocks * groups, least), k.threads) * k.threads, sizes.batches)
    blocks, groups = _halved(k, sizes, blocks, groups, wanted)
    is_tall = sizes.rows * groups > sizes.width * blocks
    blocks = k.select(is_tall, k.min(k.ceildiv(wanted, groups), tiles.count), blocks)
    groups = k.min(k.max(k.ceildiv(wanted, blocks), groups), sizes.panels)
    blocks = k.min(k.max(k.ceildiv(wanted, groups), blocks), tiles.count)
    return Division(tiles, most_tiles * TILE_ROWS, blocks, groups)


def _halved(k: Kernel, sizes: ProductSizes, blocks: Val, groups: Val, wanted: Val) -> tuple[Val, Val]:
    """Cuts the tasks until one more cut gives those `wanted`. Cutting the longer side stages less twice."""
    high = k.variable(blocks)
    wide = k.variable(groups)
    with k.forever() as stop_if:
        count = high.get() * wide.get()
        stop_if(count.equals(0) | (4 * count > wanted))
        is_tall = sizes.rows * wide.get() > sizes.width * high.get()
        high.set(high.get() * k.select(is_tall, 2, 1))
        wide.set(wide.get() * k.select(is_tall, 1, 2))
    return high.get(), wide.get()


class _Pair:
    """Scratch memory for the even panels and for the odd ones."""

    def __init__(self, k: Kernel, size: int) -> None:
        self._size = size
        self._start = k.scratch(2 * size)

    def __getitem__(self, panel: Val) -> Val:
        return self._start.at((panel & 1) * self._size)


@dataclass(frozen=True)
class _Part:
    """Of the depth: some whole taps, or a stretch of one."""

    tap: Val
    taps: Val
    start: Val
    length: Val
    is_first: Val
    is_last: Val

    @property
    def words(self) -> Val:
        return self.taps * self.length


class UnitTask(ProductTask):
    """While the unit multiplies one panel, the next is staged."""

    def __init__(self, k: Kernel, kernel: PanelProduct, sizes: ProductSizes, division: Division, task: Val) -> None:
        super().__init__(k, kernel, sizes, division, task)
        assert kernel.unit is not None
        self.operands = kernel.unit
        self.rows = self.tiles.start(self.last_tile) - self.first_row
        self.staged_rows = k.scratch(_BLOCK_ROWS * self.operands.planes * self.operands.most_plane_bytes)
        self.staged_panels = _Pair(k, k.target.tile_vectors * self.operands.vector_bytes)
        self.own_panels = _Pair(k, 0 if kernel.is_packed else (MOST_DEPTH + 16) * self.line)
        self.sums = k.scratch(TILE_ROWS * self.columns * 4)
        self.totals = k.scratch(_MOST_PANELS * _BLOCK_ROWS * self.columns * 4)
        right = self.p.right
        is_plain = kernel.codes is None and not kernel.is_packed and not self.p.taps
        self.reads_in_place = is_plain and self.operands.is_float32 and right.strides[1] == 1
        self.is_turned = is_plain and self.operands.is_float32 and right.strides[0] == 1 and not self.reads_in_place
        self.left_step = k.dim(self.p.left_step) * 4

    def run(self) -> None:
        k = self.k
        taps = self.sizes.taps
        depth = self.sizes.depth
        part_taps, part_depth = self.sizes.parts(MOST_DEPTH, self.operands.step)
        amx.take_unit(k)
        with k.loop(0, taps, part_taps) as tap, k.loop(0, k.max(depth, 1), part_depth) as start:
            count = k.min(taps - tap, part_taps)
            length = k.min(depth - start, part_depth)
            is_last = (tap + count).equals(taps) & (start + length).equals(depth)
            self._multiply_part(_Part(tap, count, start, length, (tap + start).equals(0), is_last))
        amx.leave_unit(k)

    def later(self, row: Val, column: Val) -> tuple[Val, Val]:
        """In the next tile, which after the last is the first of the next panel."""
        k = self.k
        is_last = row >= self.tiles.start(self.last_tile - 1)
        step = k.select(is_last, self.first_tile - self.last_tile + 1, 1) * TILE_ROWS
        return row + step, column + k.select(is_last, self.columns, 0)

    def _depth_of(self, part: _Part) -> dict[str, Any]:
        return {
            "taps": part.taps,
            "table_stride": self.most_rows * 8,
            "skip": part.start * self.left_step,
            "depth": part.length,
        }

    def _multiply_part(self, part: _Part) -> None:
        k = self.k
        self._stage_rows(part)
        with k.loop(self.first_panel - 1, self.last_panel) as number:
            following = self._panel(part, number + 1)
            has_following = number + 1 < self.last_panel
            is_start = number < self.first_panel
            if self.is_turned:
                with k.when(~is_start):
                    columns = self.sizes.width - number * self.columns
                    amx_staging.stage_turned_panel(k, self.operands, self._panel(part, number), columns)
            else:
                with k.when(has_following):
                    self._prepare_panel(part, number + 1, is_start)
            tiles = k.select(is_start, 0, self.last_tile - self.first_tile)
            with k.loop(0, tiles) as n:
                meanwhile = amx.Meanwhile(following, self.is_turned, has_following, n, tiles)
                self._multiply_tile(part, number, self.first_tile + n, meanwhile)

    def _stage_rows(self, part: _Part) -> None:
        k = self.k
        table = self.pointers(part.tap, self.first_row)
        staged = self.staged_rows
        if self.p.left_step == 1:
            amx_staging.stage_rows(k, self.operands, table=table, rows=self.rows, staged=staged, **self._depth_of(part))
            return
        source = k.load(table, "ptr").at(part.start * self.left_step)
        amx_staging.stage_turned_rows(
            k, self.operands, source=source, stride=self.left_step, rows=self.rows, depth=part.length, staged=staged
        )

    def _prepare_panel(self, part: _Part, number: Val, is_first: Val) -> None:
        """What cannot be done while the unit multiplies the panel before it."""
        k = self.k
        if not self.kernel.is_packed:
            with k.when(~self._is_in_place(number)):
                self._make_panel(part, number)
        with k.when(is_first if self.operands.is_float32 else self._is_ragged(part)):
            amx_staging.stage_panel(k, self.operands, self._panel(part, number))

    def _make_panel(self, part: _Part, number: Val) -> None:
        self.make_part(number, part.tap, part.taps, part.start, part.length, self.own_panels[number])

    def _is_ragged(self, part: _Part) -> Val:
        return (part.words % self.operands.step).differs(0)

    def _is_in_place(self, number: Val) -> Val:
        return ((number + 1) * self.columns <= self.sizes.width) & self.k.const(self.reads_in_place, "i1")

    def _panel(self, part: _Part, number: Val) -> Panel:
        k = self.k
        if self.is_turned:
            corner = self.right_corner(number, part.tap, part.start)
            return Panel(corner, k.dim(self.p.right.strides[1]) * 4, part.words, self.staged_panels[k.const(0)])
        source = self.own_panels[number]
        stride = k.const(self.line)
        if self.kernel.is_packed:
            source = self.stored_panel(number).at((part.tap * self.sizes.depth + part.start) * self.line)
        elif self.reads_in_place:
            source = k.select(self._is_in_place(number), self.right_corner(number, part.tap, part.start), source)
            stride = k.select(self._is_in_place(number), k.dim(self.p.right.strides[0]) * 4, stride)
        staged = self.staged_panels[number]
        if not self.operands.is_float32:
            staged = k.select(self._is_ragged(part), staged, source)
        return Panel(source, stride, part.words, staged)

    def _multiply_tile(self, part: _Part, number: Val, tile: Val, meanwhile: amx.Meanwhile) -> None:
        k = self.k
        panel = self._panel(part, number)
        top = self.tiles.start(tile)
        bottom = self.tiles.start(tile + 1)
        staged = self.staged_rows.at(
            (top - self.first_row) * self.operands.planes * self.operands.plane_bytes(part.words)
        )
        is_spoilt = amx.multiply(
            k, self.operands, staged_rows=staged, rows=bottom - top, panel=panel, out=self.sums, meanwhile=meanwhile
        )
        if self.operands == EXACT_FLOATS:
            with k.when(is_spoilt):
                self._multiply_in_vectors(part, number, top, bottom)
        with k.when(~(part.is_first & part.is_last)):
            self._join_parts(part, number, top, bottom)
        with k.when(part.is_last):
            self.finish(top, bottom, number, self.sums)

    def _multiply_in_vectors(self, part: _Part, number: Val, top: Val, bottom: Val) -> None:
        k = self.k
        panel = self._panel(part, number)
        if self.is_turned:
            self._make_panel(part, number)
        with k.loop(top, bottom, k.target.tile_rows) as row:
            multiply_tile(
                k,
                FLOAT32,
                table=self.pointers(part.tap, row),
                rows=k.min(bottom - row, k.target.tile_rows),
                step=self.left_step,
                panel=self.own_panels[number] if self.is_turned else panel.source,
                panel_stride=panel.stride if self.reads_in_place else None,
                out=self.sums.at((row - top) * self.columns, "float"),
                **self._depth_of(part),
            )

    def _join_parts(self, part: _Part, panel: Val, top: Val, bottom: Val) -> None:
        """The last part leaves the totals in `sums`."""
        k = self.k
        element = self.kernel.words.element
        row_bytes = self.columns * 4
        totals = self.totals.at(((panel - self.first_panel) * self.rows - self.first_row + top) * row_bytes)
        with k.loop(0, (bottom - top) * row_bytes, row_bytes) as offset:
            earlier = k.load(k.select(part.is_first, k.zeros, totals.at(offset)), element, self.columns)
            total = earlier + k.load(self.sums.at(offset), element, self.columns)
            k.store(k.select(part.is_last, self.sums, totals).at(offset), total)
