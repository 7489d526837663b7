"""Attention. A task is one head and a block of rows; only a few rows of the scores ever exist."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ferrule.graph import DType, dims
from ferrule.lowering import Attention, Loops, Matrix, scalars, volume
from ferrule_ep_cpu.kernels.attention_masks import unmasked_length
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Counters, Kernel
from ferrule_ep_cpu.kernels.packing import pack_panel
from ferrule_ep_cpu.kernels.tile import CACHE_LINE, FLOAT32, RowTiles, inline_tile, multiply_tile, row_starts
from ferrule_ep_cpu.llvm.ir import Val

_BLOCK_TILES = 44  # Keys and values are packed once for this many tiles of rows.
_BAND_TILES = 4  # A panel of keys or values is fetched once for this many.
_UNPACKED_TILES = 2  # Up to here, as in decoding, packing would cost more than it saves.
_KEYS_AT_ONCE = 8  # Where they are read in place. Their sums are folded together.
_KEYS_AHEAD = 16
_ROW_PADDING = 16  # One more vector keeps rows whose length is a power of two out of each other's cache sets.


def _sharing_heads(a: Attention) -> Loops:
    """The innermost loop over heads, if they all read the same keys and values. They then count as more rows."""
    if not a.batch or a.key is None:
        return ()
    counter = a.batch[-1][0]
    varying = dims.symbols(a.key.offset) | dims.symbols(a.value.offset)
    is_shared = counter not in varying and (a.causal_offset is None or counter not in a.causal_offset.free)
    return a.batch[-1:] if is_shared else ()


def generate_attention(k: Kernel, a: Attention) -> None:
    sharing = _sharing_heads(a)
    batch = a.batch[: len(a.batch) - len(sharing)]
    row_loops = a.rows + sharing
    tile_rows = k.target.tile_rows
    columns = k.target.fitted(a.width).tile_columns
    rows, length, width, heads = (k.dim(n) for n in (volume(row_loops), volume(a.columns), a.width, volume(batch)))
    tiles = RowTiles(k, rows)
    blocks = k.min(k.max(k.ceildiv(tiles.count, _BLOCK_TILES), k.ceildiv(k.threads, heads)), tiles.count)
    task = k.tasks(k.select(width > 0, heads * blocks, 0))
    head = _Head(k, a, row_loops, k.decode(batch, task // blocks))
    first_tile, last_tile = (tiles.count * n // blocks for n in (task % blocks, task % blocks + 1))

    def visible(top: Val, stop_row: Val) -> Val:
        """One masked column stays in, so that a row with none visible comes out as Softmax has it."""
        if a.causal_offset is None:
            return unmasked_length(k, a, row_loops, head.counters, (top, stop_row), length)
        causal_offset = k.min(Emitter(k).value(a.causal_offset, Point(head.counters)), length)
        return k.min(k.max(k.ceildiv(stop_row, k.dim(volume(sharing))) + causal_offset, 1), length)

    is_few = tiles.count <= _UNPACKED_TILES
    packed = visible(tiles.start(first_tile), tiles.start(last_tile))
    head.pack(is_few, packed)
    inverses = k.scratch(head.most_rows * 4)
    sums = k.scratch(tile_rows * columns * 4)
    with k.loop(first_tile, last_tile, _BAND_TILES) as first_of_band:
        band = _Band(k, tiles, first_of_band, k.min(first_of_band + _BAND_TILES, last_tile))
        seen = k.min(visible(band.top, band.top + band.rows), packed)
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
                    k.store(head.of_row(a.output, band.top + start + row, first + n), total * inverse)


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
    def __init__(self, k: Kernel, a: Attention, rows: Loops, counters: Counters) -> None:
        self.k = k
        self.a = a
        self.rows = rows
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
        is_dense = a.query is not None and a.key is not None and a.query.strides[1] == a.key.strides[0] == 1
        self.reads_keys_in_place = is_dense and a.depth % k.target.lanes == 0
        self.reads_values_in_place = a.value.strides[1] == 1 and a.width % value_columns == 0

    def of_row(self, matrix: Matrix, row: Val, column: Val | int) -> Val:
        """An element of the query or the output."""
        counters = self.k.decode(self.rows, row)
        return self.element(matrix, counters[self.rows[0][0]], column, counters)

    def element(self, matrix: Matrix, row: Val | int, column: Val | int, more: Counters | None = None) -> Val:
        k = self.k
        corner = k.slot(matrix.slot).at(k.dim(matrix.offset, {**self.counters, **(more or {})}), "float")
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
            self._multiply_keys_in_place(query, key, band, k.select(is_few, seen, 0))
            seen = k.select(is_few, 0, seen)
        with k.loop(0, band.rows) as row:
            k.store(self.table.at(row, "ptr"), self.of_row(query, band.top + row, 0))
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

    def _multiply_keys_in_place(self, query: Matrix, key: Matrix, band: _Band, seen: Val) -> None:
        """This waits for memory, so it fetches the values too."""
        k = self.k
        a = self.a
        lanes = k.target.lanes
        with k.loop(0, seen, _KEYS_AT_ONCE) as first:
            with k.loop(first, first + _KEYS_AT_ONCE) as column:
                with k.loop(0, k.dim(a.depth) * 4, CACHE_LINE) as offset:
                    k.prefetch(self.element(key, 0, column + _KEYS_AHEAD).at(offset))
                with k.loop(0, k.dim(a.width) * 4, CACHE_LINE) as offset:
                    k.prefetch(self.element(a.value, column, 0).at(offset))
            keys = [self.element(key, 0, k.min(first + n, seen - 1)) for n in range(_KEYS_AT_ONCE)]
            with k.loop(0, band.rows) as row:
                sums = [k.variable(k.const(0, "float", lanes)) for _ in keys]
                with k.loop(0, k.dim(a.depth), lanes) as position:
                    factor = k.load(self.of_row(query, band.top + row, position), "float", lanes)
                    for total, start in zip(sums, keys, strict=True):
                        total.set(k.fma(factor, k.load(start.at(position, "float"), "float", lanes), total.get()))
                k.store(self.scores_of(row).at(first, "float"), _sum_each([total.get() for total in sums]))

    def weigh(self, row: Val, position: Val, seen: Val) -> Val:
        """Turn one row of products into weights, and return one over their sum."""
        k = self.k
        a = self.a
        lanes = self.k.target.lanes
        scores = self.scores_of(row)
        emitter = Emitter(k)
        at = Point({**self.counters, **k.decode(self.rows, position)})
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


def _sum_each(vectors: list[Val]) -> Val:
    """A lane for the sum of each vector. Their number is a power of two."""
    count = len(vectors)
    while len(vectors) > 1:
        lanes = vectors[0].lanes
        # With more vectors than lanes, the last steps only join them.
        is_summed = lanes * len(vectors) > count
        vectors = [
            a.shuffle(range(0, 2 * lanes, 2), b) + a.shuffle(range(1, 2 * lanes, 2), b)
            if is_summed
            else a.shuffle(range(2 * lanes), b)
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    (x,) = vectors
    while x.lanes > count:
        x = x.shuffle(range(0, x.lanes, 2)) + x.shuffle(range(1, x.lanes, 2))
    return x
