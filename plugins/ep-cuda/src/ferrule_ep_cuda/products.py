"""Hands the products that are plain strided matrices to cuBLASLt, with what follows them if it can do that too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule.graph import Constant, Dim, DType, dims
from ferrule.lowering import LogicalBuffer, Loops, Product, Scalar, Step, View, scalars, volume
from ferrule_ep_cuda.blas import TYPES, Gemm
from ferrule_ep_cuda.epilogues import read_epilogue, rounded_sum
from ferrule_simt import (
    FEW_ROWS,
    Algorithm,
    DeviceCall,
    SimtTarget,
    by_row_number,
    load,
    nest_kernel,
    product_algorithms,
    row_by_row,
    row_number,
)

# Whether the library is right for factors of a type, a result of a type, and an activation.
Trust: TypeAlias = Callable[[DType, DType, str | None], bool]

_LARGEST_INT = 2**31 - 1
# A second batch axis takes a call for each of its turns. With less work in each, one launch of our own tile is better.
LEAST_FLOPS_IN_A_CALL = 1 << 28


@dataclass(frozen=True)
class LibraryProduct:
    product: Product
    gemm: Gemm
    needs: tuple[Dim, ...]
    is_direct: bool  # cuBLAS writes the result itself. Otherwise it writes dense sums to a slot of their own.


class _Strided(NamedTuple):
    slot: int
    offset: Dim
    leading: Dim
    steps: tuple[Dim, ...]  # Along each loop of the batch.
    is_transposed: bool
    shortest: Dim  # The least that `leading` may be.


class _Results(NamedTuple):
    matrices: list[_Strided]  # The addend, the result, and perhaps the bias.
    dtype: DType
    has_addend: bool
    activation: str | None


def adopt_product(step: Step, trusts: Trust) -> None:
    p = step.kernel
    if type(p) is not Product or p.dtype not in TYPES or p.taps or p.left_mask is not None:
        return
    rows = volume(p.rows)
    columns = volume(p.columns)
    address = p.left_address.detail[0]
    left = _strided(
        p.left_slot, address, p.batch, p.left_rows, (_step(address, p.left_rows), p.left_step), (rows, p.depth)
    )
    right = _strided(p.right.slot, p.right.offset, p.batch, (), p.right.strides, (p.depth, columns))
    if left is None or right is None or dims.is_nonnegative(FEW_ROWS - rows):
        return
    operands = list(step.operands)
    direct = _own_results(p, operands)
    if direct is not None and not trusts(p.dtype, direct.dtype, direct.activation):
        direct = None
    if direct is None:
        operands = list(step.operands)
    results = direct or _dense_sums(p, operands)
    matrices = [left, right, *results.matrices]
    batch = _two_axes(p.batch, matrices)
    if batch is None:
        return
    (inner, inner_steps), (outer, outer_steps) = batch
    needs = [rows - FEW_ROWS - 1, p.depth - 1, *(m.leading - m.shortest for m in matrices), *inner_steps]
    needs += [_LARGEST_INT - size for size in (rows, columns, p.depth, *(m.leading for m in matrices))]
    if outer != 1:
        needs.append(dims.maximum(2 * rows * columns * p.depth * inner - LEAST_FLOPS_IN_A_CALL, 1 - outer))
    if any(dims.is_nonnegative(-need - 1) for need in needs) or not trusts(p.dtype, results.dtype, None):
        return
    layouts = zip(matrices, inner_steps, outer_steps, strict=True)
    gemm = Gemm(
        slots=tuple(m.slot for m in matrices),
        numbers=(
            rows,
            columns,
            p.depth,
            inner,
            outer,
            *(n for m, *steps in layouts for n in (m.offset, m.leading, *steps)),
        ),
        groups=inner * outer * rows * columns,
        dtype=p.dtype,
        result_dtype=results.dtype,
        is_left_transposed=left.is_transposed,
        is_right_transposed=right.is_transposed,
        has_addend=results.has_addend,
        has_bias=len(results.matrices) > 2,
        activation=results.activation,
    )
    step.operands = operands
    step.kernel = LibraryProduct(p, gemm, tuple(x for x in needs if not dims.is_nonnegative(x)), direct is not None)


def _step(address: Dim, loops: Loops) -> Dim | None:
    """How far `address` moves with each turn, if the loops walk through it as one."""
    merged, (index,) = scalars.merge_loops(loops, [scalars.index(address)])
    step = None if len(merged) > 1 else scalars.coefficient(index.detail[0], merged[0][0]) if merged else 0
    return None if step is None or any(symbol.is_variable for symbol in dims.symbols(step)) else step


def _strided(
    slot: int, address: Dim, batch: Loops, inner: Loops, strides: tuple[Dim | None, ...], shape: tuple[Dim, Dim]
) -> _Strided | None:
    steps = tuple(step for loop in batch if (step := _step(address, (loop,))) is not None)
    down, across = strides
    if len(steps) < len(batch) or down is None or across is None or 1 not in strides:
        return None
    offset = dims.substitute(address, {counter: 0 for counter, _ in (*batch, *inner)})
    if across == 1:
        return _Strided(slot, offset, down, steps, False, shape[1])
    return _Strided(slot, offset, across, steps, True, shape[0])


def _two_axes(batch: Loops, matrices: list[_Strided]) -> list[tuple[Dim, list[Dim]]] | None:
    """The inner and the outer batch axis, each with its size and the matrices' steps."""
    axes: list[tuple[Dim, list[Dim]]] = []
    for n in reversed(range(len(batch))):
        steps = [m.steps[n] for m in matrices]
        if axes and steps == [step * axes[-1][0] for step in axes[-1][1]]:
            axes[-1] = axes[-1][0] * batch[n][1], axes[-1][1]
        else:
            axes.append((batch[n][1], steps))
    still: list[Dim] = [0] * len(matrices)
    return None if len(axes) > 2 else [*axes, (1, still), (1, still)][:2]


