"""GroupQueryAttention: a decoder's attention with its rotary embedding and its cache."""

from __future__ import annotations

from ferrule.graph import Builder, Dim, DType, Value, le
from ferrule.graph.rules import composite
from ferrule.ops.attention import merge_heads, split_heads
from ferrule.ops.common import INFINITY, along, cast, expand, full, positions, reshape, section, widen, with_size
from ferrule.ops.microsoft.attention import pieces, token_positions
from ferrule.ops.packing import unpack_bits


def _cache_scale(g: Builder, scale: Value, like: Value) -> Value:
    """One for all, or one for each head and channel."""
    return reshape(g, widen(g, scale), [] if scale.size == 1 else [like.shape[1], 1, like.shape[3]])


def _encoded(g: Builder, new: Value, cache: Value, scale: Value | None, bits: int) -> Value:
    if scale is None:
        return new
    scaled = widen(g, new) / _cache_scale(g, scale, new)
    if cache.dtype.is_float:
        return cast(g, scaled, cache.dtype)
    half = 2 ** ((bits or 8) - 1)
    codes = g.Max(g.Min(g.Round(scaled), half - 1), -half)
    if bits == 4:  # Two in a byte, with a bias that makes them positive.
        pairs = reshape(g, codes + half, [*new.shape[:3], g.check.quotient(new.shape[3], 2, "the head size"), 2])
        codes = g.ReduceSum(pairs * g.constant([1, 16], DType.FLOAT), [-1], keepdims=0)
    return cast(g, codes, cache.dtype)


def _decoded(g: Builder, cache: Value, scale: Value | None, bits: int, dtype: DType) -> Value:
    if scale is None:
        return cache
    codes = cast(g, unpack_bits(g, cache, 4), DType.FLOAT) - 8 if bits == 4 else cast(g, cache, DType.FLOAT)
    return cast(g, codes * _cache_scale(g, scale, codes), dtype)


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
    check.choice("qk_output", qk_output, 0, 1, 2)
    check.choice("kv_cache_bit_width", kv_cache_bit_width, 0, 4, 8)
    for kind, given in ((k_quant_type, k_scale), (v_quant_type, v_scale)):
        if (kind.upper() != "NONE") != (given is not None) or (given is not None and past_key is None):
            check.fail("a quantized cache needs past_key, past_value, and a type and a scale for each")
    if local_window_size == 0:
        check.fail("the attribute 'local_window_size' is 0, but must be positive, or -1 for no window")
    if seqlens_k is None or total_sequence_length is None or (past_key is None) != (past_value is None):
        check.fail("it needs seqlens_k, total_sequence_length, and both caches or neither")
    batch, length, width = check.rank(query, 3)
    if key is None or value is None:
        size = check.quotient(width, num_heads + 2 * kv_num_heads, "the width of the packed input")
        query, key, value = pieces(g, query, num_heads * size, kv_num_heads * size, kv_num_heads * size)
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
    rows = positions(g, length)
    if query_seqlens is not None:  # Each row of padding repeats the last real one, so it writes nothing new.
        counts = reshape(g, cast(g, query_seqlens, DType.INT64), [batch])
        ends = totals - counts + length
        rows = g.Min(rows, along(g, counts, 0, 2) - 1)
        k, v = (
            g.GatherElements(x, expand(g, reshape(g, rows, [batch, 1, length, 1]), x.shape), axis=2) for x in (k, v)
        )
    places = along(g, ends, 0, 2) - length + rows
    if do_rotary:
        if cos is None or sin is None:
            check.fail("do_rotary needs cos_cache and sin_cache")
        rotated = 2 * check.concrete(check.rank(cos, 2)[1])
        turns = places if position_ids is None else token_positions(g, position_ids, length)
        if position_ids is not None and query_seqlens is not None:
            turns = g.GatherElements(expand(g, turns, [batch, length]), rows, axis=1)
        q, k = (
            g.RotaryEmbedding(x, cos, sin, turns, interleaved=rotary_interleaved, rotary_embedding_dim=rotated)
            for x in (q, k)
        )
    check.single(total_sequence_length)
    (total,) = check.dims(total_sequence_length)
    if query_seqlens is None:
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
    k = _write_cache(g, past_key, _encoded(g, k, past_key, k_scale, kv_cache_bit_width), places, capacity)
    v = _write_cache(g, past_value, _encoded(g, v, past_value, v_scale, kv_cache_bit_width), places, capacity)

    keys = _decoded(g, k, k_scale, kv_cache_bit_width, q.dtype)
    values = _decoded(g, v, v_scale, kv_cache_bit_width, q.dtype)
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
        keys, values = (g.Pad(x, [1, 0], None, [2]) for x in (keys, values))
    y, *others = g.emit(
        "Attention",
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
        qk_matmul_output_mode=qk_output + 1 if qk_output else 0,
        outputs=4 if qk_output else 1,
    )
    others = [g.Where(g.Equal(x, -INFINITY), 0, x) for x in others[2:]]
    first_key = keys.shape[2] - capacity  # After a sink.
    scores_out = [
        section(g, x, 3, first_key, first_key + (capacity if sliding_window_cache else total)) for x in others
    ]
    if sliding_window_cache:
        dropped = _evicted(g, totals, held, local_window_size) - first
        k, v = (_run_of(g, x, 2, dropped, held) for x in (k, v))
    return [merge_heads(g, y), k, v, *scores_out]


def _evicted(g: Builder, tokens: Value, capacity: Dim, window: int) -> Value:
    """How many of `tokens` have left a sliding cache. A full one drops all but a window's worth at once."""
    stride = capacity - window + 1
    return (g.Max(tokens - capacity, 0) + (stride - 1)) / stride * stride


def _run_of(g: Builder, x: Value, axis: int, starts: Value, length: Dim) -> Value:
    """`length` elements along `axis`, from each sample's own start. Past the end, the last one repeats."""
    indices = g.Min(positions(g, length, axis, x.rank) + along(g, starts, 0, x.rank), x.shape[axis] - 1)
    return g.GatherElements(x, expand(g, indices, with_size(x.shape, axis, length)), axis=axis)
