"""Operators that read at places that data decides."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.graph import Builder, DType, Value
from ferrule.ops import cast, expand, move_axis, reshape, transpose
from ferrule_ep_training.torch_bridge.operators.rules import AtenCall, detach, rule

_OUT_OF_RANGE = -(2**63)


def _not_negative(g: Builder, indices: Value) -> Value:
    """ONNX counts a negative index from the end, where these operators of PyTorch refuse it."""
    indices = cast(g, indices, DType.INT64)
    return g.Where(g.Less(indices, 0), _OUT_OF_RANGE, indices)


@rule("embedding")
def embedding(
    c: AtenCall, table: Value, indices: Value, padding: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Value:
    if scale_grad_by_freq or sparse:
        raise NotImplementedError("its gradient is sparse, or scaled by frequency")
    rows = c.g.Gather(table, _not_negative(c.g, indices))
    if padding < 0:
        return rows
    return c.g.Where(reshape(c.g, c.g.Equal(indices, padding), (*indices.shape, 1)), detach(c, rows), rows)


@rule("index_select")
def index_select(c: AtenCall, x: Value, axis: int, indices: Value) -> Value:
    return reshape(c.g, c.g.Gather(x, _not_negative(c.g, indices), axis=axis), c.shape)


@rule("gather")
def gather(c: AtenCall, x: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    return c.g.GatherElements(x, _not_negative(c.g, indices), axis=axis)


@rule("index")
def index(c: AtenCall, x: Value, indices: Sequence[Value | None]) -> Value:
    g = c.g
    given = {axis: found for axis, found in enumerate(indices) if found is not None}
    if any(found.dtype in (DType.BOOL, DType.UINT8) for found in given.values()):
        raise NotImplementedError("the shape of its result depends on a mask")
    if len(given) == 1:
        return g.Gather(x, given[min(given)], axis=min(given))
    shape = g.check.broadcast(*(found.shape for found in given.values()))
    parts = [reshape(g, expand(g, cast(g, found, DType.INT64), shape), (*shape, 1)) for found in given.values()]
    y = g.GatherND(transpose(g, x, *given, *(a for a in range(x.rank) if a not in given)), g.Concat(*parts, axis=-1))
    # Neighbouring indexed axes stay where they were; others go to the front.
    for axis in range(min(given) if max(given) - min(given) < len(given) else 0):
        y = move_axis(g, y, len(shape) + axis, axis)
    return y
