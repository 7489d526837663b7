"""Experimental operators that ONNX has removed, and that files from before 2020 still hold."""

from __future__ import annotations

import numpy as np

from ferrule.graph import Builder, Dim, DType, Value, le
from ferrule.graph.rules import composite
from ferrule.ops.common import FLOATS, Floats, Ints, along, cast, full, reshape, widen
from ferrule.ops.shape import sizes


def _real(g: Builder, x: Value) -> Value:
    g.check.dtype(x, among=FLOATS)
    return widen(g, x)


@composite("Affine", inline=True)
def affine(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return cast(g, _real(g, x) * alpha + beta, x.dtype)


@composite("Scale", inline=True)
def scale_(g: Builder, x: Value, *, scale: float = 1.0) -> Value:
    return cast(g, _real(g, x) * scale, x.dtype)


@composite("ScaledTanh", inline=True)
def scaled_tanh(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return cast(g, g.Tanh(_real(g, x) * beta) * alpha, x.dtype)


@composite("ParametricSoftplus", inline=True)
def parametric_softplus(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return cast(g, g.Softplus(_real(g, x) * beta) * alpha, x.dtype)


@composite("ImageScaler", inline=True)
def image_scaler(g: Builder, x: Value, *, scale: float = 1.0, bias: Floats = ()) -> Value:
    channels = g.check.rank(x, 4)[1]
    y = _real(g, x) * scale
    if bias:
        g.check.equal(channels, len(bias), "the input has {} channels, but 'bias' has {}", channels, len(bias))
        y = y + along(g, g.constant(np.array(bias), y.dtype), 1, 4)
    return cast(g, y, x.dtype)


@composite("Crop", inline=True)
def crop(g: Builder, x: Value, *, border: Ints = (0, 0, 0, 0), scale: Ints = ()) -> Value:
    """`border` is left, top, right, bottom. `scale`, a height and a width, replaces the last two."""
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        g.check.fail("'border' must hold four sizes, and 'scale' two or none")
    left, top, right, bottom = border
    height, width = g.check.rank(x, 4)[2:]
    starts = [top, left]
    ends: list[Dim] = [top + scale[0], left + scale[1]] if scale else [height - bottom, width - right]
    for start, end, size in zip(starts, ends, (height, width), strict=True):
        for condition in (le(start, end), le(end, size)):
            g.check.require(condition, "the crop from {} to {} is not inside the shape {}", starts, ends, x.shape)
    return g.Slice(x, starts, ends, [2, 3])


@composite("DynamicSlice", inline=True)
def dynamic_slice(g: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return g.Slice(x, starts, ends, axes)


def _shape_to_fill(g: Builder, x: Value | None, shape: Ints, extra_shape: Ints, input_as_shape: int) -> list[Dim]:
    if x is None:
        if extra_shape or input_as_shape:
            g.check.fail("'extra_shape' and 'input_as_shape' need an input")
        return list(shape)
    if shape:
        g.check.fail("it has both an input and the attribute 'shape'")
    return [*(sizes(g.check, x) if input_as_shape else x.shape), *extra_shape]


@composite("ConstantFill", inline=True)
def constant_fill(
    g: Builder,
    x: Value | None = None,
    *,
    dtype: int = 1,
    extra_shape: Ints = (),
    input_as_shape: int = 0,
    shape: Ints = (),
    value: float = 0.0,
) -> Value:
    return full(g, _shape_to_fill(g, x, shape, extra_shape, input_as_shape), value, g.check.element_type(dtype))


@composite("GivenTensorFill", inline=True)
def given_tensor_fill(
    g: Builder,
    x: Value | None = None,
    *,
    values: Floats,
    extra_shape: Ints = (),
    input_as_shape: int = 0,
    shape: Ints = (),
) -> Value:
    return reshape(g, g.constant(values, DType.FLOAT), _shape_to_fill(g, x, shape, extra_shape, input_as_shape))
