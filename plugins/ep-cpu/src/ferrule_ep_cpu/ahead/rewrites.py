"""Native forms of nodes that a session leaves to NumPy."""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value
from ferrule.lowering import COMPUTED
from ferrule.passes import Rewrites

without_numpy = Rewrites("without NumPy")


@without_numpy("Cast")
def cast_through_float(g: Builder, node: Node) -> Value | None:
    """An integer that float32 rounds is beyond float16 anyway, so nothing is rounded twice."""
    (x,) = node.operands
    if node.output.dtype is not DType.FLOAT16 or x.dtype not in COMPUTED or x.dtype.is_float:
        return None
    return g.Cast(g.Cast(x, to=DType.FLOAT), to=DType.FLOAT16)


@without_numpy("MatMul")
def sum_of_products(g: Builder, node: Node) -> Value | None:
    """For float64 and integers, which the matrix kernel lacks. The two nodes fuse, so the products take no memory."""
    a, b = node.operands
    if a.dtype is DType.FLOAT or a.dtype not in COMPUTED:
        return None
    if b.rank == 1:
        return g.ReduceSum(a * b, [-1], keepdims=False)
    right = b if a.rank == 1 else g.Unsqueeze(b, [-3])
    return g.ReduceSum(g.Unsqueeze(a, [-1]) * right, [-2], keepdims=False)
