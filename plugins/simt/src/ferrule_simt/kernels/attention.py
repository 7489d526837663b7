"""Attention with an online softmax: keys go by in blocks, and the sums so far are rescaled when the peak rises."""

from __future__ import annotations

import math

from ferrule.graph import DType, dims
from ferrule.lowering import Attention, Matrix, scalars, volume
from ferrule_simt.arithmetic import literal
from ferrule_simt.calls import Algorithm, DeviceKernel
from ferrule_simt.expressions import Team, combine, replace_sum, share, value, variable
from ferrule_simt.halves import dtype_of
from ferrule_simt.kernels.products import FEW_ROWS
from ferrule_simt.kernels.tile import Factor, Reader, TensorCoreTile, Tile, fitting_side, uses_tensor_cores
from ferrule_simt.source import Counters, Source
from ferrule_simt.target import SimtTarget

_HIDDEN = literal(-math.inf, DType.FLOAT)
_WIDENED = {DType.FLOAT16: "from_half({})", DType.BFLOAT16: "AS_FLOAT((u32){} << 16)"}
_MOST_TILES = 4  # Of the result's width, in one group's registers. Wider heads compute their scores again.

(_PIECE,) = dims.symbols(dims.variable("piece"))
_ROW_GROUP = 64  # Work-items for one query. Wider values get twice as many.


def attention_algorithms(a: Attention, target: SimtTarget) -> list[Algorithm]:
    rows = volume(a.rows)
    algorithms = []
    if not dims.is_nonnegative(rows - FEW_ROWS - 1):
        algorithms.append(Algorithm("attention by row", (_by_row(a, target),), (FEW_ROWS - rows,)))
    if not algorithms or not isinstance(rows, int):
        dtypes = (dtype_of(matrix) for matrix in (a.query, a.key, a.value) if matrix is not None)
        kind, tile = (", on tensor cores", TensorCoreTile) if uses_tensor_cores(target, *dtypes) else ("", Tile)
        algorithms.append(Algorithm("tiled attention" + kind, (_tiled(a, target, tile),)))
    return algorithms


def _place(k: Source, matrix: Matrix, at: Counters, row: str, column: str) -> str:
    down, across = (k.dim(stride) for stride in matrix.strides)
    tensor = k.slot(matrix.slot, dtype_of(matrix))
    return f"{tensor}[{k.dim(matrix.offset, at)} + ({row}) * {down} + ({column}) * {across}]"


def _element(k: Source, matrix: Matrix, at: Counters, row: str, column: str) -> str:
    """It is not read until it is used, so a condition may guard it."""
    place = _place(k, matrix, at, row, column)
    return _WIDENED.get(dtype_of(matrix), "{}").format(place)


def _store(k: Source, a: Attention, at: Counters, row: str, column: str, result: str) -> None:
    x = scalars.convert(variable(k.let("float", result), DType.FLOAT), dtype_of(a.output))
    k.line(f"{_place(k, a.output, at, row, column)} = {value(k, x, at)};")


def _visible(k: Source, a: Attention, at: Counters, stop_row: str) -> str:
    """How many keys the rows before `stop_row` see. One stays in, so that a row with none is as Softmax has it."""
    length = k.dim(volume(a.columns))
    if a.causal_offset is not None:
        causal_offset = f"size_min({value(k, a.causal_offset, at)}, {length})"
        length = f"size_min(size_max({stop_row} + {causal_offset}, 1), {length})"
    return k.let("i32", length, "seen")


def _score(k: Source, a: Attention, at: Counters, row: str, column: str, product: str) -> str:
    score = replace_sum(a.score, variable(product, DType.FLOAT))
    return value(k, score, {**at, a.rows[0][0]: row, a.columns[0][0]: column})


def _raise_peak(k: Source, peak: str, highest: str) -> tuple[str, str]:
    """What to subtract from this block's scores, and the factor for the earlier sums."""
    new = k.let("float", combine("max", DType.FLOAT, peak, highest))
    shift = k.let("float", f"{new} == {_HIDDEN} ? 0.0f : {new}", "shift")
    decay = k.let("float", f"exp({peak} - {shift})", "decay")
    k.line(f"{peak} = {new};")
    return shift, decay


def _normalized(k: Source, a: Attention, weighted: str, total: str) -> str:
    is_zero = {"none": f"{k.dim(volume(a.columns))} == 0", "empty": f"{total} == 0", "nan": f"!({total} > 0)"}
    return f"{is_zero[a.zeroes]} ? 0.0f : {weighted} / {total}"


