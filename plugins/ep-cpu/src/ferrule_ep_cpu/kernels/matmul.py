"""Matrix products and convolutions. A task is a block of rows times a few panels of columns."""

from __future__ import annotations

from collections.abc import Hashable

from ferrule.lowering import Product, maths, scalars, volume
from ferrule_ep_cpu.kernels.amx_matmul import UnitTask, divide_for_unit, least_rows
from ferrule_ep_cpu.kernels.expressions import Point
from ferrule_ep_cpu.kernels.int8_activations import multiply_rounded_tile
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.product_task import Division, PanelProduct, ProductSizes, ProductTask
from ferrule_ep_cpu.kernels.quantized_panels import CodedPanel, Codes, StagedRow
from ferrule_ep_cpu.kernels.tile import LINE_WORDS, UNROLL, RowTiles, inline_tile, multiply_tile, row_starts
from ferrule_ep_cpu.llvm.ir import Val

_BLOCK_TILES = 22  # Tiles of rows in a block.
_ROUNDED_TILES = 6  # The same, where rows are rounded to int8.
_PARTS_IN_CACHE = 4  # This many parts of a panel would fill the second-level cache.
_SHALLOW = 256  # Up to this depth, writing the result costs more than reading the panels, and a call too much.
_INLINED_EPILOGUE = 40  # Operations. It is written out for each vector of a tile.
_TASK_DEPTH = 4096  # Steps of the depth that a task should take for each row, to repay its table of pointers.
_TASKS_PER_THREAD = 8
_MIN_TASK = 1 << 11  # Rows times steps of the depth.
_ROWS_PER_FETCH = 4  # Fetching a line of a panel takes as long as multiplying this many rows by it.
_UNDECODED_ROWS = 3  # Up to here, multiplying each row by the codes is faster than decoding them once.
_EXPANSION_COST = 20  # The operations that a function such as exp counts for.


def is_shallow(product: Product) -> bool:
    words = volume(product.taps) * product.depth // (4 // product.dtype.itemsize)
    return isinstance(words, int) and words <= _SHALLOW


def product_traits(kernel: PanelProduct) -> Hashable:
    """What the code relies on in sizes. Kernels may share code only where these are equal."""
    width = volume(kernel.product.columns)
    return width % kernel.target.tile_columns == 0, width % kernel.target.lanes == 0


def generate_product(k: Kernel, kernel: PanelProduct) -> None:
    k.target = kernel.target
    sizes = ProductSizes(k, kernel.product)
    in_vectors = _divide(k, kernel, sizes)
    if kernel.unit is None:
        task = k.tasks(sizes.batches * in_vectors.blocks * in_vectors.groups)
        return _VectorTask(k, kernel, sizes, in_vectors, task).run()
    in_unit = divide_for_unit(k, kernel.unit, sizes)
    if kernel.has_enough_rows:
        return UnitTask(k, kernel, sizes, in_unit, k.tasks(sizes.batches * in_unit.blocks * in_unit.groups)).run()
    is_few = sizes.rows < least_rows(kernel.unit)
    task = k.tasks(sizes.batches * k.select(is_few, *(x.blocks * x.groups for x in (in_vectors, in_unit))))
    with k.when(is_few):
        _VectorTask(k, kernel, sizes, in_vectors, task).run()
        k.leave()
    UnitTask(k, kernel, sizes, in_unit, task).run()


