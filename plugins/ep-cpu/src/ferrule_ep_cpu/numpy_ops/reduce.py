"""Reductions and running totals."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.graph import Array, Node
from ferrule_ep_cpu.numpy_ops.table import extreme, is_float, kernel, wide


def _axes(x: Array, axes: Array | None, noop_with_empty_axes: int) -> tuple[int, ...] | None:
    if axes is None or axes.size == 0:
        return () if noop_with_empty_axes else None
    return tuple({axis % x.ndim for axis in axes.ravel().tolist()})


@kernel("ReduceSum", "ReduceProd")
def total(node: Node, x: Array, axes: Array | None = None, *, keepdims: int, noop_with_empty_axes: int) -> Array:
    combine: Any = np.add if node.op == "ReduceSum" else np.multiply
    # NumPy sums pairwise only along a contiguous axis, so float32 would lose digits along the others.
    dtype = np.float64 if is_float(x) else x.dtype
    return combine.reduce(wide(x), _axes(x, axes, noop_with_empty_axes), dtype, keepdims=bool(keepdims))


@kernel("ReduceMax", "ReduceMin")
def extremum(node: Node, x: Array, axes: Array | None = None, *, keepdims: int, noop_with_empty_axes: int) -> Array:
    is_min = node.op == "ReduceMin"
    combine: Any = np.minimum if is_min else np.maximum
    return combine.reduce(
        wide(x), _axes(x, axes, noop_with_empty_axes), keepdims=bool(keepdims), initial=extreme(x.dtype, largest=is_min)
    )


@kernel("ArgMax", "ArgMin")
def arg_extremum(node: Node, x: Array, *, axis: int, keepdims: int, select_last_index: int) -> Array:
    if x.size == 0:
        return np.zeros(x.shape, np.int64).sum(axis, keepdims=bool(keepdims))
    find = np.argmax if node.op == "ArgMax" else np.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(np.flip(wide(x), axis), axis, keepdims=bool(keepdims))
    return find(wide(x), axis, keepdims=bool(keepdims))


@kernel("CumSum", "CumProd")
def running(node: Node, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    combine = np.add if node.op == "CumSum" else np.multiply
    rows = np.moveaxis(wide(x), axis.item(), 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.full_like(rows[:1], combine.identity), rows[:-1]])
    totals = combine.accumulate(rows, 0, np.float64 if is_float(x) else x.dtype)
    return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis.item())


@kernel("LogCumSumExp")
def log_cum_sum_exp(node: Node, x: Array, *, axis: int) -> Array:
    return np.logaddexp.accumulate(x.astype(np.float64), axis)
