"""Matrix products."""

from __future__ import annotations

from ferrule.graph import Builder, Value, dims
from ferrule.ops import move_axis, reshape
from ferrule_ep_training.gradients.rules import gradient, sum_to


@gradient("MatMul")
def matmul(g: Builder, dy: Value, y: Value, a: Value, b: Value) -> list[Value]:
    left = a
    right = b
    if b.rank == 1:
        right = reshape(g, b, [*b.shape, 1])
        dy = reshape(g, dy, [*dy.shape, 1])
    if a.rank == 1:
        left = reshape(g, a, [1, *a.shape])
        dy = reshape(g, dy, [*dy.shape[:-1], 1, dy.shape[-1]])
    da = sum_to(g, dy @ move_axis(g, right, -1, -2), left.shape)
    if right.rank == 2:  # One product over all rows, in place of one for each sample and their sum.
        left, dy = (reshape(g, x, [dims.product(x.shape[:-1]), x.shape[-1]]) for x in (left, dy))
    db = sum_to(g, move_axis(g, left, -1, -2) @ dy, right.shape)
    return [reshape(g, da, a.shape), reshape(g, db, b.shape)]
