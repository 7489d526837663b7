"""Matrix products and convolutions. A task is a block of rows times a few panels of columns."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from ferrule.graph import dims
from ferrule.lowering import Product, maths, scalars, volume
from ferrule_ep_cpu.kernels.dots import byte_operand
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.int8_activations import multiply_rounded_tile
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.packing import pack_panel
from ferrule_ep_cpu.kernels.quantized_panels import CodedPanel, Codes, StagedRow
from ferrule_ep_cpu.kernels.tile import CACHE_LINE, UNROLL, RowTiles, Words, inline_tile, multiply_tile, row_starts
from ferrule_ep_cpu.llvm.ir import ZEROS_BYTES, Val
from ferrule_ep_cpu.target import Target

_BLOCK_TILES = 22  # Tiles of rows in a block.
_ROUNDED_TILES = 6  # The same, where rows are rounded to int8.
_PARTS_IN_CACHE = 4  # This many parts of a panel would fill the second-level cache.
_SHALLOW = 256  # Up to this depth, writing the result costs more than reading the panels, and a call too much.
_INLINED_EPILOGUE = 40  # Operations. It is written out for each vector of a tile.
_AHEAD = 2  # Tiles.
_TASK_DEPTH = 4096  # Steps of the depth that a task should take for each row, to repay its table of pointers.
_TASKS_PER_THREAD = 8
_MIN_TASK = 1 << 11  # Rows times steps of the depth.
_ROWS_PER_FETCH = 4  # Fetching a line of a panel takes as long as multiplying this many rows by it.
_UNDECODED_ROWS = 3  # Up to here, multiplying each row by the codes is faster than decoding them once.
_EXPANSION_COST = 20  # The operations that a function such as exp counts for.
_LINE_WORDS = CACHE_LINE // 4


@dataclass(frozen=True)
class PanelProduct:
    product: Product
    words: Words
    target: Target  # With the tile that suits its width.
    is_packed: bool  # Whether the right operand is stored as panels of words. If not, each task makes its own.
    codes: Codes | None = None
    is_shallow: bool = False

    @property
    def rounds_tiles(self) -> bool:
        """Whether many rows are rounded to int8 too. That pays only with a dot product of bytes."""
        return self.codes is not None and self.codes.may_round and byte_operand(self.target) is not None


def is_shallow(product: Product) -> bool:
    words = volume(product.taps) * product.depth // (4 // product.dtype.itemsize)
    return isinstance(words, int) and words <= _SHALLOW


def product_traits(kernel: PanelProduct) -> Hashable:
    """What the code relies on in sizes. Kernels may share code only where these are equal."""
    width = volume(kernel.product.columns)
    return width % kernel.target.tile_columns == 0, width % kernel.target.lanes == 0


def generate_product(k: Kernel, kernel: PanelProduct) -> None:
    k.target = kernel.target
    task = _Task(k, kernel)
    if kernel.codes is not None:
        with k.when(task.rows <= _UNDECODED_ROWS):
            task.multiply_codes(kernel.codes)
            k.leave()
        if kernel.rounds_tiles:
            return task.multiply_rounded(kernel.codes)
    if kernel.is_shallow:
        task.multiply_by_rows()
    else:
        task.multiply_by_panels()


class _Task:
    def __init__(self, k: Kernel, kernel: PanelProduct) -> None:
        p = kernel.product
        target = k.target
        self.k = k
        self.kernel = kernel
        self.p = p
        self.emitter = Emitter(k)
        self.columns = target.tile_columns
        self.line = target.tile_columns * kernel.words.bytes
        self.depth = k.dim(p.depth // (4 // p.dtype.itemsize))
        self.taps, self.rows, self.width, batches = (k.dim(volume(n)) for n in (p.taps, p.rows, p.columns, p.batch))
        block_tiles = _ROUNDED_TILES if kernel.rounds_tiles else _BLOCK_TILES * (1 if kernel.is_packed else 2)
        self.most_rows = target.tile_rows * block_tiles
        blocks = k.ceildiv(self.rows, self.most_rows)
        self.panels = k.ceildiv(self.width, self.columns)
        steps = self.taps * self.depth
        fair_share = batches * blocks * self.panels // (k.threads * _TASKS_PER_THREAD)
        wanted = _TASK_DEPTH * (1 if kernel.codes is None else 4)
        cost = steps * k.max(k.min(self.rows, self.most_rows), _ROWS_PER_FETCH)
        span = k.max(k.const(_MIN_TASK) // cost, 1)
        span = k.max(k.min(k.ceildiv(wanted, steps), fair_share), span)
        groups = k.ceildiv(self.panels, span)
        if kernel.codes is not None:  # Each task stages its rows, so there are only as many as the threads need.
            fewest = k.min(k.ceildiv(k.max(k.threads * 4 - 4, 1), blocks), groups)
            groups = fewest if kernel.rounds_tiles else k.select(self.rows <= _UNDECODED_ROWS, fewest, groups)
        task = k.tasks(batches * blocks * groups)
        self.batch = task // groups // blocks
        block = task // groups % blocks
        group = task % groups
        self.first_panel, self.last_panel = (self.panels * n // groups for n in (group, group + 1))
        self.counters = k.decode(p.batch, self.batch)
        self.tiles = RowTiles(k, self.rows)
        self.first_tile, self.last_tile = (self.tiles.count * n // blocks for n in (block, block + 1))
        self.first_row = self.tiles.start(self.first_tile)
        self.table = self._point_at_rows()
        self.sums = k.scratch(self.most_rows * self.columns * 4)

    def _point_at_rows(self) -> Val:
        """The table of pointers, [tap, row]. A tap that falls in the padding points at zeros."""
        k = self.k
        p = self.p
        itemsize = self.p.dtype.itemsize
        table = k.scratch(volume(p.taps) * self.most_rows * 8)
        zeros = k.zeros
        if p.left_mask is not None and not dims.is_nonnegative(ZEROS_BYTES // 4 - p.depth):
            zeros = k.scratch((p.depth + 16) * itemsize)
            with k.loop(0, k.dim(p.depth) * itemsize, 16) as position:
                k.store(zeros.at(position), k.const(0, "i8", 16))
        stop = self.tiles.start(self.last_tile)
        with k.loop(0, self.taps) as tap, k.points(p.left_rows, self.first_row, stop) as (row, position):
            at = Point({**self.counters, **k.decode(p.taps, tap), **position})
            pointer = k.slot(p.left_slot).at(self.emitter.value(p.left_address, at) * itemsize)
            if p.left_mask is not None:
                pointer = k.select(self.emitter.value(p.left_mask, at), pointer, zeros)
            k.store(table.at(tap * self.most_rows - self.first_row + row, "ptr"), pointer)
        return table

    def _stored_panel(self, panel: Val) -> Val:
        return self.k.slot(self.p.right.slot).at(
            (self.batch * self.panels + panel) * self.taps * self.depth * self.line
        )

    def _multiply(self, tile: Val, weights: Val, out: Val, taps: Val, depth: Val, tap: Val, start: Val) -> None:
        """One tile's sums over part of the taps and of the depth."""
        k = self.k
        top = self.tiles.start(tile)
        step = self.k.dim(self.p.left_step) * 4
        # The tiles of a block share the work of fetching the weights that come next.
        size = taps * depth * self.line
        fetchers = k.max(self.last_tile - self.first_tile, UNROLL)
        multiply_tile(
            k,
            self.kernel.words,
            table=self.table.at(tap * self.most_rows - self.first_row + top, "ptr"),
            table_stride=self.most_rows * 8,
            taps=taps,
            rows=self.tiles.start(tile + 1) - top,
            skip=start * step,
            step=step,
            depth=depth,
            panel=weights,
            out=out,
            resume=tap + start,
            ahead=weights.at(size + size // fetchers * (tile - self.first_tile)) if self.kernel.is_packed else None,
            ahead_step=k.const(UNROLL * self.line) // fetchers if self.kernel.is_packed else 0,
        )

    def _finish(self, top: Val, bottom: Val, panel: Val, sums: Val) -> None:
        """Apply what follows the product, while the sums are still in the first-level cache."""
        k = self.k
        p = self.p
        columns = self.columns
        total = volume(self.p.columns)
        is_full = total % columns == 0
        lanes = k.target.lanes * (2 if is_full and k.target.tile_vectors % 2 == 0 else 1)
        is_exact = total % lanes == 0
        filled = columns if is_full else k.min(self.width - panel * columns, columns)
        with k.loop(top, bottom) as row:
            at = Point(self.counters | k.decode(p.rows, row))
            for n, used in k.vectors(0, filled, lanes, is_exact=is_exact):
                acc = k.load(sums.at((row - top) * columns + n, "float"), self.kernel.words.element, used)
                self.emitter.store(p.store, at.along(p.columns[0][0], panel * columns + n, used, acc))
                self._prefetch(row, panel * columns + n, used)

    def _prefetch(self, row: Val, column: Val, lanes: int) -> None:
        """For a later tile. Hardware does not see the pattern in a few lines of each row."""
        if len(self.p.rows) == 1:
            counter = self.p.rows[0][0]
            at = Point(self.counters | {counter: row + _AHEAD * self.k.target.tile_rows})
            self.emitter.prefetch(self.p.store, at.along(self.p.columns[0][0], column, lanes), counter)

    def multiply_by_rows(self) -> None:
        """Each tile of rows meets all the task's panels, so the result is written in the order of memory."""
        k = self.k
        p = self.p
        zero = self.k.const(0)
        size = sum(_EXPANSION_COST if x.op in maths.EXPANSIONS else 1 for x in scalars.walk([p.store.value]))
        may_inline = not p.taps and p.left_step == 1 and size <= _INLINED_EPILOGUE
        with k.loop(self.first_tile, self.last_tile) as tile:
            top = self.tiles.start(tile)
            bottom = self.tiles.start(tile + 1)
            first = self.first_panel
            if may_inline:
                full = k.max(k.min(self.last_panel, self.width // self.columns), first)
                first = k.select((bottom - top).equals(k.target.tile_rows), full, first)
                with k.loop(self.first_panel, first) as panel:
                    self._multiply_inline(top, panel)
            with k.loop(first, self.last_panel) as panel:
                self._multiply(tile, self._stored_panel(panel), self.sums, self.taps, self.depth, zero, zero)
                self._finish(top, bottom, panel, self.sums)

    def _multiply_inline(self, top: Val, panel: Val) -> None:
        k = self.k
        p = self.p
        lanes = self.k.target.lanes
        starts = row_starts(k, self.table.at(top - self.first_row, "ptr"))
        words = p.depth // (4 // p.dtype.itemsize)
        for n, sums in enumerate(inline_tile(k, self.kernel.words, starts, words, self._stored_panel(panel))):
            at = Point(self.counters | k.decode(p.rows, top + n))
            for v, acc in enumerate(sums):
                column = panel * self.columns + v * lanes
                self.emitter.store(p.store, at.along(p.columns[0][0], column, lanes, acc))
                if v * lanes % _LINE_WORDS == 0:
                    self._prefetch(top + n, column, lanes)

    def multiply_by_panels(self) -> None:
        """A part of a panel stays in the cache while every tile of the block passes over it."""
        k = self.k
        depth = self.depth
        taps = self.taps
        part = k.target.l2_bytes // _PARTS_IN_CACHE // self.line
        part_depth = k.max(k.ceildiv(k.ceildiv(depth, k.ceildiv(depth, part)), 8) * 8, 8)
        part_taps = k.ceildiv(taps, k.ceildiv(taps, k.max(k.const(part) // depth, 1)))
        is_split = (part_depth < depth) | (part_taps < taps)
        own = None if self.kernel.is_packed else k.scratch((part + 16) * self.line)
        with (
            k.loop(self.first_panel, self.last_panel) as panel,
            k.loop(0, taps, part_taps) as tap,
            k.loop(0, k.max(depth, 1), part_depth) as start,
        ):
            count = k.min(taps - tap, part_taps)
            length = k.min(depth - start, part_depth)
            if own is not None:
                self._make_part(panel, tap, count, start, length, own)
            weights = self._stored_panel(panel).at((tap * depth + start) * self.line) if own is None else own
            with k.loop(self.first_tile, self.last_tile) as tile:
                top = self.tiles.start(tile)
                out = self.sums.at(k.select(is_split, (top - self.first_row) * self.columns * 4, 0))
                self._multiply(tile, weights, out, count, length, tap, start)
                with k.when((tap + count).equals(taps) & (start + length).equals(depth)):
                    self._finish(top, self.tiles.start(tile + 1), panel, out)

    def _make_part(self, panel: Val, tap: Val, count: Val, start: Val, length: Val, part: Val) -> None:
        k = self.k
        right = self.p.right
        itemsize = self.p.dtype.itemsize
        if self.kernel.codes is not None:
            CodedPanel(k, self.kernel.codes, k.slot(right.slot), panel).decode(start, length, part)
            return
        down, across = (k.dim(stride) for stride in right.strides)
        filled = k.min(self.width - panel * self.columns, self.columns)
        with k.loop(0, count) as n:
            corner = k.dim(right.offset, self.counters | k.decode(self.p.taps, tap + n)) + panel * self.columns * across
            source = k.slot(right.slot).at(corner * itemsize + start * down * 4)
            pack_panel(k, source, (down * 4, across * itemsize), length, filled, part.at(n * length * self.line))

    def multiply_codes(self, form: Codes) -> None:
        k = self.k
        staged = StagedRow.reserve(self.k, form)
        with k.loop(0, self.rows) as row:
            staged.fill(k, k.load(self.table.at(row, "ptr"), "ptr"), k.dim(self.p.left_step), self.depth)
            with k.loop(self.first_panel, self.last_panel) as panel:
                CodedPanel(k, form, k.slot(self.p.right.slot), panel).multiply_row(staged, self.sums)
                self._finish(row, row + 1, panel, self.sums)

    def multiply_rounded(self, form: Codes) -> None:
        k = self.k
        staged = StagedRow.reserve(self.k, form, self.most_rows)
        last_top, stop = (self.tiles.start(self.last_tile - n) - self.first_row for n in (1, 0))
        with k.loop(0, last_top + k.target.tile_rows) as row:  # A short last tile is filled up with its last row.
            source = k.load(self.table.at(k.min(row, stop - 1), "ptr"), "ptr")
            staged.later(row).fill(k, source, k.dim(self.p.left_step), self.depth)
        codes = k.scratch(form.blocks * form.spread_lines * self.line)
        with k.loop(self.first_panel, self.last_panel) as panel:
            CodedPanel(k, form, k.slot(self.p.right.slot), panel).spread(codes)
            with k.loop(self.first_tile, self.last_tile) as tile:
                top = self.tiles.start(tile)
                multiply_rounded_tile(k, staged.later(top - self.first_row), codes, self.sums)
                self._finish(top, self.tiles.start(tile + 1), panel, self.sums)
