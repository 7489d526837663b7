"""Attention and position embeddings."""

from __future__ import annotations

import functools
from typing import Any

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Builder, Checker, Dim, DType, Graph, Shape, TensorType, Value, dims, le
from ferrule.graph.checker import NeedsValue
from ferrule.graph.rules import composite, decomposition, type_rule
from ferrule.ops.common import (
    FLOATS,
    INFINITY,
    NUMBERS,
    along,
    cast,
    full,
    positions,
    reshape,
    section,
    transpose,
    widen,
    with_size,
)
from ferrule.ops.shape import repeat


def split_heads(g: Builder, x: Value, heads: int) -> Value:
    """[batch, length, heads * size] -> [batch, heads, length, size]"""
    batch, heads_, length, size = _by_head(g.check, x, heads)
    return transpose(g, reshape(g, x, [batch, length, heads_, size]), 0, 2, 1, 3)


def merge_heads(g: Builder, x: Value) -> Value:
    batch, heads, length, size = x.shape
    return reshape(g, transpose(g, x, 0, 2, 1, 3), [batch, length, heads * size])


def _by_head(check: Checker, x: Value, heads: int | None) -> Shape:
    batch, length, width = check.rank(x, 3)
    if heads is None or heads < 1:
        check.fail(f"'{x.name}' has rank 3, so the number of its heads must be given, and be positive")
    return batch, heads, length, check.quotient(width, heads, f"the last axis of '{x.name}'")


