"""Products with weights in bfloat16, on request."""

from __future__ import annotations

from ferrule.graph import Builder, Constant, DType, Node, Value
from ferrule.lowering import can_lower, narrow_matmul
from ferrule.passes import Rewrites

bfloat16_products = Rewrites("bfloat16 products")


@bfloat16_products("MatMul")
def round_factors(g: Builder, node: Node) -> Value | None:
    a, b = node.operands
    is_plain_weight = type(b.constant) is Constant and b.size != 0
    if not can_lower(node) or not is_plain_weight or min(a.rank, b.rank) < 2 or b.shape[-1] == 1:
        return None
    return narrow_matmul(g, g.Cast(a, to=DType.BFLOAT16), g.Cast(b, to=DType.BFLOAT16))
