"""Meanings of older opsets that depend on types or ranks, which the importer does not know yet.

`formats/upgrades` gives a node one of these names. Each becomes today's operators as soon as it is typed.
"""

from __future__ import annotations

import math

from ferrule.graph import Builder, Dim, DType, Value, dims
from ferrule.graph.rules import composite
from ferrule.ops.common import Ints, along, cast, integer_range, reshape, widen
from ferrule.ops.norm import moments
from ferrule.ops.shape import repeat

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")


@composite("ferrule.BroadcastFromAxis", inline=True)
def broadcast_from_axis(g: Builder, a: Value, b: Value, *, op: str, axis: int) -> Value:
    """Before opset 7, the axes of `b` lie along those of `a` from `axis` on. Caffe2's -1 lines up the last axes."""
    g.check.choice("op", op, *_BROADCASTING)
    trailing = 0 if axis == -1 else a.rank - (axis + a.rank if axis < 0 else axis) - b.rank
    if not 0 <= trailing <= a.rank - b.rank:  # Only a single element may lie anywhere.
        g.check.equal(b.size, 1, "the shape {} does not fit into {} from axis {}", b.shape, a.shape, axis)
        trailing = 0
    b = reshape(g, b, [*b.shape, *[1] * trailing])
    return g.emit(op, a, b)[0]


@composite("ferrule.PReluPerChannel", inline=True)
def prelu_per_channel(g: Builder, x: Value, slope: Value) -> Value:
    """Before opset 7, a vector has one slope for each channel."""
    if slope.rank == 1 and x.rank > 2:
        slope = along(g, slope, 1, x.rank)
    return g.PRelu(x, slope)


