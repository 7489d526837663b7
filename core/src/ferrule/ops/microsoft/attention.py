"""Attention in onnxruntime's forms. Each becomes the standard operator on four axes."""

from __future__ import annotations

from typing import Any

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Builder, Dim, DType, Value
from ferrule.graph.rules import composite
from ferrule.ops.attention import merge_heads, split_heads
from ferrule.ops.common import (
    Ints,
    along,
    cast,
    move_axis,
    positions,
    reshape,
    section,
)


def refuse(g: Builder, **features: Any) -> None:
    for name, value in features.items():
        if value:
            raise Unsupported(f"{g.check.subject}: Ferrule does not support its '{name}'; export the model without it")


def pieces(g: Builder, x: Value, *widths: Dim) -> list[Value]:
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
    refuse(g, do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths = qkv_hidden_sizes or (g.check.quotient(qkv.shape[-1], 3, "the width of the weights"),) * 3
    q, k, v = (split_heads(g, x, num_heads) for x in pieces(g, qkv, *widths))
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
    refuse(g, past_sequence_length=past_sequence_length)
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
    refuse(g, past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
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
        biases = pieces(g, bias, width, width, g.check.rank(bias, 1)[0] - 2 * width)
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


def token_positions(g: Builder, given: Value, length: Dim) -> Value:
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
    refuse(g, is_packed_batching=is_packed_batching, scale=scale not in (0, 1))
    rotated = rotary_embedding_dim or 2 * g.check.concrete(g.check.rank(cos, 2)[1])
    if len(g.check.rank(x, 3, 4)) == 3 and not num_heads:
        num_heads = g.check.concrete(g.check.quotient(x.shape[2], rotated, "the last axis"))
    return g.RotaryEmbedding(
        x,
        cos,
        sin,
        token_positions(g, position_ids, x.shape[-2]),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotated,
    )


@composite("com.microsoft.MRotaryEmbedding", inline=True)
def multimodal_rotary_embedding(
    g: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Ints,
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """A token has a position in time, in height and in width. Each angle follows one of the three."""
    refuse(g, is_packed_batching=is_packed_batching)
    g.check.choice("mrope_layout", mrope_layout, 0, 1)
    half = rotary_embedding_dim // 2 or g.check.concrete(g.check.rank(cos, 2)[1])
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != half:
        g.check.fail(f"mrope_section is {list(mrope_section)}, but must be three numbers that add up to {half}")
    if mrope_layout == 0:
        streams = [stream for stream, count in enumerate(mrope_section) for _ in range(count)]
    else:
        streams = [n % 3 if n < 3 * mrope_section[n % 3] else 0 for n in range(half)]
    _, batch, length = g.check.rank(position_ids, 3)
    rows = reshape(g, move_axis(g, g.Gather(position_ids, streams), 0, 2), [batch * length, half])
    tables = [reshape(g, g.GatherElements(table, rows), [batch, length, half]) for table in (cos, sin)]
    if len(g.check.rank(x, 3, 4)) == 3 and not num_heads:
        num_heads = g.check.concrete(g.check.quotient(x.shape[2], 2 * half, "the last axis"))
    scaled = tables if scale in (0, 1) else [table * scale for table in tables]
    return g.RotaryEmbedding(x, *scaled, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=2 * half)