@type_rule("Attention")
def attention_type(
    check: Checker,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[TensorType]:
    """The last axis of the mask may be shorter than the keys, and the keys past it are then hidden.

    A mask whose last axis is the integer 1 broadcasts instead. `nonpad_kv_seqlen` may hold any numbers.
    """
    check.choice("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    check.dtype(q, k, past_key, among=FLOATS)
    check.dtype(v, past_value, among=FLOATS)
    if min(left_window_size, right_window_size) < -1:
        check.fail("the size of a window must be -1 or more")
    check.rank(q, 3, 4)
    query, key, value = (
        _by_head(check, x, heads) if q.rank == 3 else check.rank(x, 4)
        for x, heads in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
    )
    batch, heads, length, size = query
    _, kv_heads, total, _ = key
    for a, b in ((batch, key[0]), (size, key[3]), *zip(key[:3], value[:3], strict=True)):
        check.equal(a, b, "the query {}, key {} and value {} do not fit together", q.shape, k.shape, v.shape)
    if heads != kv_heads:
        check.require(le(1, kv_heads), "the key has no heads")
        check.quotient(heads, kv_heads, "the number of query heads")
    if (past_key is None) != (past_value is None):
        check.fail("past_key and past_value must be given together")
    if past_key is not None and past_value is not None:
        past = check.rank(past_key, 4)[2]
        check.shape(past_key, batch, kv_heads, past, size)
        check.shape(past_value, batch, kv_heads, past, value[3])
        total = past + total
    if mask is not None:
        check.dtype(mask, among=NUMBERS | {DType.BOOL})
        check.broadcasts(mask.shape[:-1], (batch, heads, length))
        if mask.rank and mask.shape[-1] != 1 and not check.assume_equal(mask.shape[-1], total):
            check.require(le(mask.shape[-1], total), "the mask {} covers more than {} keys", mask.shape, total)
            check.assume_equal(mask.shape[-1], 1)
    if nonpad_kv_seqlen is not None:
        check.dtype(nonpad_kv_seqlen, among=[DType.INT64])
        check.shape(nonpad_kv_seqlen, batch)
    return [
        TensorType(q.dtype, (batch, length, heads * value[3]) if q.rank == 3 else (batch, heads, length, value[3])),
        TensorType(k.dtype, (batch, kv_heads, total, size)),
        TensorType(v.dtype, (batch, kv_heads, total, value[3])),
        TensorType(q.dtype, (batch, heads, length, total)),
    ]


def grouped_product(g: Builder, a: Value, b: Value) -> Value:
    """`a @ b`, where neighbouring heads of `a` share one of `b`."""
    batch, heads, rows, depth = a.shape
    shared = b.shape[1]
    stacked = reshape(g, a, [batch, shared, rows if heads == shared else dims.floordiv(heads, shared) * rows, depth])
    return reshape(g, stacked @ b, [batch, heads, rows, b.shape[3]])


def scaled_scores(g: Builder, q: Value, k: Value, scale: float | None) -> Value:
    scores = grouped_product(g, q, transpose(g, k, 0, 1, 3, 2))
    return scores / g.Sqrt(g.constant(q.shape[3], q.dtype)) if scale is None else scores * scale


@decomposition("Attention")
def attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    lengths: Value | None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    **options: Any,
) -> list[Value]:
    if q.rank == 3:
        q = split_heads(g, q, q_num_heads)
        k = split_heads(g, k, kv_num_heads)
        v = split_heads(g, v, kv_num_heads)
        y, *others = g.emit(
            "Attention", q, k, v, mask, past_key, past_value, lengths, outputs=len(g.results), **options
        )
        return [merge_heads(g, y), *others]
    offset: Value | Dim = 0 if lengths is None else along(g, lengths, 0, 4) - q.shape[2]
    if past_key is not None:
        k = g.Concat(past_key, k, axis=2)
        v = g.Concat(past_value, v, axis=2)
        offset = past_key.shape[2]
    real = DType.DOUBLE if DType.DOUBLE in (q.dtype, options["softmax_precision"]) else DType.FLOAT
    raw = scaled_scores(g, cast(g, q, real), cast(g, k, real), options["scale"])
    capped = g.Tanh(raw / options["softcap"]) * options["softcap"] if options["softcap"] else raw
    visible = visibility(g, q.shape[2], k.shape[2], offset, lengths, **options)
    scores = capped
    if mask is not None:
        mask = mask if mask.dtype is DType.BOOL else cast(g, mask, real)
        width, total = map(g.graph.constraints.resolve, (mask.shape[-1] if mask.rank else 1, k.shape[2]))
        if width not in (1, total):
            hidden = g.constant(False if mask.dtype is DType.BOOL else -INFINITY, mask.dtype)
            mask = g.Pad(mask, [0, total - width], hidden, [-1])
        if mask.dtype is DType.BOOL:
            visible.append(mask)
        else:
            scores = scores + mask
    if visible:
        scores = g.Where(functools.reduce(g.And, visible), scores, -INFINITY)
    weights = g.Softmax(scores)
    if scores is not capped:
        weights = g.Where(g.Equal(g.ReduceMax(scores, [-1]), -INFINITY), 0, weights)
    y = cast(g, grouped_product(g, weights, cast(g, v, real)), q.dtype)
    return [y, k, v, cast(g, (raw, capped, scores, weights)[options["qk_matmul_output_mode"]], q.dtype)]


def visibility(
    g: Builder,
    queries: Dim,
    keys: Dim,
    offset: Value | Dim,
    lengths: Value | None,
    *,
    is_causal: int,
    left_window_size: int,
    right_window_size: int,
    **_: object,
) -> list[Value]:
    """The conditions under which a query sees a key."""
    key = positions(g, keys)
    ahead = key - (positions(g, queries, 0, 2) + offset)
    conditions = [] if lengths is None else [g.Less(key, along(g, lengths, 0, 4))]
    if is_causal or right_window_size >= 0:
        conditions.append(g.LessOrEqual(ahead, 0 if is_causal else right_window_size))
    if left_window_size >= 0:
        conditions.append(g.LessOrEqual(-left_window_size, ahead))
    return conditions


@composite("ai.onnx.preview.FlexAttention", inline=True)
def flex_attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    *captured: Value,
    scale: float | None = None,
    score_mod: Graph | None = None,
    prob_mod: Graph | None = None,
    softmax_precision: int | None = None,
    captures: int = 0,
) -> Value:
    g.check.rank(q, 4)
    attention_type(g.check, q, k, v)
    real = g.check.element_type(softmax_precision or (DType.DOUBLE if q.dtype is DType.DOUBLE else DType.FLOAT))
    scores = _modified(g, score_mod, scaled_scores(g, cast(g, q, real), cast(g, k, real), scale), captured)
    weights = _modified(g, prob_mod, g.Softmax(scores), captured)
    return cast(g, grouped_product(g, weights, cast(g, v, real)), q.dtype)


def _modified(g: Builder, body: Graph | None, x: Value, captured: tuple[Value, ...]) -> Value:
    """The nodes of `body`, built in place."""
    if body is None:
        return x
    typed = dict(zip(body.inputs, (x, *captured), strict=True))
    unknown = len(g.graph.constraints.unknown)

    def lookup(value: Value) -> Value:
        return typed.get(value) or g.constant(value.constant)

    for node in body.nodes:
        try:
            results = g.add(node.op, [v and lookup(v) for v in node.inputs], node.attributes, len(node.outputs))
        except NeedsValue:
            results = []
        if not results or len(g.graph.constraints.unknown) > unknown:
            raise Unsupported(f"{g.check.subject}: a shape in its modifier depends on data, at {node}")
        typed.update(zip(node.outputs, results, strict=True))
    (y,) = map(lookup, body.outputs)
    g.check.dtype(x, y)
    g.check.shape(y, *x.shape)
    return y


