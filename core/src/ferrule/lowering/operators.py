"""Operators that exist only between a provider's rewrites and its kernels."""

from __future__ import annotations

from ferrule.graph import Builder, Checker, DType, TensorType, Value, decomposition, type_rule
from ferrule.ops.common import BYTES, INFINITY, Ints
from ferrule.ops.conv import window
from ferrule.ops.linear import product_shape

SOFTMAX_PRODUCT = "ferrule.SoftmaxMatMul"
NARROW_PRODUCT = "ferrule.NarrowMatMul"
NARROW_CONV = "ferrule.NarrowConv"


@type_rule(SOFTMAX_PRODUCT)
def softmax_product_type(
    check: Checker, scores: Value, value: Value, causal_offset: Value | None = None, *, zeroes: str = "none"
) -> TensorType:
    """The second half of attention. See `kernels.Attention` for `zeroes` and `causal_offset`, which is int64."""
    if causal_offset is not None:
        check.broadcasts(causal_offset.shape, (*scores.shape[:-2], 1, 1))
    return TensorType(check.dtype(scores, value), product_shape(check, scores.shape, value.shape))


@decomposition(SOFTMAX_PRODUCT)
def softmax_product(g: Builder, scores: Value, value: Value, causal_offset: Value | None, *, zeroes: str) -> Value:
    weights = g.Softmax(scores)
    if zeroes != "none":
        hidden = g.IsNaN(weights) if zeroes == "nan" else g.Equal(g.ReduceMax(scores, [-1]), -INFINITY)
        weights = g.Where(hidden, 0, weights)
    return weights @ value


@type_rule(NARROW_PRODUCT)
def narrow_product_type(check: Checker, a: Value, b: Value) -> TensorType:
    """Of two matrices of one 16-bit type, or of bytes and int8, summed in 32 bits. A CPU's depth fills whole words."""
    check.dtype(a, among=[DType.INT16, DType.FLOAT16, DType.BFLOAT16, *BYTES])
    check.dtype(b, among=[DType.INT8 if a.dtype in BYTES else a.dtype])
    return TensorType(DType.FLOAT if a.dtype.is_float else DType.INT32, product_shape(check, a.shape, b.shape))


@decomposition(NARROW_PRODUCT)
def narrow_product(g: Builder, a: Value, b: Value) -> Value:
    return g.Cast(a, to=g.results[0].dtype) @ g.Cast(b, to=g.results[0].dtype)


@type_rule(NARROW_CONV)
def narrow_conv_type(
    check: Checker, x: Value, w: Value, *, dilations: Ints, pads: Ints, strides: Ints, group: int = 1
) -> TensorType:
    """Of integers as in `NARROW_PRODUCT`, with a constant weight. The channels fill whole words."""
    check.dtype(w, among=[DType.INT8 if check.dtype(x, among=[DType.INT16, *BYTES]) in BYTES else x.dtype])
    found = window(check, x.shape[2:], w.shape[2:], strides=strides, dilations=dilations, pads=pads)
    return TensorType(DType.INT32, [x.shape[0], w.shape[0], *found.output])
