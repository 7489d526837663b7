"""Attention in onnxruntime's forms. Each becomes the standard operator on four axes."""

from __future__ import annotations

from typing import Any

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Builder, Dim, DType, Value, le
from ferrule.graph.rules import composite
from ferrule.ops.attention import merge_heads, split_heads
from ferrule.ops.common import INFINITY, Ints, along, cast, expand, full, positions, reshape, section, with_size


def _refuse(g: Builder, **features: Any) -> None:
    for name, value in features.items():
        if value:
            raise Unsupported(f"{g.check.subject}: Ferrule does not support its '{name}'; export the model without it")


def _pieces(g: Builder, x: Value, *widths: Dim) -> list[Value]:
    return g.emit("Split", x, list(widths), axis=-1, outputs=len(widths))


def _key_bias(g: Builder, mask: Value | None, bias: Value | None, q: Value, keys: Dim, fill: float) -> Value | None:
    """What is added to the scores. The mask holds lengths, ends then starts, or a flag for each key."""
    if mask is None:
        return bias
    batch, _, length, _ = q.shape
    if mask.rank == 1:
        key = positions(g, keys)
        bounds = along(g, cast(g, mask, DType.INT64), 0, 4)
        visible = g.Less(key, section(g, bounds, 0, 0, batch))
        if not g.check.assume_equal(mask.shape[0], batch) and g.check.assume_equal(mask.shape[0], 2 * batch):
            visible = g.And(visible, g.LessOrEqual(section(g, bounds, 0, batch, 2 * batch), key))
    elif mask.rank == 4:
        visible = g.Less(0, section(g, section(g, mask, 2, keys - length, keys), 3, 0, keys))
    else:
        visible = g.Less(0, g.Unsqueeze(mask, [1, 2] if len(g.check.rank(mask, 2, 3)) == 2 else [1]))
    hiding = g.Where(visible, g.constant(0, q.dtype), fill)
    return hiding if bias is None else hiding + bias