def _by_row(a: Attention, target: SimtTarget) -> DeviceKernel:
    """A group has one query. Its work-items take a key each, and then a column of the values each."""
    size = min(target.group_size, _ROW_GROUP if dims.is_nonnegative(_ROW_GROUP - a.width) else 2 * _ROW_GROUP)
    k = Source(target, "attention_row", size)
    grid = (*a.batch, *a.rows, (_PIECE, dims.ceildiv(a.width, size)))
    at = k.decode(grid, "group")
    row = at[a.rows[0][0]]
    own = k.let("i64", f"{at[_PIECE]} * {size} + lane", "own")
    seen = _visible(k, a, at, f"{row} + 1")
    weights = k.shared("float", size, "weights")
    peak, total, weighted = (k.let("float", start) for start in (_HIDDEN, "0", "0"))
    with k.loop(0, seen, size) as first:
        column = k.let("i64", f"{first} + lane")
        score = k.let("float", _HIDDEN, "score")
        with k.block(f"if ({column} < {seen})"):
            product = k.let("float", "0", "product")
            if a.query is not None and a.key is not None:
                with k.loop(0, k.dim(a.depth)) as d:
                    factors = _element(k, a.query, at, row, d), _element(k, a.key, at, d, column)
                    k.line(f"{product} = MAD({', '.join(factors)}, {product});")
            k.line(f"{score} = {_score(k, a, at, row, column, product)};")
        shift, decay = _raise_peak(k, peak, share(k, "max", DType.FLOAT, score, Team()))
        k.line(f"{weights}[lane] = exp({score} - {shift});")
        k.barrier()
        k.line(f"{total} *= {decay}; {weighted} *= {decay};")
        count = k.let("i32", f"{own} < {k.dim(a.width)} ? size_min({seen} - {first}, {size}) : 0")
        with k.loop(0, count, 1, "i32") as n:
            k.line(f"{total} += {weights}[{n}];")
            k.line(f"{weighted} = MAD({weights}[{n}], {_element(k, a.value, at, f'{first} + {n}', own)}, {weighted});")
        k.barrier()
    with k.block(f"if ({own} < {k.dim(a.width)})"):
        _store(k, a, at, row, own, _normalized(k, a, weighted, total))
    return k.finish(volume(grid))


def _tiled(a: Attention, target: SimtTarget, tile_type: type[Tile]) -> DeviceKernel:
    """A group has a tile of queries. The first work-items each keep one row's peak and total."""
    side = fitting_side(target, 8)
    k = Source(target, "attention", side * side)
    tile = tile_type(k, side)
    size = tile.size
    row_counter, rows = a.rows[0]
    tiles = min(max(-(-a.width // size), 1), _MOST_TILES) if isinstance(a.width, int) else 2
    grid = (*a.batch, (row_counter, dims.ceildiv(rows, size)), (_PIECE, dims.ceildiv(a.width, tiles * size)))
    at = k.decode(grid, "group")
    top = k.let("i64", f"{at.pop(row_counter)} * {size}")
    leftmost = k.let("i64", f"{at[_PIECE]} * {tiles * size}")
    height = k.let("i32", f"size_min({k.dim(rows)} - {top}, {size})", "height")
    seen = _visible(k, a, at, f"{top} + {height}")
    by_row = k.shared("float", size, "by_row")
    peak = k.let("float", _HIDDEN, "peak")
    total = k.let("float", "0", "total")
    results = [tile.zeros() for _ in range(tiles)]
    start, step, own_column = tile.own_cells()

    def factor(matrix: Matrix, corner: str, stop: str, depth_axis: int, skipped: str = "0") -> Factor:
        def reader_at(position: str) -> Reader:
            own = k.let("i64", f"size_min({corner} + {position}, {stop} - 1)")

            def read(depth: str, ok: str) -> str:
                index = (own, f"{skipped} + {depth}")[:: 1 if depth_axis else -1]
                return f"{ok} ? {_element(k, matrix, at, *index)} : 0.0f"

            return read

        return tile.factor(reader_at, is_along_depth=matrix.strides[depth_axis] == 1)

    with k.loop(0, seen, size) as first:
        count = k.let("i32", f"size_min({seen} - {first}, {size})", "count")
        products = tile.zeros()
        if a.query is not None and a.key is not None:
            queries = factor(a.query, top, k.dim(rows), 1)
            keys = factor(a.key, first, seen, 0)
            tile.multiply(products, queries, keys, k.dim(a.depth), is_whole=a.depth % tile.round == 0)
        tile.spill(products)
        with k.loop(start, f"({own_column} < {count} ? {height} : 0)", step, "i32") as row:
            index = k.let("i64", f"{top} + {row}"), k.let("i64", f"{first} + {own_column}")
            cell = tile.cell(row, own_column)
            k.line(f"{cell} = {_score(k, a, at, *index, k.let('float', cell))};")
        k.barrier()
        with k.block(f"if (lane < {size})"):
            highest = k.let("float", _HIDDEN, "highest")
            with k.loop(0, count, 1, "i32") as n:
                k.line(f"{highest} = {combine('max', DType.FLOAT, highest, tile.cell('lane', n))};")
            shift, decay = _raise_peak(k, peak, highest)
            k.line(f"{by_row}[lane] = {decay}; {total} *= {decay};")
            with k.loop(0, count, 1, "i32") as n:
                cell = tile.cell("lane", n)
                k.line(f"{cell} = exp({cell} - {shift}); {total} += {cell};")
        k.barrier()
        weights = tile.factor(lambda row: lambda n, ok: f"{ok} ? {tile.cell(row, n)} : 0.0f", is_along_depth=False)
        for piece, sums in enumerate(results):
            tile.scale_rows(sums, by_row)
            values = factor(a.value, f"{leftmost} + {piece * size}", k.dim(a.width), 0, first)
            tile.multiply(sums, weights, values, count)
    k.line(f"if (lane < {size}) {by_row}[lane] = {total};")
    for piece, sums in enumerate(results):
        tile.spill(sums)
        column = k.let("i64", f"{leftmost} + {piece * size} + {own_column}")
        with k.loop(start, f"({column} < {k.dim(a.width)} ? {height} : 0)", step, "i32") as row:
            result = _normalized(k, a, tile.cell(row, own_column), f"{by_row}[{row}]")
            _store(k, a, at, f"{top} + {row}", column, result)
        k.barrier()
    return k.finish(volume(grid))
