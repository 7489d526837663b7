"""MatMulInteger as a product of 16-bit factors, with its zero points taken out."""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value
from ferrule.lowering.operators import NARROW_PRODUCT
from ferrule.lowering.support import can_lower
from ferrule.ops.common import reshape
from ferrule.passes import Rewrites

wide_products = Rewrites("16-bit products")


def zero_point_of(g: Builder, node: Node, position: int, dtype: DType) -> Value | None:
    """Of the factor at `position`, ready to broadcast. None if it is 0."""
    zero = node.input(2 + position)
    if zero is None or zero.scalar() == 0:
        return None
    shape = () if zero.size == 1 else (*zero.shape, 1) if zero.rank == 1 and position == 0 else zero.shape
    return g.Cast(reshape(g, zero, shape), to=dtype)


def narrow_matmul(g: Builder, a: Value, b: Value) -> Value:
    """Pads the depth to whole 32-bit words."""
    spare = -a.shape[-1] % (4 // a.dtype.itemsize)
    if spare != 0:
        a = g.Pad(a, [0, spare], None, [-1])
        b = g.Pad(b, [0, spare], None, [-2])
    return g.emit(NARROW_PRODUCT, a, b)[0]


@wide_products("MatMulInteger")
def subtract_zero_points(g: Builder, node: Node) -> Value | None:
    """In 16 bits no product saturates, whatever the signs."""
    if not can_lower(node):
        return None
    factors = []
    for position, x in enumerate(node.operands[:2]):
        x = g.Cast(x, to=DType.INT16)
        zero = zero_point_of(g, node, position, DType.INT16)
        factors.append(x if zero is None else x - zero)
    return narrow_matmul(g, *factors)
