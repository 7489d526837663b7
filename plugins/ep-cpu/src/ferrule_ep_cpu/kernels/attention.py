"""Attention. A task is one head and a block of rows; only a few rows of the scores ever exist."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ferrule.graph import DType, dims
from ferrule.lowering import Attention, Matrix, scalars, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Counters, Kernel
from ferrule_ep_cpu.kernels.packing import pack_panel
from ferrule_ep_cpu.kernels.tile import FLOAT32, RowTiles, inline_tile, multiply_tile, row_starts
from ferrule_ep_cpu.llvm.ir import Val

_BLOCK_TILES = 44  # Keys and values are packed once for this many tiles of rows.
_BAND_TILES = 4  # A panel of keys or values is fetched once for this many.
_UNPACKED_ROWS = 2  # Up to here, as in decoding, packing would cost more than it saves.
_ROW_PADDING = 16  # One more vector keeps rows whose length is a power of two out of each other's cache sets.


def generate_attention(k: Kernel, a: Attention) -> None:
    tile_rows = k.target.tile_rows
    columns = k.target.fitted(a.width).tile_columns
    rows, length, width, heads = (k.dim(n) for n in (volume(a.rows), volume(a.columns), a.width, volume(a.batch)))
    tiles = RowTiles(k, rows)
    blocks = k.min(k.max(k.ceildiv(tiles.count, _BLOCK_TILES), k.ceildiv(k.threads, heads)), tiles.count)
    task = k.tasks(k.select(width > 0, heads * blocks, 0))
    head = _Head(k, a, k.decode(a.batch, task // blocks))
    first_tile, last_tile = (tiles.count * n // blocks for n in (task % blocks, task % blocks + 1))

    def visible(stop_row: Val) -> Val:
        """One masked column stays in, so that a row with none visible comes out as Softmax has it."""
        if a.causal_offset is None:
            return length
        causal_offset = k.min(Emitter(k).value(a.causal_offset, Point(head.counters)), length)
        return k.min(k.max(stop_row + causal_offset, 1), length)

    is_few = rows <= _UNPACKED_ROWS
    head.pack(is_few, visible(tiles.start(last_tile)))
    inverses = k.scratch(head.most_rows * 4)
    sums = k.scratch(tile_rows * columns * 4)
    with k.loop(first_tile, last_tile, _BAND_TILES) as first_of_band:
        band = _Band(k, tiles, first_of_band, k.min(first_of_band + _BAND_TILES, last_tile))
        seen = visible(band.top + band.rows)
        head.multiply_keys(is_few, band, seen)
        with k.loop(0, band.rows) as row:
            k.store(inverses.at(row, "float"), head.weigh(row, band.top + row, seen))
            k.store(head.table.at(row, "ptr"), head.scores_of(row))
        with k.loop(0, width, columns) as first, band.tiles() as (start, count):
            head.multiply_values(is_few, start, count, first, seen, sums)
            with k.loop(0, count) as row:
                inverse = k.load(inverses.at(start + row, "float"), "float")
                lanes = k.target.lanes if a.output.strides[1] == 1 else 1
                is_exact = isinstance(a.width, int) and a.width % lanes == 0
                for n, used in k.vectors(0, k.min(width - first, columns), lanes, is_exact=is_exact):
                    total = k.load(sums.at(row * columns + n, "float"), "float", used)
                    k.store(head.element(a.output, band.top + start + row, first + n), total * inverse)


class _Band:
    """The tiles whose scores exist at one time."""

    def __init__(self, k: Kernel, tiles: RowTiles, first: Val, stop: Val) -> None:
        self._k = k
        self._tiles = tiles
        self._first = first
        self._stop = stop
        self.top = tiles.start(first)
        self.rows = tiles.start(stop) - self.top

    @contextmanager
    def tiles(self) -> Iterator[tuple[Val, Val]]:
        """Loops over the tiles. Yields each one's first row within the band, and its number of rows."""
        with self._k.loop(self._first, self._stop) as tile:
            yield self._tiles.start(tile) - self.top, self._tiles.start(tile + 1) - self._tiles.start(tile)