def _by_row(p: Product, slot: int, address: Scalar) -> _Strided | None:
    dim = address.detail[0]
    strides = _step(dim, p.rows), _step(dim, p.columns)
    found = _strided(slot, dim, p.batch, (*p.rows, *p.columns), strides, (volume(p.rows), volume(p.columns)))
    return None if address.args or found is None or found.is_transposed else found


def _own_results(p: Product, operands: list[tuple[LogicalBuffer, Dim]]) -> _Results | None:
    """Where the library can do all that follows the product. A bias in another type is added to `operands`."""
    epilogue = read_epilogue(p)
    result = _by_row(p, p.store.slot, p.store.address)
    if epilogue is None or result is None:
        return None
    dtype = p.store.value.dtype
    biases = []
    addends = []
    for term in epilogue.terms:
        found = _by_row(p, term.detail, term.args[0])
        if found is None:
            return None
        is_bias = found.leading == 0 and all(step == 0 for step in found.steps)
        if term.dtype is not dtype:
            buffer, start = operands[term.detail]
            narrow = _exactly_as(buffer.constant, dtype) if is_bias else None
            if narrow is None:
                return None
            found = found._replace(slot=len(operands))
            operands.append((View.of(narrow).buffer, start))
        if is_bias:
            biases.append(found._replace(shortest=0))
        elif found.leading == 0:
            return None
        else:
            addends.append(found)
    if len(biases) > 1 or len(addends) > 1:
        return None
    return _Results([*(addends or [result]), result, *biases], dtype, bool(addends), epilogue.activation)


def _exactly_as(constant: Constant | None, dtype: DType) -> Constant | None:
    if constant is None:
        return None
    wide = constant.read()
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype.numpy)
    is_exact = np.array_equal(narrow.astype(wide.dtype), wide)
    return Constant(dtype, constant.shape, lambda: narrow, (constant.key, "as", str(dtype))) if is_exact else None


def _dense_sums(p: Product, operands: list[tuple[LogicalBuffer, Dim]]) -> _Results:
    """They get a slot in `operands`. Sums that are only used rounded are stored so."""
    rest = scalars.replace(p.store.value, rounded_sum(p), scalars.const(0, p.dtype))
    dtype = DType.FLOAT if any(x.op == "acc" for x in scalars.walk([rest])) else p.dtype
    sums = _sums(p, dtype)
    operands.append((sums.buffer, 0))
    matrix = _Strided(len(operands) - 1, 0, sums.shape[-1], sums.strides[:-2], False, sums.shape[-1])
    return _Results([matrix, matrix], dtype, False, None)


def _sums(p: Product, dtype: DType) -> View:
    return View.new(dtype, [*(extent for _, extent in p.batch), volume(p.rows), volume(p.columns)])


def library_algorithms(adopted: LibraryProduct, target: SimtTarget) -> list[Algorithm]:
    p = adopted.product
    gemm = adopted.gemm
    calls: list[DeviceCall] = [gemm]
    if not adopted.is_direct:
        index = [*(dims.of_atom(counter) for counter, _ in p.batch), row_number(), dims.of_atom(p.columns[0][0])]
        sums = load(gemm.slots[3], gemm.result_dtype, _sums(p, gemm.result_dtype).address(index))
        if gemm.result_dtype is not DType.FLOAT:
            p = replace(p, store=replace(p.store, value=scalars.replace(p.store.value, rounded_sum(p), sums)))
        calls.append(nest_kernel(by_row_number(p, sums), target, "epilogue"))
    algorithms = [Algorithm("cuBLAS", tuple(calls), adopted.needs)]
    if gemm.numbers[4] != 1:
        return algorithms + product_algorithms(adopted.product, target)
    # This one is for few rows, but is right for any sizes and strides.
    return [*algorithms, row_by_row(adopted.product, target)] if adopted.needs else algorithms
