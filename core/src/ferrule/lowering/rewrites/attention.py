"""Finds attention, whether it is one operator or spelled out, and leaves it as scores and a `SOFTMAX_PRODUCT`."""

from __future__ import annotations

import functools

from ferrule.graph import OPERATORS, Builder, Dim, DType, Node, Value, dims
from ferrule.lowering.operators import SOFTMAX_PRODUCT
from ferrule.lowering.support import can_lower
from ferrule.ops.attention import visibility
from ferrule.ops.common import INFINITY, along, cast, reshape, transpose
from ferrule.passes import Rewrites
from ferrule.passes.matching import private_producer, scaled

whole_attention = Rewrites("attention")
attention_fusions = Rewrites("attention fusions")

_MAX_CHAIN = 16


@whole_attention("Attention")
def attention_by_groups(g: Builder, node: Node) -> list[Value] | None:
    """Query heads that share a key head get an axis of their own, along which keys and values broadcast."""
    if not can_lower(node):
        return None
    q, k, v = node.operands[:3]
    mask, past_key, past_value, lengths = map(node.input, range(3, 7))
    options = node.attributes
    offset: Value | Dim = 0 if lengths is None else along(g, lengths, 0, 4) - q.shape[2]
    if past_key is not None:
        k = g.Concat(past_key, k, axis=2)
        v = g.Concat(past_value, v, axis=2)
        offset = past_key.shape[2]
    shared = k.shape[1]

    def grouped(x: Value) -> Value:
        batch, heads, *rest = (1,) * (4 - x.rank) + x.shape
        split = (heads, 1) if heads in (1, shared) else (shared, dims.floordiv(heads, shared))
        return reshape(g, x, (batch, *split, *rest))

    scores = grouped(q) @ transpose(g, grouped(k), 0, 1, 2, 4, 3)
    scale = options["scale"]
    scores = scores * (1 / g.Sqrt(g.constant(q.shape[3], q.dtype)) if scale is None else scale)
    if options["softcap"]:
        scores = g.Tanh(scores / options["softcap"]) * options["softcap"]
    visible = visibility(g, q.shape[2], k.shape[2], offset, lengths, **options)
    if mask is not None and mask.dtype is DType.BOOL:
        visible.append(mask)
    elif mask is not None:
        scores = scores + grouped(cast(g, mask, q.dtype))
    if visible:
        scores = g.Where(grouped(functools.reduce(g.And, visible)), scores, -INFINITY)
    causal_offset = grouped(offset) if isinstance(offset, Value) else g.constant(offset)
    zeroes = "empty" if visible or mask is not None else "none"
    y = g.emit(SOFTMAX_PRODUCT, scores, grouped(v), causal_offset if options["is_causal"] else None, zeroes=zeroes)[0]
    return [reshape(g, y, node.output.shape), k, v][: len(node.outputs)]


@attention_fusions("MatMul")
def fuse_softmax(g: Builder, node: Node) -> Value | None:
    """Softmax(scores) @ value, perhaps with the weights' NaNs set to zero"""
    weights, value = node.operands
    readers = {node}
    guard = private_producer(weights, "Where")
    if guard is not None:
        test, zero, weights = private_producer(guard.operands[0], "IsNaN"), *guard.operands[1:]
        if test is None or test.operands[0] is not weights or zero.scalar() != 0 or weights.type != guard.output.type:
            return None
        readers = {guard, test}
    softmax = weights.made_by("Softmax")
    if softmax is None or weights.is_output or weights.users.keys() != readers or value is node.operands[0]:
        return None
    if not can_lower(softmax) or min(weights.rank, value.rank) < 2:
        return None
    return g.emit(SOFTMAX_PRODUCT, softmax.operands[0], value, zeroes="none" if guard is None else "nan")[0]


@attention_fusions("MatMul")
def scale_scores_instead(g: Builder, node: Node) -> Value | None:
    """(q * c) @ k -> (q @ k) * c, which the attention kernel does for free"""
    user = node.output.only_user
    for _ in range(_MAX_CHAIN):
        if user is not None and OPERATORS[user.op].elementwise:
            user = user.output.only_user
    if user is None or user.op != SOFTMAX_PRODUCT:
        return None
    (a, first), (b, second) = ((x.only_user and scaled(x)) or (x, 1.0) for x in node.operands)
    return (a @ b) * (first * second) if 1e-3 < first * second < 1 else None