class _Head:
    def __init__(self, k: Kernel, a: Attention, counters: Counters) -> None:
        self.k = k
        self.a = a
        self.counters = counters
        self.columns = k.target.tile_columns
        length = volume(a.columns)
        self.value_target = k.target.fitted(a.width)
        value_columns = self.value_target.tile_columns
        padded = dims.ceildiv(length, self.columns) * self.columns
        self.stride = k.dim(padded + _ROW_PADDING)
        self.length = k.dim(length)
        self.most_rows = _BAND_TILES * k.target.tile_rows
        self.scores = k.scratch(self.most_rows * (padded + _ROW_PADDING) * 4)
        self.table = k.scratch(self.most_rows * 8)
        self.keys = k.scratch(padded * a.depth * 4)
        self.values = k.scratch(dims.ceildiv(a.width, value_columns) * value_columns * length * 4)
        self.reads_keys_in_place = (
            a.query is not None and a.key is not None and a.query.strides[1] == a.key.strides[0] == 1
        )
        self.reads_values_in_place = a.value.strides[1] == 1 and a.width % value_columns == 0

    def element(self, matrix: Matrix, row: Val | int, column: Val | int) -> Val:
        k = self.k
        corner = k.slot(matrix.slot).at(k.dim(matrix.offset, self.counters), "float")
        return corner.at(k.dim(matrix.strides[0]) * row, "float").at(k.dim(matrix.strides[1]) * column, "float")

    def scores_of(self, row: Val) -> Val:
        return self.scores.at(row * self.stride, "float")

    def pack(self, is_few: Val, seen: Val) -> None:
        k = self.k
        a = self.a
        for matrix, in_place, depth, width, room, panels, target in (
            (a.key, self.reads_keys_in_place, k.dim(a.depth), seen, k.dim(a.depth), self.keys, k.target),
            (a.value, self.reads_values_in_place, seen, k.dim(a.width), self.length, self.values, self.value_target),
        ):
            if matrix is not None:
                stop = k.select(is_few, 0, width) if in_place else width
                with k.tiled_as(target), k.loop(0, stop, target.tile_columns) as first:
                    strides = k.dim(matrix.strides[0]) * 4, k.dim(matrix.strides[1]) * 4
                    filled = k.min(width - first, target.tile_columns)
                    pack_panel(k, self.element(matrix, 0, first), strides, depth, filled, panels.at(first * room * 4))

    def multiply_keys(self, is_few: Val, band: _Band, seen: Val) -> None:
        k = self.k
        query = self.a.query
        key = self.a.key
        depth = self.k.dim(self.a.depth)
        if query is None or key is None:
            return
        if self.reads_keys_in_place:
            with k.loop(0, k.select(is_few, band.rows, 0)) as row, k.loop(0, seen) as column:
                total = _dot(k, self.element(query, band.top + row, 0), self.element(key, 0, column), depth)
                k.store(self.scores_of(row).at(column, "float"), total)
            seen = k.select(is_few, 0, seen)
        with k.loop(0, band.rows) as row:
            k.store(self.table.at(row, "ptr"), self.element(query, band.top + row, 0))
        with k.loop(0, seen, self.columns) as first, band.tiles() as (start, count):
            table = self.table.at(start, "ptr")
            panel = self.keys.at(first * depth * 4)
            is_full = count.equals(k.target.tile_rows if query.strides[1] == 1 else -1)
            with k.when(is_full):
                for n, sums in enumerate(inline_tile(k, FLOAT32, row_starts(k, table), self.a.depth, panel)):
                    for v, total in enumerate(sums):
                        k.store(self.scores_of(start + n).at(first, "float").at(4 * v * total.lanes), total)
            with k.when(~is_full):
                multiply_tile(
                    k,
                    FLOAT32,
                    table=table,
                    rows=count,
                    depth=depth,
                    step=k.dim(query.strides[1]) * 4,
                    panel=panel,
                    out=self.scores_of(start).at(first, "float"),
                    out_stride=self.stride * 4,
                )

    def weigh(self, row: Val, position: Val, seen: Val) -> Val:
        """Turn one row of products into weights, and return one over their sum."""
        k = self.k
        a = self.a
        lanes = self.k.target.lanes
        scores = self.scores_of(row)
        emitter = Emitter(k)
        at = Point({**self.counters, a.rows[0][0]: position})
        peaks = {n: k.variable(k.const(-math.inf, "float", n)) for n in (2 * lanes, 1)}
        for column, used in k.vectors(0, seen, 2 * lanes):
            acc = k.load(scores.at(column, "float"), "float", used)
            score = emitter.value(a.score, at.along(a.columns[0][0], column, used, acc)).splat(used)
            k.store(scores.at(column, "float"), score)
            peaks[used].set(k.max(score, peaks[used].get()))
        k.store(scores.at(seen, "float"), k.const(-math.inf, "float", lanes))
        peak = k.max(peaks[2 * lanes].get().fold(k.max), peaks[1].get())
        peak = k.select(peak.equals(-math.inf), 0, peak) if a.zeroes == "empty" else peak
        sums = k.variable(k.const(0, "float", lanes))
        with k.loop(0, seen, lanes) as column:
            shifted = k.load(scores.at(column, "float"), "float", lanes) - peak
            weight = emitter.value(scalars.apply("exp_weight", scalars.accumulator(DType.FLOAT)), Point(acc=shifted))
            k.store(scores.at(column, "float"), weight)
            sums.set(sums.get() + weight)
        total = sums.get().fold(Val.__add__)
        if a.zeroes != "nan":
            return k.select(total.equals(0), 0, 1 / total)
        with k.loop(0, k.select(total > 0, 0, seen), lanes) as column:
            k.store(scores.at(column, "float"), k.const(0, "float", lanes))
        return k.select(total > 0, 1 / total, 0)

    def multiply_values(self, is_few: Val, start: Val, rows: Val, first: Val, seen: Val, out: Val) -> None:
        k = self.k
        value = self.a.value
        table = self.table.at(start, "ptr")

        def multiply(panel: Val, stride: Val | None) -> None:
            with k.tiled_as(self.value_target):
                multiply_tile(k, FLOAT32, table=table, rows=rows, depth=seen, panel=panel, panel_stride=stride, out=out)

        if not self.reads_values_in_place:
            return multiply(self.values.at(first * self.length * 4), None)
        with k.when(is_few):
            multiply(self.element(value, 0, first), k.dim(value.strides[0]) * 4)
        with k.when(~is_few):
            return multiply(self.values.at(first * self.length * 4), None)


def _dot(k: Kernel, a: Val, b: Val, depth: Val) -> Val:
    lanes = 2 * k.target.lanes
    sums = {n: k.variable(k.const(0, "float", n)) for n in (lanes, 1)}
    for position, used in k.vectors(0, depth, lanes):
        x, y = (k.load(start.at(position, "float"), "float", used) for start in (a, b))
        sums[used].set(k.fma(x, y, sums[used].get()))
    return sums[lanes].get().fold(Val.__add__) + sums[1].get()
