"""Gathers and scatters. A gather's gradient is sparse, so an embedding's costs only the rows that were read."""

from __future__ import annotations

from typing import Any

from ferrule.graph import Builder, DType, Value
from ferrule.ops import cast, expand, full, move_axis, positions, reshape, with_size
from ferrule_ep_training.gradients.rules import Gradient, Sparse, equivalent, gradient


@gradient("Gather")
def gather(g: Builder, dy: Value, y: Value, x: Value, indices: Value, *, axis: int) -> Sparse:
    axis %= x.rank
    rows = move_axis(g, reshape(g, dy, with_size(x.shape, axis, indices.size)), axis, 0)
    where = reshape(g, cast(g, indices, DType.INT64), [indices.size, 1])
    return lambda total: move_axis(g, g.ScatterND(move_axis(g, total, axis, 0), where, rows, reduction="add"), 0, axis)


@gradient("GatherElements")
def gather_elements(g: Builder, dy: Value, y: Value, x: Value, indices: Value, *, axis: int) -> Sparse:
    return lambda total: g.ScatterElements(total, indices, dy, axis=axis, reduction="add")


@gradient("GatherND")
def gather_nd(g: Builder, dy: Value, y: Value, x: Value, indices: Value, *, batch_dims: int) -> Sparse:
    column = with_size(indices.shape, -1, 1)
    batch = [expand(g, positions(g, x.shape[axis], axis, indices.rank), column) for axis in range(batch_dims)]
    where = g.Concat(*batch, cast(g, indices, DType.INT64), axis=-1) if batch else indices
    return lambda total: g.ScatterND(total, where, dy, reduction="add")


@gradient("ScatterElements", "ScatterND")
def scatter(
    g: Builder, dy: Value, y: Value, x: Value, indices: Value, updates: Value, *, reduction: str, **axis: Any
) -> list[Gradient]:
    put, take = (g.ScatterElements, g.GatherElements) if axis else (g.ScatterND, g.GatherND)
    if reduction == "add":
        return [dy, None, take(dy, indices, **axis)]
    if reduction == "none":
        return [put(dy, indices, full(g, updates.shape, 0, dy.dtype), **axis), None, take(dy, indices, **axis)]
    if reduction == "mul":
        return [put(dy, indices, updates, reduction="mul", **axis), None, _by_factor(g, dy, x, indices, updates, axis)]
    if reduction not in ("max", "min"):
        return NotImplemented
    kept = cast(g, g.Equal(x, y), y.dtype)
    won = cast(g, g.Equal(updates, take(y, indices, **axis)), y.dtype)
    share = dy / put(kept, indices, won, reduction="add", **axis)
    return [share * kept, None, take(share, indices, **axis) * won]


def _by_factor(g: Builder, dy: Value, x: Value, indices: Value, updates: Value, axis: dict[str, Any]) -> Value:
    """The product of the other factors at each update's place, also where some are zero."""
    put, take = (g.ScatterElements, g.GatherElements) if axis else (g.ScatterND, g.GatherND)
    is_zero = cast(g, g.Equal(updates, 0), x.dtype)
    zeros = take(put(full(g, x.shape, 0, x.dtype), indices, is_zero, reduction="add", **axis), indices, **axis)
    product = take(dy * put(x, indices, updates + is_zero, reduction="mul", **axis), indices, **axis)
    return g.Where(g.Equal(zeros, is_zero), product / (updates + is_zero), 0)


@equivalent("TopK")
def top_k(g: Builder, x: Value, k: Value, *, axis: int, **order: int) -> Value:
    return g.GatherElements(x, g.emit("TopK", x, k, axis=axis, outputs=2, **order)[1], axis=axis)