@composite("RotaryEmbedding")
def rotary_embedding(
    g: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    g.check.dtype(x, cos, sin, among=FLOATS)
    g.check.shape(sin, *g.check.rank(cos, 3 if position_ids is None else 2))
    heads = widen(g, x)
    head_axis = 1
    if len(g.check.rank(x, 3, 4)) == 3:
        batch, count, length, size = _by_head(g.check, x, num_heads)
        heads = reshape(g, heads, [batch, length, count, size])
        head_axis = 2
    *outer, size = heads.shape
    half = g.check.quotient(rotary_embedding_dim or size, 2, "the rotated size")
    g.check.require(le(2 * half, size), "it rotates {} elements of heads of size {}", 2 * half, size)
    g.check.require(le(half, cos.shape[-1]), "the caches {} must have {} angles a position", cos.shape, half)
    pair_axis = 4 if interleaved else 3

    def per_element(table: Value) -> Value:
        table = section(g, table if position_ids is None else g.Gather(table, position_ids), -1, 0, half)
        shape = list(g.check.rank(table, 3))
        g.check.broadcasts(shape[:2], with_size(outer, head_axis))
        shape.insert(head_axis, 1)
        shape.insert(pair_axis, 1)
        return reshape(g, widen(g, table), shape)

    pairs = reshape(g, section(g, heads, 3, 0, 2 * half), [*outer, *((half, 2) if interleaved else (2, half))])
    signs = along(g, g.constant([-1, 1], heads.dtype), pair_axis, 5)
    partners = g.Slice(pairs, [1], [-3], [pair_axis], [-1])
    y = reshape(g, pairs * per_element(cos) + partners * (per_element(sin) * signs), [*outer, 2 * half])
    if rotary_embedding_dim and rotary_embedding_dim != size:
        y = g.Concat(y, section(g, heads, 3, 2 * half, size), axis=3)
    return cast(g, reshape(g, y, x.shape), x.dtype)


@composite("LinearAttention")
def linear_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
) -> list[Value]:
    check = g.check
    heads = v_num_heads or kv_num_heads
    check.choice("update_rule", update_rule, "linear", "gated", "delta", "gated_delta")
    check.dtype(query, key, value, decay, beta, among=FLOATS)
    if ("gated" in update_rule) != (decay is not None) or ("delta" in update_rule) != (beta is not None):
        check.fail(f"the update rule is '{update_rule}': a gated one takes decay, a delta one beta, and no other does")

    def by_head(x: Value, count: int) -> Value:
        return split_heads(g, cast(g, x, DType.FLOAT), count)

    q = by_head(query, q_num_heads)
    k = by_head(key, kv_num_heads)
    v = by_head(value, heads)
    k = repeat(g, k, 1, check.quotient(heads, kv_num_heads, "v_num_heads"))
    if v_num_heads:
        check.equal(q_num_heads, kv_num_heads, "with v_num_heads, q_num_heads must equal kv_num_heads")
        q = repeat(g, q, 1, heads // kv_num_heads)
    state = full(g, [*k.shape[:2], k.shape[3], v.shape[3]], 0, query.dtype) if past_state is None else past_state
    y, *states = g.emit(
        "ferrule.LinearAttentionScan",
        q,
        k,
        v,
        cast(g, state, DType.FLOAT),
        decay and g.Exp(by_head(decay, heads)),
        beta and by_head(beta, check.concrete(beta.shape[-1])),
        outputs=max(check.output_count, 1),
    )
    y = y * scale if scale else y / g.Sqrt(g.constant(q.shape[3], DType.FLOAT))
    return [cast(g, merge_heads(g, y), query.dtype), *(cast(g, x, state.dtype) for x in states)]


@type_rule("ferrule.LinearAttentionScan")
def linear_attention_scan_type(
    check: Checker, q: Value, k: Value, v: Value, state: Value, keep: Value | None = None, beta: Value | None = None
) -> list[TensorType]:
    """The recurrence of LinearAttention, unscaled, on [batch, heads, length, size]. `keep` is exp(decay)."""
    dtype = check.dtype(q, k, v, state, keep, beta, among=[DType.FLOAT])
    batch, heads, length, size = check.rank(k, 4)
    width = check.rank(v, 4)[3]
    check.shape(q, batch, check.quotient(check.rank(q, 4)[1], heads, "q_num_heads") * heads, length, size)
    check.shape(v, batch, heads, length, width)
    check.shape(state, batch, heads, size, width)
    for gate, last in ((keep, size), (beta, 1)):
        if gate is not None:
            check.equal(check.rank(gate, 4)[2], length, "a gate has {} steps, not {}", gate.shape[2], length)
            check.broadcasts(gate.shape, (batch, heads, length, last))
    shapes = (*q.shape[:3], width), state.shape, (batch, length, heads, size, width)
    return [TensorType(dtype, shape) for shape in shapes]