def _divide(k: Kernel, kernel: PanelProduct, sizes: ProductSizes) -> Division:
    block_tiles = _ROUNDED_TILES if kernel.rounds_tiles else _BLOCK_TILES * (1 if kernel.is_packed else 2)
    most_rows = k.target.tile_rows * block_tiles
    blocks = k.ceildiv(sizes.rows, most_rows)
    steps = sizes.taps * sizes.depth
    fair_share = sizes.batches * blocks * sizes.panels // (k.threads * _TASKS_PER_THREAD)
    wanted = _TASK_DEPTH * (1 if kernel.codes is None else 4)
    cost = steps * k.max(k.min(sizes.rows, most_rows), _ROWS_PER_FETCH)
    span = k.max(k.const(_MIN_TASK) // cost, 1)
    span = k.max(k.min(k.ceildiv(wanted, steps), fair_share), span)
    groups = k.ceildiv(sizes.panels, span)
    if kernel.codes is not None:  # Each task stages its rows, so there are only as many as the threads need.
        fewest = k.min(k.ceildiv(k.max(k.threads * 4 - 4, 1), blocks), groups)
        groups = fewest if kernel.rounds_tiles else k.select(sizes.rows <= _UNDECODED_ROWS, fewest, groups)
    return Division(RowTiles(k, sizes.rows), most_rows, blocks, groups)


class _VectorTask(ProductTask):
    def __init__(self, k: Kernel, kernel: PanelProduct, sizes: ProductSizes, division: Division, task: Val) -> None:
        super().__init__(k, kernel, sizes, division, task)
        self.sums = k.scratch(self.most_rows * self.columns * 4)

    def run(self) -> None:
        kernel = self.kernel
        if kernel.codes is not None:
            with self.k.when(self.sizes.rows <= _UNDECODED_ROWS):
                self.multiply_codes(kernel.codes)
                self.k.leave()
            if kernel.rounds_tiles:
                return self.multiply_rounded(kernel.codes)
        if kernel.is_shallow and kernel.unit is None:
            self.multiply_by_rows()
        else:
            self.multiply_by_panels()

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
            table=self.pointers(tap, top),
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
                full = k.max(k.min(self.last_panel, self.sizes.width // self.columns), first)
                first = k.select((bottom - top).equals(k.target.tile_rows), full, first)
                with k.loop(self.first_panel, first) as panel:
                    self._multiply_inline(top, panel)
            with k.loop(first, self.last_panel) as panel:
                self._multiply(tile, self.stored_panel(panel), self.sums, self.sizes.taps, self.sizes.depth, zero, zero)
                self.finish(top, bottom, panel, self.sums)

    def _multiply_inline(self, top: Val, panel: Val) -> None:
        k = self.k
        p = self.p
        lanes = self.k.target.lanes
        starts = row_starts(k, self.pointers(0, top))
        words = p.depth // (4 // p.dtype.itemsize)
        for n, sums in enumerate(inline_tile(k, self.kernel.words, starts, words, self.stored_panel(panel))):
            at = Point(self.counters | k.decode(p.rows, top + n))
            for v, acc in enumerate(sums):
                column = panel * self.columns + v * lanes
                self.emitter.store(p.store, at.along(p.columns[0][0], column, lanes, acc))
                if v * lanes % LINE_WORDS == 0:
                    self.prefetch(top + n, column, lanes)

    def multiply_by_panels(self) -> None:
        """A part of a panel stays in the cache while every tile of the block passes over it."""
        k = self.k
        depth = self.sizes.depth
        taps = self.sizes.taps
        part = k.target.l2_bytes // _PARTS_IN_CACHE // self.line
        part_taps, part_depth = self.sizes.parts(part, 8)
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
                self.make_part(panel, tap, count, start, length, own)
            weights = self.stored_panel(panel).at((tap * depth + start) * self.line) if own is None else own
            with k.loop(self.first_tile, self.last_tile) as tile:
                top = self.tiles.start(tile)
                out = self.sums.at(k.select(is_split, (top - self.first_row) * self.columns * 4, 0))
                self._multiply(tile, weights, out, count, length, tap, start)
                with k.when((tap + count).equals(taps) & (start + length).equals(depth)):
                    self.finish(top, self.tiles.start(tile + 1), panel, out)

    def multiply_codes(self, form: Codes) -> None:
        k = self.k
        staged = StagedRow.reserve(self.k, form)
        with k.loop(0, self.sizes.rows) as row:
            staged.fill(k, k.load(self.pointers(0, row), "ptr"), k.dim(self.p.left_step), self.sizes.depth)
            with k.loop(self.first_panel, self.last_panel) as panel:
                CodedPanel(k, form, k.slot(self.p.right.slot), panel).multiply_row(staged, self.sums)
                self.finish(row, row + 1, panel, self.sums)

    def multiply_rounded(self, form: Codes) -> None:
        k = self.k
        staged = StagedRow.reserve(self.k, form, self.most_rows)
        last_top, stop = (self.tiles.start(self.last_tile - n) - self.first_row for n in (1, 0))
        with k.loop(0, last_top + k.target.tile_rows) as row:  # A short last tile is filled up with its last row.
            source = k.load(self.pointers(0, self.first_row + k.min(row, stop - 1)), "ptr")
            staged.later(row).fill(k, source, k.dim(self.p.left_step), self.sizes.depth)
        codes = k.scratch(form.blocks * form.spread_lines * self.line)
        share = k.const(form.blocks * form.block_lines * self.line) // (self.last_tile - self.first_tile)
        with k.loop(self.first_panel, self.last_panel) as panel:
            CodedPanel(k, form, k.slot(self.p.right.slot), panel).spread(codes)
            following = CodedPanel(k, form, k.slot(self.p.right.slot), panel + 1).start
            with k.loop(self.first_tile, self.last_tile) as tile:
                top = self.tiles.start(tile)
                bottom = self.tiles.start(tile + 1)
                ahead = following.at(share * (tile - self.first_tile))
                multiply_rounded_tile(
                    k, staged.later(top - self.first_row), bottom - top, codes, self.sums, ahead, share
                )
                self.finish(top, bottom, panel, self.sums)
