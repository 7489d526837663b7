"""Reductions and running totals."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.graph import Array, Builder, Checker, Dim, DType, TensorType, Value, dims, le
from ferrule.graph.rules import decomposition, type_rule, value_rule
from ferrule.ops.common import FLOATS, INFINITY, NUMBERS, Ints, cast, reshape, widen, with_size


def reduced_axes(check: Checker, x: Value, axes: Value | None, noop_with_empty_axes: int) -> tuple[int, ...]:
    """The axes that a reduction removes, sorted."""
    chosen = () if axes is None or axes.size == 0 else check.ints(axes)
    if not chosen and not noop_with_empty_axes:
        return tuple(range(x.rank))
    return tuple(sorted({check.axis(axis, x.rank) for axis in chosen}))


@type_rule("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceSumSquare")
@type_rule("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def reduce_type(
    check: Checker, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> TensorType:
    dtype = check.dtype(x, among=NUMBERS | {DType.BOOL} if check.op in ("ReduceMax", "ReduceMin") else NUMBERS)
    gone = reduced_axes(check, x, axes, noop_with_empty_axes)
    return TensorType(dtype, [1 if i in gone else dim for i, dim in enumerate(x.shape) if keepdims or i not in gone])


def _on_sizes(op: str, combine: Callable[[Dim, Dim], Dim]) -> None:
    @value_rule(op)
    def rule(check: Checker, x: Value, axes: Value | None = None, **attributes: int) -> Array | None:
        contents = check.contents(x)
        gone = reduced_axes(check, x, axes, attributes["noop_with_empty_axes"])
        if contents is None or x.dtype is not DType.INT64 or contents.size == 0 or len(gone) != x.rank:
            return None
        return np.array(functools.reduce(combine, contents.flat), object)


_on_sizes("ReduceSum", operator.add)
_on_sizes("ReduceProd", operator.mul)
_on_sizes("ReduceMax", dims.maximum)
_on_sizes("ReduceMin", dims.minimum)


def _reduction(op: str, *, real: bool = False) -> Callable[[Callable[[Builder, Value, Ints], Value]], Any]:
    """Enter `function(g, x, axes)`, which keeps the axes. It sees no 16-bit floats, and if `real` no integers."""

    def register(function: Callable[[Builder, Value, Ints], Value]) -> Any:
        @decomposition(op)
        def expand(g: Builder, x: Value, axes: Value | None, *, keepdims: int, noop_with_empty_axes: int) -> Value:
            gone = reduced_axes(g.check, x, axes, noop_with_empty_axes)
            y = function(g, cast(g, x, DType.DOUBLE) if real and x.dtype.is_integer else widen(g, x), gone)
            y = cast(g, y, x.dtype)
            return y if keepdims else reshape(g, y, [dim for i, dim in enumerate(x.shape) if i not in gone])

        return function

    return register


def total(g: Builder, x: Value, axes: Ints) -> Value:
    return g.ReduceSum(x, axes) if axes else x


@_reduction("ReduceMean")
def reduce_mean(g: Builder, x: Value, axes: Ints) -> Value:
    count = dims.product(x.shape[axis] for axis in axes)
    if x.dtype in FLOATS:
        return total(g, x, axes) / count
    return total(g, x if x.dtype.itemsize == 8 else cast(g, x, DType.INT64), axes) / dims.maximum(count, 1)


@_reduction("ReduceSumSquare")
def reduce_sum_square(g: Builder, x: Value, axes: Ints) -> Value:
    return total(g, x * x, axes)


@_reduction("ReduceL1")
def reduce_l1(g: Builder, x: Value, axes: Ints) -> Value:
    return total(g, g.Abs(x), axes)


@_reduction("ReduceL2", real=True)
def reduce_l2(g: Builder, x: Value, axes: Ints) -> Value:
    return g.Sqrt(total(g, x * x, axes)) if axes else g.Abs(x)


@_reduction("ReduceLogSum", real=True)
def reduce_log_sum(g: Builder, x: Value, axes: Ints) -> Value:
    return g.Log(total(g, x, axes))


@_reduction("ReduceLogSumExp", real=True)
def reduce_log_sum_exp(g: Builder, x: Value, axes: Ints) -> Value:
    if not axes:
        return x
    peak = g.ReduceMax(x, axes)
    peak = g.Where(g.Less(g.Abs(peak), INFINITY), peak, 0)  # Subtracting an infinite peak would give NaN.
    return g.Log(total(g, g.Exp(x - peak), axes)) + peak


@type_rule("ArgMax", "ArgMin")
def arg_type(check: Checker, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> TensorType:
    """A NaN wins, in both."""
    check.dtype(x, among=NUMBERS)
    size = x.shape[check.axis(axis, x.rank)]
    others = with_size(x.shape, axis)
    check.require(le(dims.minimum(dims.product(others), 1), size), "axis {} of the shape {} is empty", axis, x.shape)
    return TensorType(DType.INT64, with_size(x.shape, axis, 1) if keepdims else others)


@type_rule("CumSum", "CumProd")
def running_type(check: Checker, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> TensorType:
    check.single(axis)
    check.axis(check.ints(axis)[0], x.rank)
    return TensorType(check.dtype(x, among=NUMBERS), x.shape)


@type_rule("LogCumSumExp")
def log_cum_sum_exp_type(check: Checker, x: Value, *, axis: int = 0) -> TensorType:
    check.axis(axis, x.rank)
    return TensorType(check.dtype(x, among=FLOATS), x.shape)