@composite("ferrule.ClipByAttributes", inline=True)
def clip_by_attributes(g: Builder, x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    """Clip before opset 11."""
    lowest, highest = integer_range(x.dtype) if x.dtype.is_integer else (-math.inf, math.inf)
    low = None if min is None or min <= lowest else g.constant(min, x.dtype)
    high = None if max is None or max >= highest else g.constant(max, x.dtype)
    return g.Clip(x, low, high)


@composite("ferrule.PadByAttributes", inline=True)
def pad_by_attributes(g: Builder, x: Value, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Value:
    """Pad before opset 11."""
    return g.Pad(x, pads, g.constant(value, x.dtype), mode=mode)


@composite("ferrule.OverTrailingAxes", inline=True)
def over_trailing_axes(g: Builder, x: Value, *, op: str, axis: int = 1) -> Value:
    """Before opset 13, Softmax and its siblings work on all the axes from `axis` on."""
    g.check.choice("op", op, "Softmax", "LogSoftmax", "Hardmax")
    axis = g.check.axis(axis, x.rank)
    rows = reshape(g, x, [*x.shape[:axis], dims.product(x.shape[axis:])])
    return reshape(g, g.emit(op, rows, axis=axis)[0], x.shape)


def _whole_numbers(g: Builder, x: Value) -> list[Dim]:
    """The first opset gave counts the type of the data, which is a float."""
    if x.dtype.is_integer:
        return list(g.check.dims(x))
    numbers = g.check.array(x).reshape(-1).tolist()
    if not all(float(number).is_integer() for number in numbers):
        g.check.fail(f"'{x.name}' holds {numbers}, but must hold whole numbers")
    return [int(number) for number in numbers]


@composite("ferrule.TileOneAxis", inline=True)
def tile_one_axis(g: Builder, x: Value, tiles: Value, axis: Value) -> Value:
    """Tile before opset 6."""
    g.check.single(tiles)
    g.check.single(axis)
    repeats: list[Dim] = [1] * x.rank
    index = g.check.concrete(_whole_numbers(g, axis)[0])
    repeats[g.check.axis(index, x.rank)] = _whole_numbers(g, tiles)[0]
    return g.Tile(x, repeats)


@composite("ferrule.SplitByNumbers", inline=True)
def split_by_numbers(g: Builder, x: Value, split: Value | None = None, *, axis: int = 0) -> list[Value]:
    """Split in opset 1."""
    return g.emit("Split", x, split and _whole_numbers(g, split), axis=axis, outputs=g.check.output_count)


@composite("ferrule.OneHotFromZero", inline=True)
def one_hot_from_zero(g: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """Before opset 11, a negative index turns nothing on."""
    whole = cast(g, indices, DType.INT64)
    past_the_end = reshape(g, cast(g, depth, DType.INT64), [])
    return g.OneHot(g.Where(g.Less(whole, 0), past_the_end, whole), depth, values, axis=axis)


@composite("ferrule.CastInfinityToNaN", inline=True)
def cast_infinity_to_nan(g: Builder, x: Value, *, to: int, saturate: int = 1) -> Value:
    """Before opset 24, infinity does not saturate in the FNUZ types."""
    if x.dtype.is_float:
        wide = x if x.dtype is DType.DOUBLE else cast(g, x, DType.FLOAT)
        x = g.Where(g.IsInf(wide), math.nan, wide)
    return g.Cast(x, to=to, saturate=saturate)


@composite("ferrule.DropoutWithNumericMask", inline=True)
def dropout_with_numeric_mask(
    g: Builder, x: Value, ratio: Value | None = None, training_mode: Value | None = None
) -> list[Value]:
    """Before opset 10, the mask has the type of the data."""
    y, mask = g.emit("Dropout", x, ratio, training_mode, outputs=2)
    return [y, cast(g, mask, x.dtype)]


@composite("ferrule.BatchNormWithSavedStatistics", inline=True)
def batch_norm_with_saved_statistics(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    """Before opset 14, the last two results are the mean and the variance that the batch was normalised by.

    Before opset 9, `spatial=0` gives each activation its own statistics. MXNet wrote it on ordinary nodes too.
    """
    rows = x
    if not spatial and x.rank > 2 and not g.check.assume_equal(scale.size, x.shape[1]):
        rows = reshape(g, x, [x.shape[0], dims.product(x.shape[1:])])
    vectors = [reshape(g, vector, [vector.size]) for vector in (scale, bias, mean, variance)]
    if not training_mode:
        y = g.BatchNormalization(rows, *vectors, epsilon=epsilon)
        return [reshape(g, y, x.shape), mean, variance, mean, variance]
    settings = {"epsilon": epsilon, "momentum": momentum, "training_mode": 1}
    y, *running = g.emit("BatchNormalization", rows, *vectors, outputs=3, **settings)
    batch_mean, _, batch_variance = moments(g, widen(g, rows), tuple(axis for axis in range(rows.rank) if axis != 1))
    statistics = [*running, batch_mean, batch_variance]
    return [reshape(g, y, x.shape), *(reshape(g, cast(g, found, mean.dtype), mean.shape) for found in statistics)]


@composite("ferrule.GroupNormPerGroup", inline=True)
def group_norm_per_group(
    g: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Before opset 21, `scale` and `bias` have an element for each group. Some exporters wrote one for each channel."""
    g.check.positive(num_groups=num_groups)
    if g.check.assume_equal(g.check.rank(scale, 1)[0], num_groups):
        width = g.check.quotient(x.shape[g.check.axis(1, x.rank)], num_groups, "the number of channels")
        scale = repeat(g, scale, 0, width)
        bias = repeat(g, bias, 0, width)
    return g.GroupNormalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@composite("ferrule.MeanVarianceNormByFlags", inline=True)
def mean_variance_norm_by_flags(
    g: Builder, x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """The experimental MeanVarianceNormalization, before opset 9."""
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    g.check.rank(x, 4)
    if normalize_variance:
        return g.MeanVarianceNormalization(x, axes=axes)
    return cast(g, moments(g, widen(g, x), axes)[1], x.dtype)
