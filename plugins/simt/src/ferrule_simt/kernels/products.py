"""Matrix products and implicit-GEMM convolutions: in tiles, or row by row when there are few rows."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

from ferrule.graph import Dim, DType, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Loops, Nest, Product, Scalar, Store, scalars, volume
from ferrule_simt.calls import Algorithm, DeviceKernel
from ferrule_simt.expressions import load, store, value, variable, with_sum
from ferrule_simt.kernels.nests import nest_kernel
from ferrule_simt.kernels.tile import Reader, TensorCoreTile, Tile, fitting_side, uses_tensor_cores
from ferrule_simt.source import Source
from ferrule_simt.target import SimtTarget

FEW_ROWS = 4  # Up to here, as in decoding, reading the weights takes all the time, and a tile would be empty.

(_ROW,), (_DEPTH,) = (dims.symbols(dims.variable(name)) for name in ("row", "depth"))
_SMALL_SIDE = 32  # With no more rows or columns, the largest tile would be half empty.


@dataclass(frozen=True)
class CodedProduct(Product):
    """The right factor's slot holds uint32 [words, columns] of codes; the other two hold float [blocks, columns]."""

    bits: int
    block: int
    scales: int
    zeros: int | None
    zero: float  # Where there is no slot for them.

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits


def product_algorithms(p: Product, target: SimtTarget) -> list[Algorithm]:
    rows = volume(p.rows)
    algorithms = []
    if not p.taps and p.left_mask is None and not dims.is_nonnegative(rows - FEW_ROWS - 1):
        algorithms.append(replace(row_by_row(p, target), needs=(FEW_ROWS - rows,)))
    if not algorithms or not isinstance(rows, int):
        kind = "tiled, on tensor cores" if uses_tensor_cores(target, p.dtype) else "tiled"
        algorithms.append(Algorithm(kind, (_tiled(p, target),)))
    return algorithms


def sum_type(p: Product) -> DType:
    return DType.INT32 if p.dtype.is_integer else DType.FLOAT


def by_row_number(p: Product, total: Scalar) -> Nest:
    """The product's store, with `total` for its sum. That may use `row_number()` and the other counters."""
    address, result = scalars.substitute([p.store.address, p.store.value], _spelled(p.rows))
    loops = (*p.batch, (_ROW, volume(p.rows)), *p.columns)
    return Nest(loops, (with_sum(Store(p.store.slot, address, result), total),))


def row_number() -> Dim:
    return dims.of_atom(_ROW)


def _spelled(loops: Loops) -> dict[Symbol, Dim]:
    """The counters of `loops`, from the row's number."""
    counters = {}
    rest = row_number()
    for counter, extent in reversed(loops[1:]):
        counters[counter] = rest % extent
        rest = rest // extent
    return counters | {counter: rest for counter, _ in loops[:1]}


def _widened(x: Scalar) -> Scalar:
    return scalars.convert(x, DType.INT32 if x.dtype.is_integer else DType.FLOAT)


def _left(p: Product, depth: Dim, mask: Scalar | None) -> Scalar:
    if p.left_mask is not None:
        mask = p.left_mask if mask is None else mask & p.left_mask
    return _widened(load(p.left_slot, p.dtype, p.left_address.detail[0] + depth * p.left_step, mask))


