"""Removes nodes that change nothing, and merges runs of casts, reshapes and transposes. Results stay bit-exact."""

from __future__ import annotations

import math

import numpy as np

from ferrule.graph import Builder, DType, Node, TensorType, Value, dims
from ferrule.ops.common import reshape
from ferrule.passes.driver import Rewrites
from ferrule.passes.matching import RESHAPES, either_order, permutation

cleanup = Rewrites("cleanup")

_WIDER_FLOATS = {
    DType.FLOAT16: (DType.FLOAT, DType.DOUBLE),
    DType.BFLOAT16: (DType.FLOAT, DType.DOUBLE),
    DType.FLOAT: (DType.DOUBLE,),
}
_WHOLE = frozenset(DType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64))
_ORDINARY = _WHOLE | {DType.BOOL, DType.FLOAT, DType.DOUBLE}


@cleanup("Identity")
def drop_identity(g: Builder, node: Node) -> Value | None:
    (x,) = node.operands
    return x if isinstance(x.type, TensorType) else None


@cleanup("Cast", "Expand", "Tile", *RESHAPES)
def drop_if_type_is_kept(g: Builder, node: Node) -> Value | None:
    x = node.operands[0]
    return x if x.type == node.output.type else None


@cleanup("Cast")
def merge_casts(g: Builder, node: Node) -> Value | None:
    """Skip a cast that loses nothing."""
    first = node.operands[0].made_by("Cast")
    if first is None:
        return None
    x = first.operands[0]
    middle = first.output.dtype
    last = node.output.dtype
    keeps_all = middle in _WIDER_FLOATS.get(x.dtype, ()) or (x.dtype is DType.BOOL and middle in _ORDINARY)
    if x.dtype in _WHOLE and middle in _WHOLE:
        keeps_all = np.can_cast(x.dtype.numpy, middle.numpy)
    if keeps_all and last == x.dtype:
        return x
    return g.Cast(x, **node.attributes) if keeps_all and {x.dtype, last} <= _ORDINARY else None


@cleanup(*RESHAPES)
def merge_reshapes(g: Builder, node: Node) -> Value | None:
    first = node.operands[0].made_by(*RESHAPES)
    if first is None or not all(map(dims.is_nonnegative, node.output.shape)):
        return None
    return reshape(g, first.operands[0], node.output.shape)


@cleanup("Transpose")
def merge_transposes(g: Builder, node: Node) -> Value | None:
    x = node.operands[0]
    perm = permutation(node)
    if (first := x.made_by("Transpose")) is not None:
        x = first.operands[0]
        perm = tuple(permutation(first)[axis] for axis in perm)
    if perm == tuple(range(x.rank)):
        return x
    return None if first is None else g.Transpose(x, perm=perm)


@cleanup("Reshape")
def transpose_through_reshapes(g: Builder, node: Node) -> Value | None:
    """Merging the leading axes, swapping the last two and splitting again is one Transpose."""
    swap = node.operands[0].made_by("Transpose")
    merge = swap and swap.operands[0].made_by("Reshape")
    if swap is None or merge is None or merge.output.rank < 2:
        return None
    x = merge.operands[0]
    rank = merge.output.rank
    if permutation(swap) != (*range(rank - 2), rank - 1, rank - 2) or x.shape[-2:] != merge.output.shape[-2:]:
        return None
    if node.output.shape != (*x.shape[:-2], x.shape[-1], x.shape[-2]):
        return None
    return g.Transpose(x, perm=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


@cleanup("Slice")
def drop_whole_slice(g: Builder, node: Node) -> Value | None:
    x = node.operands[0]
    steps = node.input(4)
    return x if x.type == node.output.type and (steps is None or steps.scalar() == 1) else None


@cleanup("Pad")
def drop_zero_padding(g: Builder, node: Node) -> Value | None:
    return node.operands[0] if node.operands[1].scalar() == 0 else None


@cleanup("Concat")
def drop_empty_pieces(g: Builder, node: Node) -> Value | None:
    pieces = [x for x in node.operands if x.shape[node.attributes["axis"]] != 0]
    if len(pieces) == 1:
        return pieces[0]
    return g.Concat(*pieces, **node.attributes) if 0 < len(pieces) < len(node.operands) else None


@cleanup("Add", "Sub", "Mul", "Div", "And", "Or")
def drop_neutral_operand(g: Builder, node: Node) -> Value | None:
    for x, other in either_order(node):
        if x.type != node.output.type or (node.op in ("Sub", "Div") and x is not node.inputs[0]):
            continue
        if other.scalar() != (node.op in ("Mul", "Div", "And")):
            continue
        # -0.0 + 0.0 is 0.0, so only one of the two zeros is neutral.
        if node.op in ("Add", "Sub") and x.dtype.is_float:
            signs = {math.copysign(1, zero) for zero in other.read({}).astype(float).flat}
            if signs != {-1 if node.op == "Add" else 1}:
                continue
        return x
    return None


@cleanup("Not", "Neg")
def drop_double_negation(g: Builder, node: Node) -> Value | None:
    first = node.operands[0].made_by(node.op)
    return first.operands[0] if first else None


@cleanup("Where")
def take_constant_branch(g: Builder, node: Node) -> Value | None:
    condition, chosen, other = node.operands
    taken = {True: chosen, False: other}.get(condition.scalar())
    return taken if taken is not None and taken.type == node.output.type else None