def attend_packed(
    g: Builder,
    qkv: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    """Attention after its projection. `past` and the second result stack the keys on the values."""
    _refuse(g, do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths = qkv_hidden_sizes or (g.check.quotient(qkv.shape[-1], 3, "the width of the weights"),) * 3
    q, k, v = (split_heads(g, x, num_heads) for x in _pieces(g, qkv, *widths))
    cache = [past and g.Gather(past, i) for i in (0, 1)]
    keys = k.shape[2] + (0 if past is None else g.check.rank(past, 5)[3])
    y, *present = g.emit(
        "Attention",
        q,
        k,
        v,
        _key_bias(g, mask, bias, q, keys, mask_filter_value),
        *cache,
        is_causal=unidirectional,
        scale=scale or None,
        outputs=3 if g.check.output_count > 1 else 1,
    )
    stacked = [g.Concat(*(g.Unsqueeze(x, [0]) for x in present), axis=0)] if present else []
    return [merge_heads(g, y), *stacked]


@composite("com.microsoft.Attention")
def attention(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    _refuse(g, past_sequence_length=past_sequence_length)
    qkv = x @ weights
    return attend_packed(g, qkv if bias is None else qkv + bias, mask_index, past, attention_bias, **attributes)


@composite("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    _refuse(g, past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    parts: list[Value] = []
    for x in filter(None, (query, key, value)):
        if x.rank == 5:  # [batch, length, head, which, size]
            batch, length, heads, count, size = x.shape
            picks = range(min(g.check.concrete(count), 4))
            parts += [reshape(g, g.Gather(x, i, axis=3), [batch, length, heads * size]) for i in picks]
        else:
            parts.append(x)
    if len(parts) != 3:
        g.check.fail("its inputs must hold one query, one key and one value")
    if bias is not None:
        width = parts[0].shape[-1]
        biases = _pieces(g, bias, width, width, g.check.rank(bias, 1)[0] - 2 * width)
        parts = [x + b if x.rank == 3 else x for x, b in zip(parts, biases, strict=True)]
    q, k, v = (x if x.rank == 4 else split_heads(g, x, num_heads) for x in parts)
    keys = k.shape[2] + (0 if past_key is None else g.check.rank(past_key, 4)[2])
    y, *others = g.emit(
        "Attention",
        q,
        k,
        v,
        _key_bias(g, key_padding_mask, attention_bias, q, keys, mask_filter_value),
        past_key,
        past_value,
        is_causal=unidirectional,
        scale=scale or None,
        qk_matmul_output_mode=2,
        outputs=g.check.output_count,
    )
    return [merge_heads(g, y), *others]


def _write_cache(g: Builder, past: Value, new: Value, places: Value, capacity: Dim) -> Value:
    """`past`, grown to `capacity`, with each sample's new rows at its `places`."""
    batch, heads, length, size = new.shape
    g.check.shape(past, batch, heads, past.shape[2], size)
    grown = past if capacity == past.shape[2] else g.Pad(past, [0, capacity - past.shape[2]], None, [2])
    axes = positions(g, batch, 0, 4), positions(g, heads, 1, 4), reshape(g, places, [batch, 1, length, 1])
    return g.ScatterND(grown, g.Concat(*(expand(g, x, [batch, heads, length, 1]) for x in axes), axis=3), new)


@composite("com.microsoft.GroupQueryAttention")
def group_query_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Value]:
    """`seqlens_k` is the position of each sample's last token. The cache may be longer than what it holds."""
    check = g.check
    _refuse(
        g,
        k_scale=k_scale,
        v_scale=v_scale,
        query_seqlens=query_seqlens,
        qk_output=qk_output,
        kv_cache_bit_width=kv_cache_bit_width,
        k_quant_type=k_quant_type.upper() != "NONE",
        v_quant_type=v_quant_type.upper() != "NONE",
    )
    if local_window_size == 0:
        check.fail("the attribute 'local_window_size' is 0, but must be positive, or -1 for no window")
    if seqlens_k is None or total_sequence_length is None or (past_key is None) != (past_value is None):
        check.fail("it needs seqlens_k, total_sequence_length, and both caches or neither")
    batch, length, width = check.rank(query, 3)
    if key is None or value is None:
        size = check.quotient(width, num_heads + 2 * kv_num_heads, "the width of the packed input")
        query, key, value = _pieces(g, query, num_heads * size, kv_num_heads * size, kv_num_heads * size)
    q = split_heads(g, query, num_heads)
    k = split_heads(g, key, kv_num_heads)
    v = split_heads(g, value, kv_num_heads)
    if q_norm_weight is not None:
        q = g.RMSNormalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = g.RMSNormalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)

    # A first prompt that is padded on the right is shorter than `length`, and starts at 0 too.
    totals = reshape(g, cast(g, seqlens_k, DType.INT64), [batch]) + 1
    ends = g.Max(totals, length)
    places = along(g, ends, 0, 2) - length + positions(g, length)
    if do_rotary:
        if cos is None or sin is None:
            check.fail("do_rotary needs cos_cache and sin_cache")
        rotated = 2 * check.concrete(check.rank(cos, 2)[1])
        turns = places if position_ids is None else _position_ids(g, position_ids, length)
        q, k = (
            g.RotaryEmbedding(x, cos, sin, turns, interleaved=rotary_interleaved, rotary_embedding_dim=rotated)
            for x in (q, k)
        )
    check.single(total_sequence_length)
    (total,) = check.dims(total_sequence_length)
    check.require(le(length, total), "total_sequence_length is {}, but there are {} new tokens", total, length)
    if sliding_window_cache and (past_key is None or local_window_size < 1):
        check.fail("'sliding_window_cache' needs both caches and a positive local_window_size")
    if past_key is None or past_value is None:
        past_key, past_value = (section(g, x, 2, 0, 0) for x in (k, v))
    held = check.rank(past_key, 4)[2]
    if sliding_window_cache:
        check.require(le(local_window_size, held), "a cache of {} rows is smaller than its window", held)
        # The step runs on a cache with room for its tokens, and counts positions from that cache's first row.
        capacity = held + length
        first = _evicted(g, ends - length, held, local_window_size)
        places = places - along(g, first, 0, 2)
        ends = ends - first
        bias = bias and _run_of(g, expand(g, bias, [batch, *bias.shape[1:]]), 3, first, capacity)
    else:
        capacity = total if check.assume(le(held, total)) else held
    k = _write_cache(g, past_key, k, places, capacity)
    v = _write_cache(g, past_value, v, places, capacity)

    keys = k
    values = v
    left = max(local_window_size - 1, -1)
    if head_sink is not None or smooth_softmax == 1:
        # A sink is one more key, with a fixed score and no value. It goes first, where every query sees it.
        scores = full(g, [batch, num_heads, length, capacity], 0, q.dtype)
        scores = scores if bias is None else scores + g.Pad(bias, [0, capacity - bias.shape[-1]], None, [-1])
        if left >= 0:
            oldest = reshape(g, places, [batch, 1, length, 1]) - left
            scores = g.Where(g.Less(positions(g, capacity), oldest), -INFINITY, scores)
            left = -1
        sink = g.constant(0, q.dtype) if head_sink is None else along(g, head_sink, 1, 4)
        bias = g.Concat(expand(g, sink, [batch, num_heads, length, 1]), scores, axis=3)
        ends = ends + 1
        keys, values = (g.Pad(x, [1, 0], None, [2]) for x in (k, v))
    y = g.Attention(
        q,
        keys,
        values,
        bias,
        None,
        None,
        ends,
        is_causal=causal,
        scale=scale or None,
        softcap=softcap,
        left_window_size=left,
    )
    if sliding_window_cache:
        dropped = _evicted(g, totals, held, local_window_size) - first
        k, v = (_run_of(g, x, 2, dropped, held) for x in (k, v))
    return [merge_heads(g, y), k, v]


def _evicted(g: Builder, tokens: Value, capacity: Dim, window: int) -> Value:
    """How many of `tokens` have left a sliding cache. A full one drops all but a window's worth at once."""
    stride = capacity - window + 1
    return (g.Max(tokens - capacity, 0) + (stride - 1)) / stride * stride


def _run_of(g: Builder, x: Value, axis: int, starts: Value, length: Dim) -> Value:
    """`length` elements along `axis`, from each sample's own start. Past the end, the last one repeats."""
    indices = g.Min(positions(g, length, axis, x.rank) + along(g, starts, 0, x.rank), x.shape[axis] - 1)
    return g.GatherElements(x, expand(g, indices, with_size(x.shape, axis, length)), axis=axis)


def _position_ids(g: Builder, given: Value, length: Dim) -> Value:
    """One number is the position of the first token."""
    if given.rank == 2 and g.check.assume_equal(given.shape[1], length):
        return given
    return reshape(g, cast(g, given, DType.INT64), [1, 1]) + positions(g, length)


@composite("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    g: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    _refuse(g, is_packed_batching=is_packed_batching, scale=scale not in (0, 1))
    rotated = rotary_embedding_dim or 2 * g.check.concrete(g.check.rank(cos, 2)[1])
    if len(g.check.rank(x, 3, 4)) == 3 and not num_heads:
        num_heads = g.check.concrete(g.check.quotient(x.shape[2], rotated, "the last axis"))
    return g.RotaryEmbedding(
        x,
        cos,
        sin,
        _position_ids(g, position_ids, x.shape[-2]),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotated,
    )