def _right(p: Product, depth: Dim, mask: Scalar | None) -> Scalar:
    if isinstance(p, CodedProduct):
        place = scalars.index(depth % p.codes_per_word).cast(DType.UINT32)
        block = depth // p.block
        return _code(p, depth // p.codes_per_word, place, block, mask) * _entry(p, p.scales, DType.FLOAT, block, mask)
    column = dims.of_atom(p.columns[0][0])
    return _widened(
        load(p.right.slot, p.dtype, p.right.offset + depth * p.right.strides[0] + column * p.right.strides[1], mask)
    )


def _entry(p: CodedProduct, slot: int, dtype: DType, row: Dim, mask: Scalar | None = None) -> Scalar:
    return load(slot, dtype, row * volume(p.columns) + dims.of_atom(p.columns[0][0]), mask)


def _code(p: CodedProduct, word: Dim, place: Scalar | int, block: Dim, mask: Scalar | None = None) -> Scalar:
    """A code, less its zero point."""
    code = (_entry(p, p.right.slot, DType.UINT32, word, mask) >> place * p.bits) & (2**p.bits - 1)
    return code.cast(DType.FLOAT) - (p.zero if p.zeros is None else _entry(p, p.zeros, DType.FLOAT, block, mask))


def row_by_row(p: Product, target: SimtTarget) -> Algorithm:
    turn = dims.of_atom(_DEPTH)
    if isinstance(p, CodedProduct):  # A turn takes a whole word, which lies in one block.
        count = p.codes_per_word
        block = turn // (p.block // count)
        terms = []
        for place in range(count):
            depth = turn * count + place
            mask = None if p.depth % count == 0 else scalars.index(depth) < scalars.index(p.depth)
            terms.append(_left(p, depth, mask) * _code(p, turn, place, block))
        term = functools.reduce(operator.add, terms) * _entry(p, p.scales, DType.FLOAT, block)
        turns = dims.ceildiv(p.depth, count)
    else:
        term = _left(p, turn, None) * _right(p, turn, None)
        turns = p.depth
    (term,) = scalars.substitute([term], _spelled(p.left_rows))
    nest = by_row_number(p, scalars.reduce("add", term, ((_DEPTH, turns),)))
    return Algorithm("matrix-vector", (nest_kernel(nest, target, "vector"),))


def _tiled(p: Product, target: SimtTarget) -> DeviceKernel:
    rows = volume(p.rows)
    column, columns = p.columns[0]
    is_small = any(isinstance(size, int) and size <= _SMALL_SIDE for size in (rows, columns))
    side = fitting_side(target, 8 if is_small else 16)
    k = Source(target, "product", side * side)
    tile = (TensorCoreTile if uses_tensor_cores(target, p.dtype) else Tile)(
        k, side, "int" if p.dtype.is_integer else "float"
    )
    down, across = (dims.ceildiv(size, tile.size) for size in (rows, columns))
    depth = dims.of_atom(_DEPTH)
    at = k.decode((*p.batch, (_ROW, down), (column, across)), "group")
    top, first = (k.let("i64", f"{at.pop(counter)} * {tile.size}", "corner") for counter in (_ROW, column))

    # Rows and columns past the end repeat the last one, and are not stored.
    def left_reader(position: str) -> Reader:
        own = k.decode(p.left_rows, k.let("i64", f"size_min({top} + {position}, {k.dim(rows - 1)})"))
        return lambda d, ok: value(k, _left(p, depth, variable(ok, DType.BOOL)), at | own | {_DEPTH: d})

    def right_reader(position: str) -> Reader:
        own = {column: k.let("i64", f"size_min({first} + {position}, {k.dim(columns - 1)})")}
        return lambda d, ok: value(k, _right(p, depth, variable(ok, DType.BOOL)), at | own | {_DEPTH: d})

    left = tile.factor(left_reader, is_along_depth=p.left_step == 1)
    right = tile.factor(right_reader, is_along_depth=p.right.strides[0] == 1)
    sums = tile.zeros()
    is_whole = p.depth % tile.round == 0
    if p.taps:
        with k.loop(0, k.dim(volume(p.taps))) as tap:
            at |= k.decode(p.taps, tap)
            tile.multiply(sums, left, right, k.dim(p.depth), is_whole=is_whole)
    else:
        tile.multiply(sums, left, right, k.dim(p.depth), is_whole=is_whole)
    tile.spill(sums)
    start, step, own_column = tile.own_cells()
    at[column] = k.let("i64", f"{first} + {own_column}")
    height = k.let("i32", f"{at[column]} < {k.dim(columns)} ? size_min({k.dim(rows)} - {top}, {tile.size}) : 0")
    with k.loop(start, height, step, "i32") as row:
        total = variable(k.let(tile.ctype, tile.cell(row, own_column)), sum_type(p))
        store(k, [with_sum(p.store, total)], at | k.decode(p.rows, k.let("i64", f"{top} + {row}")))
    return k.finish(volume(p.batch) * down * across)
