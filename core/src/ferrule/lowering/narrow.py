"""Products of 8-bit and 16-bit factors: MatMulInteger with its zero points taken out, and bfloat16 on request."""

from __future__ import annotations

from ferrule.graph import Builder, Constant, DType, Node, Value
from ferrule.lowering.operators import NARROW_PRODUCT
from ferrule.lowering.support import can_lower
from ferrule.ops.common import cast, reshape
from ferrule.passes import Rewrites

wide_products = Rewrites("16-bit products")
bfloat16_products = Rewrites("bfloat16 products")


def _zero_point(g: Builder, node: Node, position: int, dtype: DType) -> Value | None:
    zero = node.input(2 + position)
    if zero is None or zero.scalar() == 0:
        return None
    shape = () if zero.size == 1 else (*zero.shape, 1) if zero.rank == 1 and position == 0 else zero.shape
    return g.Cast(reshape(g, zero, shape), to=dtype)


def _multiply(g: Builder, a: Value, b: Value) -> Value:
    spare = -a.shape[-1] % (4 // a.dtype.itemsize)
    if spare != 0:
        a, b = g.Pad(a, [0, spare], None, [-1]), g.Pad(b, [0, spare], None, [-2])
    return g.emit(NARROW_PRODUCT, a, b)[0]


@wide_products("MatMulInteger")
def subtract_zero_points(g: Builder, node: Node) -> Value | None:
    """In 16 bits no product saturates, whatever the signs."""
    if not can_lower(node):
        return None
    factors = []
    for position, x in enumerate(node.operands[:2]):
        x, zero = g.Cast(x, to=DType.INT16), _zero_point(g, node, position, DType.INT16)
        factors.append(x if zero is None else x - zero)
    return _multiply(g, *factors)


@bfloat16_products("MatMul")
def round_factors(g: Builder, node: Node) -> Value | None:
    a, b = node.operands
    is_plain_weight = type(b.constant) is Constant and b.size != 0
    if not can_lower(node) or not is_plain_weight or min(a.rank, b.rank) < 2 or b.shape[-1] == 1:
        return None
    return _multiply(g, g.Cast(a, to=DType.BFLOAT16), g.Cast(b, to=DType.BFLOAT16))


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
        a, p = as_bytes(g, node.operands[0], _zero_point(g, node, 0, DType.INT32), left)
        b, q = as_bytes(g, node.operands[1], _zero_point(g, node, 1, DType.INT32), DType.INT8)
        y = _multiply(g, a, b)
        if p is not None:
            y = y - p * g.ReduceSum(cast(g, b, DType.INT32), [-2])
        if q is not None:
            rows = g.ReduceSum(cast(g, a, DType.INT32), [-1])
            y = y - q * (rows if p is None else rows - p * a.shape[-1])
        return y

    return rewrites
