"""Quantization, and operators on quantized tensors."""

from __future__ import annotations

from typing import Any

from ferrule.graph import Builder, Checker, DType, TensorType, Value, dims
from ferrule.graph.rules import composite, decomposition, type_rule
from ferrule.ops.common import (
    BYTES,
    FLOATS,
    HALVES,
    Ints,
    along,
    cast,
    integer_range,
    move_axis,
    positions,
    reshape,
    section,
    transpose,
    widen,
    with_size,
)
from ferrule.ops.conv import Window, check_filter, window
from ferrule.ops.shape import repeat

_QUANTIZED = frozenset(d for d in DType if (d.is_integer and d.itemsize <= 4) or (d.is_float and d.itemsize == 1))
_SCALES = FLOATS | {DType.FLOAT8E8M0, DType.INT32}


def _check_factors(check: Checker, x: Value, scale: Value, zero: Value | None, axis: int, block_size: int) -> None:
    check.dtype(scale, among=_SCALES)
    if block_size < 0:
        check.fail(f"block_size is {block_size}, but must not be negative")
    for factor in filter(None, (scale, zero)):
        if factor.size == 1:
            continue
        if block_size:
            blocks = dims.ceildiv(x.shape[check.axis(axis, x.rank)], block_size)
            check.shape(factor, *with_size(x.shape, axis, blocks))
        elif not (-x.rank <= axis < x.rank and check.assume_equal(check.rank(factor, 1)[0], x.shape[axis])):
            problem = "'{}' has the shape {}, but must have one element, or one for each index of axis {} of {}"
            check.equal(factor.size, 1, problem, factor.name, factor.shape, axis, x.shape)


