"""Native forms of nodes that a session leaves to NumPy."""

from __future__ import annotations

import math

from ferrule.graph import Builder, DType, Node, Value
from ferrule.lowering import COMPUTED
from ferrule.passes import Rewrites
from ferrule_ep_cpu.kernels.float64_matmul import takes_float64_product

without_numpy = Rewrites("without NumPy")

# Three halvings leave a tangent under 0.1, where the series is exact in float64 after this many terms.
_HALVINGS = 3
_SERIES_TERMS = 9


@without_numpy("Cast")
def cast_through_float(g: Builder, node: Node) -> Value | None:
    """An integer that float32 rounds is beyond float16 anyway, so nothing is rounded twice."""
    (x,) = node.operands
    if node.output.dtype is not DType.FLOAT16 or x.dtype not in COMPUTED or x.dtype.is_float:
        return None
    return g.Cast(g.Cast(x, to=DType.FLOAT), to=DType.FLOAT16)


@without_numpy("MatMul")
def sum_of_products(g: Builder, node: Node) -> Value | None:
    """For integers and float64 vectors, which no kernel takes. The nodes fuse, so the products take no memory."""
    a, b = node.operands
    if a.dtype is DType.FLOAT or a.dtype not in COMPUTED or takes_float64_product(node):
        return None
    if b.rank == 1:
        return g.ReduceSum(a * b, [-1], keepdims=False)
    right = b if a.rank == 1 else g.Unsqueeze(b, [-3])
    return g.ReduceSum(g.Unsqueeze(a, [-1]) * right, [-2], keepdims=False)


@without_numpy("Pow")
def power_of_integer_exponent(g: Builder, node: Node) -> Value | None:
    base, exponent = node.operands
    if base.dtype not in (DType.FLOAT, DType.DOUBLE) or exponent.dtype.is_float:
        return None
    return g.Cast(g.Pow(g.Cast(base, to=DType.DOUBLE), g.Cast(exponent, to=DType.DOUBLE)), to=base.dtype)


@without_numpy("Acos", "Asin", "Atan")
def inverse_angle(g: Builder, node: Node) -> Value:
    x = g.Cast(node.operands[0], to=DType.DOUBLE)
    if node.op == "Atan":
        angle = _arctangent(g, x)
    elif node.op == "Asin":
        angle = 2 * _arctangent(g, x / (1 + g.Sqrt((1 - x) * (1 + x))))
    else:
        angle = 2 * _arctangent(g, g.Sqrt((1 - x) / (1 + x)))
    # Only float32 has a native cast to the 16-bit types.
    narrowed = angle if node.output.dtype is DType.DOUBLE else g.Cast(angle, to=DType.FLOAT)
    return g.Cast(narrowed, to=node.output.dtype)


def _arctangent(g: Builder, x: Value) -> Value:
    is_steep = g.Greater(g.Abs(x), 1.0)
    tangent = g.Where(is_steep, 1 / x, x)
    for _ in range(_HALVINGS):
        tangent = tangent / (1 + g.Sqrt(1 + tangent * tangent))
    square = tangent * tangent
    series = square / (2 * _SERIES_TERMS - 1)
    for n in reversed(range(1, _SERIES_TERMS - 1)):
        series = square * (1 / (2 * n + 1) - series)
    angle = 2**_HALVINGS * tangent * (1 - series)
    return g.Where(is_steep, g.Sign(x) * (math.pi / 2) - angle, angle)
