"""MatMulInteger on the bytes themselves, with a correction for the zero points."""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value
from ferrule.lowering import can_lower, narrow_matmul, zero_point_of
from ferrule.ops import cast
from ferrule.passes import Rewrites


def as_bytes(g: Builder, x: Value, zero: Value | None, dtype: DType) -> tuple[Value, Value | None]:
    """Codes and their int32 zero point, for the other kind of byte if `dtype` is that. A zero point of 0 is None."""
    if x.dtype is not dtype:  # Flipping the top bit moves codes, and so their zero point, by 128.
        x = g.BitCast(g.BitwiseXor(x, 128 if x.dtype.is_unsigned else -128), to=dtype)
        shift = g.constant(128 if dtype.is_unsigned else -128, DType.INT32)
        zero = shift if zero is None else zero + shift
    return x, None if zero is None or zero.scalar() == 0 else zero


def byte_products(left: DType) -> Rewrites:
    """For a device that multiplies `left` bytes by int8 weights, four at a time."""
    rewrites = Rewrites("8-bit products")

    @rewrites("MatMulInteger")
    def correct_for_zero_points(g: Builder, node: Node) -> Value | None:
        """(a - p)(b - q) = a b - p sum(b) - q sum(a - p)"""
        if not can_lower(node) or node.operands[1].constant is None:
            return None
        a, p = as_bytes(g, node.operands[0], zero_point_of(g, node, 0, DType.INT32), left)
        b, q = as_bytes(g, node.operands[1], zero_point_of(g, node, 1, DType.INT32), DType.INT8)
        y = narrow_matmul(g, a, b)
        if p is not None:
            y = y - p * g.ReduceSum(cast(g, b, DType.INT32), [-2])
        if q is not None:
            rows = g.ReduceSum(cast(g, a, DType.INT32), [-1])
            y = y - q * (rows if p is None else rows - p * a.shape[-1])
        return y

    return rewrites