def spread(g: Builder, factor: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, shaped to broadcast against `x`."""
    if g.graph.constraints.resolve(factor.size) == 1:
        return reshape(g, factor, [])
    if block_size:
        return section(g, repeat(g, factor, axis, block_size), axis, 0, x.shape[axis])
    return along(g, factor, axis, x.rank)


@type_rule("QuantizeLinear")
def quantize_type(
    check: Checker,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> TensorType:
    check.dtype(x, among=FLOATS | {DType.INT32})
    check.choice("precision", precision, 0, *FLOATS)
    _check_factors(check, x, scale, zero_point, axis, block_size)
    dtype = check.element_type(output_dtype or (DType.UINT8 if zero_point is None else zero_point.dtype))
    if dtype not in _QUANTIZED or (zero_point is not None and zero_point.dtype != dtype):
        check.fail(f"it cannot quantize to {dtype}" + (f" with a {zero_point.dtype} zero point" if zero_point else ""))
    return TensorType(dtype, x.shape)


@decomposition("QuantizeLinear")
def quantize(
    g: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
    precision: int,
    saturate: int,
) -> Value:
    dtype = DType(output_dtype or (DType.UINT8 if zero_point is None else zero_point.dtype))
    real = DType(precision or (scale.dtype if scale.dtype in FLOATS else DType.FLOAT))
    y = widen(g, cast(g, x, real) / spread(g, cast(g, scale, real), x, axis, block_size))
    if dtype.is_integer:
        y = g.Round(cast(g, y, DType.DOUBLE) if dtype.itemsize == 4 else y)
    if zero_point is not None and zero_point.scalar() != 0:
        y = y + spread(g, cast(g, zero_point, y.dtype), x, axis, block_size)
    if dtype.is_float:
        return g.Cast(y, to=dtype, saturate=saturate)
    low, high = integer_range(dtype)
    return g.Cast(g.Where(g.Less(low, y), g.Min(y, high), low), to=dtype)  # NaN becomes the lowest code.


@type_rule("DequantizeLinear")
def dequantize_type(
    check: Checker,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> TensorType:
    check.dtype(x, zero_point, among=_QUANTIZED)
    check.choice("output_dtype", output_dtype, 0, *FLOATS)
    _check_factors(check, x, scale, zero_point, axis, block_size)
    return TensorType(_dequantized(scale, output_dtype), x.shape)


def _dequantized(scale: Value, output_dtype: int) -> DType:
    return DType(output_dtype or (scale.dtype if scale.dtype in FLOATS else DType.FLOAT))


@decomposition("DequantizeLinear")
def dequantize(
    g: Builder, x: Value, scale: Value, zero_point: Value | None, *, axis: int, block_size: int, output_dtype: int
) -> Value:
    dtype = _dequantized(scale, output_dtype)
    real = DType.FLOAT if dtype in HALVES else dtype
    y = cast(g, x, real)
    if zero_point is not None and zero_point.scalar() != 0:
        y = y - spread(g, cast(g, zero_point, real), x, axis, block_size)
    return cast(g, y * spread(g, cast(g, scale, real), x, axis, block_size), dtype)


@composite("DynamicQuantizeLinear")
def dynamic_quantize(g: Builder, x: Value) -> list[Value]:
    g.check.dtype(x, among=[DType.FLOAT])
    low = g.Min(g.ReduceMin(x, keepdims=0), 0)
    high = g.Max(g.ReduceMax(x, keepdims=0), 0)
    scale = g.Where(g.Equal(low, high), 1, (high - low) / 255)
    zero_point = g.QuantizeLinear(-low, scale)
    return [g.QuantizeLinear(x, scale, zero_point), scale, zero_point]


def scaled_product(
    g: Builder, a: Value, a_scale: Value, a_zero: Value | None, b: Value, b_scale: Value, b_zero: Value | None
) -> Value:
    """The product of two quantized matrices, in float32. A vector of scales is for `a`'s rows or `b`'s columns."""
    rows, columns = (cast(g, reshape(g, s, []) if s.size == 1 else s, DType.FLOAT) for s in (a_scale, b_scale))
    rows = along(g, rows, 0, 2) if rows.rank == 1 else rows
    if a.dtype.is_float:
        a, b = (
            cast(g, x, DType.FLOAT) - (0 if zero is None else reshape(g, cast(g, zero, DType.FLOAT), scale.shape))
            for x, zero, scale in ((a, a_zero, rows), (b, b_zero, columns))
        )
        return (a @ b) * (rows * columns)
    return cast(g, g.MatMulInteger(a, b, a_zero, b_zero), DType.FLOAT) * (rows * columns)


@composite("QLinearMatMul")
def qlinear_matmul(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    y = scaled_product(g, a, a_scale, a_zero_point, b, b_scale, b_zero_point)
    return g.QuantizeLinear(y, cast(g, y_scale, DType.FLOAT), y_zero_point, axis=-2)


@composite("ConvInteger")
def conv_integer(
    g: Builder,
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    check = g.check
    check.dtype(x, x_zero_point, among=BYTES)
    check.dtype(w, w_zero_point, among=BYTES)
    if x_zero_point is not None:
        check.single(x_zero_point)
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    channels = check_filter(check, x, w, None, kernel_shape, group, transposed=False)
    depth = dims.product(w.shape[1:])
    if group > 1:
        is_exact = isinstance(depth, int) and depth * 255 * 255 <= 2**24
        one = g.constant(1, DType.FLOAT if is_exact else DType.DOUBLE)
        x = g.DequantizeLinear(x, one, x_zero_point)
        w = g.DequantizeLinear(w, one, w_zero_point, axis=0)
        return cast(g, g.Round(g.Conv(x, w, group=group, **geometry)), DType.INT32)
    found = window(check, x.shape[2:], w.shape[2:], **geometry)
    rows = reshape(g, _patches(g, x, found, x_zero_point), [x.shape[0], dims.product(found.output), depth])
    matrix = reshape(g, transpose(g, w, *range(2, w.rank), 1, 0), [depth, channels])
    y = g.MatMulInteger(rows, matrix, x_zero_point, w_zero_point)
    return move_axis(g, reshape(g, y, [x.shape[0], *found.output, channels]), -1, 1)


def _patches(g: Builder, x: Value, found: Window, fill: Value | None) -> Value:
    """What each window covers: [batch, outputs..., taps..., channel]."""
    count = len(found.kernel)
    padded = g.Pad(move_axis(g, x, 1, -1), [0, *found.pads_begin, 0, 0, *found.pads_end, 0], fill)
    if set(found.kernel) == set(found.strides) == {1}:
        return padded
    place = g.constant(0)
    for i, stride in enumerate(dims.strides(padded.shape[1:-1])):
        output = positions(g, found.output[i], i, 2 * count)
        tap = positions(g, found.kernel[i], count + i, 2 * count)
        place = place + (output * found.strides[i] + tap * found.dilations[i]) * stride
    return g.Gather(reshape(g, padded, [x.shape[0], dims.product(padded.shape[1:-1]), x.shape[1]]), place, axis=1)


@composite("QLinearConv")
def qlinear_conv(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    **geometry: Any,
) -> Value:
    y = g.ConvInteger(x, w, x_zero_point, w_zero_point, **geometry)
    if bias is not None:
        g.check.shape(bias, y.shape[1])
        y = y + along(g, bias, 1, y.rank)
    factor = reshape(g, x_scale, []) * spread(g, w_scale, y, 1) / reshape(g, y_scale, [])
    return g.QuantizeLinear(cast(g, y, DType.FLOAT) * factor, 1.0, y_zero_point)
