"""Gathers, scatters and selections."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ferrule.graph import Array, Node
from ferrule_ep_cpu.numpy_ops.table import check_indices, is_float, kernel, wide


@kernel("Gather")
def gather(node: Node, x: Array, indices: Array, *, axis: int) -> Array:
    check_indices(node, indices, x.shape[axis])
    # Indexing reads a strided table in place, where `take` would copy it first.
    index: Any = (*[slice(None)] * (axis % x.ndim), indices, ...)
    return x[index]


def _elements(node: Node, x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    check_indices(node, indices, x.shape[axis])
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


def _tuples(node: Node, x: Array, indices: Array, batch_dims: int) -> tuple[Array, ...]:
    columns = [indices[..., i] for i in range(indices.shape[-1])]
    for column, size in zip(columns, x.shape[batch_dims:], strict=False):
        check_indices(node, column, size)
    # The first index is for an extra leading axis, which gives empty tuples their shape.
    lead = np.zeros(indices.shape[:-1], np.intp)
    return (lead, *np.indices(indices.shape[:-1], sparse=True)[:batch_dims], *columns)


@kernel("GatherElements")
def gather_elements(node: Node, x: Array, indices: Array, *, axis: int) -> Array:
    return x[_elements(node, x, indices, axis)]


@kernel("GatherND")
def gather_nd(node: Node, x: Array, indices: Array, *, batch_dims: int) -> Array:
    return x[None][_tuples(node, x, indices, batch_dims)]


_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter(x: Array, where: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        # Python's integers, since a sum of int64s may not fit.
        exact: Any = np.float64 if is_float(x) else object
        total = x.astype(exact)
        count = np.ones(x.shape, np.int64)
        np.add.at(total, where, updates.astype(exact))
        np.add.at(count, where, 1)
        return total / count if is_float(x) else total // count.astype(object)
    result = x.copy() if reduction == "none" else wide(x).copy()
    if reduction == "none":
        result[where] = updates[()]
    else:
        _COMBINE[reduction].at(result, where, wide(updates))
    return result


@kernel("ScatterElements")
def scatter_elements(node: Node, x: Array, indices: Array, updates: Array, *, axis: int, reduction: str) -> Array:
    return _scatter(x, _elements(node, x, indices, axis), updates, reduction)


@kernel("ScatterND")
def scatter_nd(node: Node, x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    return _scatter(x[None], _tuples(node, x, indices, 0), updates, reduction)[0, ...]


@kernel("TopK")
def top_k(node: Node, x: Array, k: Array, *, axis: int, largest: int, sorted: int) -> tuple[Array, Array]:
    if largest:  # Negating would overflow and misplace NaN; a stable sort from the far end keeps ties in order.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(wide(x), axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(wide(x), axis, kind="stable")
    order = order[(*[slice(None)] * (axis % x.ndim), slice(k.item()))]
    return np.take_along_axis(x, order, axis), order


@kernel("NonZero")
def non_zero(node: Node, x: Array) -> Array:
    return np.argwhere(x).T


@kernel("Compress")
def compress(node: Node, x: Array, condition: Array, *, axis: int | None) -> Array:
    chosen = np.flatnonzero(condition)
    check_indices(node, chosen, x.size if axis is None else x.shape[axis])
    return np.take(x, chosen, axis)


@kernel("Unique")
def unique(node: Node, x: Array, *, axis: int | None, sorted: int) -> tuple[Array, ...]:
    keys = wide(x).ravel()
    if axis is not None:  # Ranks stand in for the elements, since rows of strings cannot be compared.
        ranks = np.moveaxis(np.unique(keys, return_inverse=True)[1].reshape(x.shape), axis, 0)
        keys = np.pad(ranks.reshape(len(ranks), math.prod(ranks.shape[1:])), [(0, 0), (0, 1)])
    _, first, inverse, counts = np.unique(keys, True, True, True, None if axis is None else 0)
    inverse = inverse.ravel()
    if not sorted:
        order = np.argsort(first)
        first = first[order]
        inverse = np.argsort(order)[inverse]
        counts = counts[order]
    return np.take(x, first, axis), first, inverse, counts
