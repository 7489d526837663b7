"""Hands the products that are plain strided matrices to cuBLAS. What follows one becomes a kernel of its own."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ferrule.graph import Dim, DType, dims
from ferrule.lowering import LogicalBuffer, Loops, Product, Step, View, scalars, volume
from ferrule_ep_cuda.blas import Gemm
from ferrule_simt import (
    FEW_ROWS,
    Algorithm,
    DeviceCall,
    SimtTarget,
    by_row_number,
    load,
    nest_kernel,
    row_by_row,
    row_number,
)

_LARGEST_INT = 2**31 - 1


@dataclass(frozen=True)
class LibraryProduct:
    product: Product
    gemm: Gemm
    needs: tuple[Dim, ...]
    is_direct: bool  # cuBLAS writes the result itself. Otherwise it writes dense sums to a slot of their own.


class _Strided(NamedTuple):
    offset: Dim
    leading: Dim
    stride: Dim
    is_transposed: bool
    shortest: Dim  # The least that `leading` may be.


def adopt_product(step: Step, dtypes: Collection[DType]) -> None:
    p = step.kernel
    if type(p) is not Product or p.dtype not in dtypes or p.taps or p.left_mask is not None:
        return
    rows = volume(p.rows)
    columns = volume(p.columns)
    count = volume(p.batch)
    address = p.left_address.detail[0]
    left = _strided(address, p.batch, p.left_rows, (_step(address, p.left_rows), p.left_step), (rows, p.depth))
    right = _strided(p.right.offset, p.batch, (), p.right.strides, (p.depth, columns))
    if left is None or right is None:
        return
    result = _own_result(p)
    slot = p.store.slot
    is_direct = result is not None
    if result is None:
        result = _Strided(0, columns, rows * columns, False, columns)
        slot = len(step.operands)
    matrices = (left, right, result)
    sizes = (rows, columns, p.depth, count)
    needs = [
        rows - FEW_ROWS - 1,
        p.depth - 1,
        *(m.leading - m.shortest for m in matrices),
        *(m.stride for m in matrices),
    ]
    needs += [_LARGEST_INT - size for size in (*sizes, *(m.leading for m in matrices))]
    if any(dims.is_nonnegative(-need - 1) for need in needs):
        return
    if not is_direct:
        step.operands.append((LogicalBuffer(DType.FLOAT, count * rows * columns), 0))
    gemm = Gemm(
        slots=(p.left_slot, p.right.slot, slot),
        numbers=(*sizes, *(number for m in matrices for number in (m.offset, m.leading, m.stride))),
        groups=count * rows * columns,
        dtype=p.dtype,
        is_left_transposed=left.is_transposed,
        is_right_transposed=right.is_transposed,
    )
    step.kernel = LibraryProduct(p, gemm, tuple(need for need in needs if not dims.is_nonnegative(need)), is_direct)


def _step(address: Dim, loops: Loops) -> Dim | None:
    """How far `address` moves with each turn, if the loops walk through it as one."""
    merged, (index,) = scalars.merge_loops(loops, [scalars.index(address)])
    step = None if len(merged) > 1 else scalars.coefficient(index.detail[0], merged[0][0]) if merged else 0
    return None if step is None or any(symbol.is_variable for symbol in dims.symbols(step)) else step


def _strided(
    address: Dim, batch: Loops, inner: Loops, strides: tuple[Dim | None, ...], shape: tuple[Dim, Dim]
) -> _Strided | None:
    stride = _step(address, batch)
    down, across = strides
    if stride is None or down is None or across is None or 1 not in strides:
        return None
    offset = dims.substitute(address, {counter: 0 for counter, _ in (*batch, *inner)})
    if across == 1:
        return _Strided(offset, down, stride, False, shape[1])
    return _Strided(offset, across, stride, True, shape[0])


def _own_result(p: Product) -> _Strided | None:
    """Where nothing follows the product, and its matrices lie one after the other, row by row."""
    address = p.store.address.detail[0]
    shape = (volume(p.rows), volume(p.columns))
    if p.store.value.op != "acc" or p.store.address.args:
        return None
    strides = _step(address, p.rows), _step(address, p.columns)
    found = _strided(address, p.batch, (*p.rows, *p.columns), strides, shape)
    if found is None or found.is_transposed:
        return None
    return found if not p.batch or dims.is_nonnegative(found.stride - found.leading * shape[0]) else None


def library_algorithms(adopted: LibraryProduct, target: SimtTarget) -> list[Algorithm]:
    p = adopted.product
    gemm = adopted.gemm
    calls: list[DeviceCall] = [gemm]
    if not adopted.is_direct:
        extents = [*(extent for _, extent in p.batch), volume(p.rows), volume(p.columns)]
        index = [*(dims.of_atom(counter) for counter, _ in p.batch), row_number(), dims.of_atom(p.columns[0][0])]
        sums = load(gemm.slots[2], DType.FLOAT, View.new(DType.FLOAT, extents).address(index))
        calls.append(nest_kernel(by_row_number(p, sums), target, "epilogue"))
    algorithms = [Algorithm("cuBLAS", tuple(calls), adopted.needs)]
    # This one is for few rows, but is right for any sizes and strides.
    return [*algorithms, row_by_row(p, target)] if adopted.needs else algorithms
