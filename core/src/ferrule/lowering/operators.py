"""Operators that exist only between a provider's rewrites and its kernels."""

from __future__ import annotations

from ferrule.graph import Builder, Checker, Dim, DType, TensorType, Value, decomposition, type_rule
from ferrule.ops.common import INFINITY
from ferrule.ops.linear import product_shape

SOFTMAX_PRODUCT = "ferrule.SoftmaxMatMul"
WIDE_PRODUCT = "ferrule.MatMulInt16"


@type_rule(SOFTMAX_PRODUCT)
def softmax_product_type(
    check: Checker, scores: Value, value: Value, *, zeroes: str = "none", reach: Dim | None = None
) -> TensorType:
    """The second half of attention. See `kernels.Attention` for the attributes."""
    return TensorType(check.dtype(scores, value), product_shape(check, scores.shape, value.shape))


@decomposition(SOFTMAX_PRODUCT)
def softmax_product(g: Builder, scores: Value, value: Value, *, zeroes: str, reach: Dim | None) -> Value:
    weights = g.Softmax(scores)
    if zeroes != "none":
        hidden = g.IsNaN(weights) if zeroes == "nan" else g.Equal(g.ReduceMax(scores, [-1]), -INFINITY)
        weights = g.Where(hidden, 0, weights)
    return weights @ value


@type_rule(WIDE_PRODUCT)
def wide_product_type(check: Checker, a: Value, b: Value) -> TensorType:
    """MatMulInteger once its zero points are subtracted. The depth is even."""
    check.dtype(a, b, among=[DType.INT16])
    return TensorType(DType.INT32, product_shape(check, a.shape, b.shape))


@decomposition(WIDE_PRODUCT)
def wide_product(g: Builder, a: Value, b: Value) -> Value:
    return g.Cast(a, to=DType.INT32) @ g.Cast(b, to=DType.INT32)
