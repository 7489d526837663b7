"""What every task of a product does: find its rows and panels, and apply what follows the product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ferrule.graph import dims
from ferrule.lowering import Product, volume
from ferrule_ep_cpu.kernels.amx_operands import Operands
from ferrule_ep_cpu.kernels.dots import byte_operand
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.packing import pack_panel
from ferrule_ep_cpu.kernels.quantized_panels import CodedPanel, Codes
from ferrule_ep_cpu.kernels.tile import LINE_WORDS, Words
from ferrule_ep_cpu.llvm.ir import ZEROS_BYTES, Val
from ferrule_ep_cpu.target import Target

_AHEAD = 2  # Tiles.


@dataclass(frozen=True)
class PanelProduct:
    product: Product
    words: Words
    target: Target  # With the tile that suits its width.
    is_packed: bool  # Whether the right operand is stored as panels of words. If not, each task makes its own.
    codes: Codes | None = None
    is_shallow: bool = False
    unit: Operands | None = None  # How the matrix unit takes it, when it has enough rows.
    has_enough_rows: bool = False  # Whatever the sizes.

    @property
    def rounds_tiles(self) -> bool:
        """Whether many rows are rounded to int8 too. That pays only with a dot product of bytes."""
        return self.codes is not None and self.codes.may_round and byte_operand(self.target) is not None


class ProductSizes:
    def __init__(self, k: Kernel, p: Product) -> None:
        self._k = k
        self.batches = k.dim(volume(p.batch))
        self.rows = k.dim(volume(p.rows))
        self.width = k.dim(volume(p.columns))
        self.panels = k.ceildiv(self.width, k.target.tile_columns)
        self.taps = k.dim(volume(p.taps))
        self.depth = k.dim(p.depth // (4 // p.dtype.itemsize))  # In words.

    def parts(self, most: int, unit: int) -> tuple[Val, Val]:
        """The taps and the depth in each of even parts, of at most `most` words. Such a depth is whole `unit`s."""
        k = self._k
        taps = self.taps
        depth = self.depth
        part_depth = k.max(k.ceildiv(k.ceildiv(depth, k.ceildiv(depth, most)), unit) * unit, unit)
        return k.ceildiv(taps, k.ceildiv(taps, k.max(k.const(most) // depth, 1))), part_depth


class Tiles(Protocol):
    count: Val

    def start(self, tile: Val) -> Val: ...


@dataclass(frozen=True)
class Division:
    """A task is a block of tiles of rows, times a group of panels."""

    tiles: Tiles
    most_rows: int  # In a block.
    blocks: Val
    groups: Val


class ProductTask:
    def __init__(self, k: Kernel, kernel: PanelProduct, sizes: ProductSizes, division: Division, task: Val) -> None:
        self.k = k
        self.kernel = kernel
        self.sizes = sizes
        self.p = kernel.product
        self.emitter = Emitter(k)
        self.columns = k.target.tile_columns
        self.line = k.target.tile_columns * kernel.words.bytes
        self.tiles = division.tiles
        self.most_rows = division.most_rows
        self.batch = task // division.groups // division.blocks
        self.counters = k.decode(self.p.batch, self.batch)
        block = task // division.groups % division.blocks
        group = task % division.groups
        self.first_panel, self.last_panel = (sizes.panels * n // division.groups for n in (group, group + 1))
        self.first_tile, self.last_tile = (self.tiles.count * n // division.blocks for n in (block, block + 1))
        self.first_row = self.tiles.start(self.first_tile)
        self._table = self._point_at_rows()

    def pointers(self, tap: Val | int, row: Val) -> Val:
        """Where the table has this row's."""
        return self._table.at(self.k.lift(tap) * self.most_rows - self.first_row + row, "ptr")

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
        with k.loop(0, self.sizes.taps) as tap, k.points(p.left_rows, self.first_row, stop) as (row, position):
            at = Point({**self.counters, **k.decode(p.taps, tap), **position})
            pointer = k.slot(p.left_slot).at(self.emitter.value(p.left_address, at) * itemsize)
            if p.left_mask is not None:
                pointer = k.select(self.emitter.value(p.left_mask, at), pointer, zeros)
            k.store(table.at(tap * self.most_rows - self.first_row + row, "ptr"), pointer)
        return table

    def stored_panel(self, panel: Val) -> Val:
        return self.k.slot(self.p.right.slot).at(
            (self.batch * self.sizes.panels + panel) * self.sizes.taps * self.sizes.depth * self.line
        )

    def finish(self, top: Val, bottom: Val, panel: Val, sums: Val) -> None:
        """Apply what follows the product, while the sums are still in the first-level cache."""
        k = self.k
        p = self.p
        columns = self.columns
        total = volume(self.p.columns)
        is_full = total % columns == 0
        lanes = k.target.lanes * (2 if is_full and k.target.tile_vectors % 2 == 0 else 1)
        is_exact = total % lanes == 0
        filled = columns if is_full else k.min(self.sizes.width - panel * columns, columns)
        with k.loop(top, bottom) as row:
            at = Point(self.counters | k.decode(p.rows, row))
            for n, used in k.vectors(0, filled, lanes, is_exact=is_exact):
                acc = k.load(sums.at((row - top) * columns + n, "float"), self.kernel.words.element, used)
                self.emitter.store(p.store, at.along(p.columns[0][0], panel * columns + n, used, acc))
                for word in range(0, used, LINE_WORDS):
                    self.prefetch(row, panel * columns + n + word, used)

    def prefetch(self, row: Val, column: Val, lanes: int) -> None:
        """For a later tile. Hardware does not see the pattern in a few lines of each row."""
        if len(self.p.rows) == 1:
            counter = self.p.rows[0][0]
            row, column = self.later(row, column)
            at = Point(self.counters | {counter: row}).along(self.p.columns[0][0], column, lanes)
            self.emitter.prefetch(self.p.store, at, counter)

    def later(self, row: Val, column: Val) -> tuple[Val, Val]:
        """The place in the result to fetch while this one is written."""
        return row + _AHEAD * self.k.target.tile_rows, column

    def make_part(self, panel: Val, tap: Val, count: Val, start: Val, length: Val, part: Val) -> None:
        k = self.k
        right = self.p.right
        itemsize = self.p.dtype.itemsize
        if self.kernel.codes is not None:
            CodedPanel(k, self.kernel.codes, k.slot(right.slot), panel).decode(start, length, part)
            return
        down, across = (k.dim(stride) for stride in right.strides)
        filled = k.min(self.sizes.width - panel * self.columns, self.columns)
        with k.loop(0, count) as n:
            source = self.right_corner(panel, tap + n, start)
            pack_panel(k, source, (down * 4, across * itemsize), length, filled, part.at(n * length * self.line))

    def right_corner(self, panel: Val, tap: Val, start: Val) -> Val:
        """Where a part of a panel begins in an operand that is not packed."""
        k = self.k
        right = self.p.right
        down, across = (k.dim(stride) for stride in right.strides)
        corner = k.dim(right.offset, self.counters | k.decode(self.p.taps, tap)) + panel * self.columns * across
        return k.slot(right.slot).at(corner * self.p.dtype.itemsize + start * down * 4)
