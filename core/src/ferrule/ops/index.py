"""Operators that move elements to or from places that data decides. Kernels check the indices."""

from __future__ import annotations

import numpy as np

from ferrule.graph import Array, Builder, Checker, DType, Shape, TensorType, Value, dims, le
from ferrule.graph.rules import composite, type_rule, value_rule
from ferrule.ops.common import INDICES, NUMBERS, along, cast, expand, positions, reshape, with_size


@type_rule("Gather")
def gather_type(check: Checker, x: Value, indices: Value, *, axis: int = 0) -> TensorType:
    check.dtype(indices, among=INDICES)
    return TensorType(x.dtype, with_size(x.shape, check.axis(axis, x.rank), *indices.shape))


@value_rule("Gather")
def gather_value(check: Checker, x: Value, indices: Value, *, axis: int) -> Array | None:
    contents = check.contents(x)
    if contents is None or indices.constant is None:
        return None
    chosen = indices.constant.read()
    size = contents.shape[axis]
    return np.take(contents, chosen, axis) if ((-size <= chosen) & (chosen < size)).all() else None


def _check_elements(check: Checker, x: Value, indices: Value, axis: int) -> None:
    check.dtype(indices, among=INDICES)
    axis = check.axis(axis, x.rank)
    for i, dim in enumerate(check.rank(indices, x.rank)):
        if i != axis:
            check.require(le(dim, x.shape[i]), "indices of shape {} reach outside the shape {}", indices.shape, x.shape)


@type_rule("GatherElements")
def gather_elements_type(check: Checker, x: Value, indices: Value, *, axis: int = 0) -> TensorType:
    _check_elements(check, x, indices, axis)
    return TensorType(x.dtype, indices.shape)


def _addressed(check: Checker, x: Value, indices: Value, batch_dims: int) -> Shape:
    """The shape of what the index tuples address."""
    check.dtype(indices, among=INDICES)
    if not 0 <= batch_dims < indices.rank:
        check.fail(f"the indices have rank {indices.rank}, which must exceed batch_dims ({batch_dims})")
    depth = batch_dims + check.concrete(indices.shape[-1])
    check.require(le(depth, x.rank), "the indices address {} axes of the shape {}", depth, x.shape)
    for a, b in zip(x.shape[:batch_dims], indices.shape, strict=False):
        check.equal(a, b, "the shapes {} and {} differ in their batch axes", x.shape, indices.shape)
    return indices.shape[:-1] + x.shape[depth:]


@type_rule("GatherND")
def gather_nd_type(check: Checker, x: Value, indices: Value, *, batch_dims: int = 0) -> TensorType:
    return TensorType(x.dtype, _addressed(check, x, indices, batch_dims))


def _scattered(check: Checker, x: Value, updates: Value, reduction: str) -> TensorType:
    check.choice("reduction", reduction, "none", "add", "mul", "max", "min", "mean")
    among = None if reduction == "none" else NUMBERS if reduction == "mean" else NUMBERS | {DType.BOOL}
    return TensorType(check.dtype(x, updates, among=among), x.shape)


@type_rule("ScatterElements")
def scatter_elements_type(
    check: Checker, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> TensorType:
    _check_elements(check, x, indices, axis)
    check.shape(updates, *indices.shape)
    return _scattered(check, x, updates, reduction)


@type_rule("ScatterND")
def scatter_nd_type(check: Checker, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> TensorType:
    check.shape(updates, *_addressed(check, x, indices, 0))
    return _scattered(check, x, updates, reduction)


@type_rule("TopK")
def top_k_type(
    check: Checker, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[TensorType, TensorType]:
    """Ties go to the lower index, and NaN counts as the largest value."""
    check.single(k)
    (count,) = check.dims(k)
    size = x.shape[check.axis(axis, x.rank)]
    for condition in (le(0, count), le(count, size)):
        check.require(condition, "k is {}, but the axis has {} elements", count, size)
    shape = with_size(x.shape, axis, count)
    return TensorType(check.dtype(x, among=NUMBERS), shape), TensorType(DType.INT64, shape)


@type_rule("NonZero")
def non_zero_type(check: Checker, x: Value) -> TensorType:
    return TensorType(DType.INT64, [x.rank, check.unknown()])


@type_rule("Compress")
def compress_type(check: Checker, x: Value, condition: Value, *, axis: int | None = None) -> TensorType:
    check.dtype(condition, among=[DType.BOOL])
    check.rank(condition, 1)
    count = check.unknown()
    return TensorType(x.dtype, [count] if axis is None else with_size(x.shape, check.axis(axis, x.rank), count))


@type_rule("Unique")
def unique_type(check: Checker, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[TensorType]:
    count = check.unknown()
    shape = [count] if axis is None else with_size(x.shape, check.axis(axis, x.rank), count)
    lengths = (count, x.size if axis is None else x.shape[axis], count)
    return [TensorType(x.dtype, shape), *(TensorType(DType.INT64, [n]) for n in lengths)]


@composite("OneHot")
def one_hot(g: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    g.check.single(depth)
    g.check.shape(values, 2)
    count = g.check.dims(depth)[0] if depth.dtype.is_integer else int(g.check.array(depth).reshape(()))
    g.check.require(le(0, count), "the depth is {}, but must not be negative", count)
    axis = g.check.axis(axis, indices.rank + 1)
    shape = indices.shape
    chosen = reshape(g, cast(g, indices, DType.INT64), [*shape[:axis], 1, *shape[axis:]])
    hit = g.Equal(g.Where(g.Less(chosen, 0), chosen + count, chosen), positions(g, count, axis, chosen.rank))
    return g.Where(hit, g.Gather(values, 1), g.Gather(values, 0))


@composite("ReverseSequence")
def reverse_sequence(g: Builder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    g.check.choice("(batch_axis, time_axis)", (batch_axis, time_axis), (0, 1), (1, 0))
    g.check.shape(lengths, x.shape[g.check.axis(batch_axis, x.rank)])
    time = positions(g, x.shape[time_axis], time_axis, x.rank)
    ends = along(g, cast(g, lengths, DType.INT64), batch_axis, x.rank)
    source = g.Where(g.Less(time, ends), ends - 1 - time, time)
    return g.GatherElements(x, expand(g, source, x.shape), axis=time_axis)


@composite("TensorScatter")
def tensor_scatter(
    g: Builder, cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    g.check.choice("mode", mode, "linear", "circular")
    axis = g.check.axis(axis, cache.rank)
    if axis == 0:
        g.check.fail("axis 0 is the batch axis, and cannot be the sequence axis too")
    length = g.check.rank(update, cache.rank)[axis]
    g.check.shape(update, *with_size(cache.shape, axis, length))
    target = positions(g, length, axis, cache.rank)
    if write_indices is not None:
        g.check.shape(write_indices, cache.shape[0])
        target = target + along(g, write_indices, 0, cache.rank)
    if mode == "circular":
        target = g.Mod(target, dims.maximum(cache.shape[axis], 1))
    return g.ScatterElements(cache, expand(g, target, update.shape), update, axis=axis)
