"""The layers of hybrid language models that carry a state of a fixed size, and the gates around them."""

from __future__ import annotations

from typing import Any

from ferrule.graph import Builder, DType, Value
from ferrule.graph.rules import composite
from ferrule.ops.attention import merge_heads, split_heads
from ferrule.ops.common import cast, move_axis, reshape, transpose, widen
from ferrule.ops.microsoft.attention import refuse
from ferrule.ops.shape import repeat

_L2_EPSILON = 1e-12


@composite("com.microsoft.CausalConvWithState", inline=True)
def causal_conv(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    ndim: int = 1,
    channels_last: int = 0,
    state_channels_last: int = -1,
    activation: str = "none",
    dilation: int = 1,
    **extended: Any,
) -> list[Value]:
    refuse(g, ndim=ndim != 1, state_channels_last=state_channels_last not in (-1, channels_last), **extended)

    def channels_first(given: Value) -> Value:
        return move_axis(g, g.Reshape(given, [0, 0, weight.shape[0]]), 2, 1) if channels_last else given

    operands = channels_first(x), weight, bias, past and channels_first(past)
    results = g.emit("CausalConvWithState", *operands, activation=activation, dilation=dilation, outputs=2)
    if not channels_last:
        return results
    return [reshape(g, move_axis(g, y, 1, 2), [y.shape[0], y.shape[2], *x.shape[2:]]) for y in results]


@composite("com.microsoft.LinearAttention", inline=True)
def linear_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    *others: Value | None,
    q_num_heads: int,
    kv_num_heads: int,
    state_window: int = 0,
    **attributes: Any,
) -> list[Value]:
    """There may be fewer heads of queries and of keys than of values."""
    refuse(g, state_window=state_window)
    g.check.positive(q_num_heads=q_num_heads, kv_num_heads=kv_num_heads)
    size = g.check.quotient(g.check.rank(query, 3)[2], q_num_heads, "the width of the query")

    def widened(x: Value) -> Value:
        heads = g.check.concrete(g.check.quotient(g.check.rank(x, 3)[2], size, "the width of the key"))
        if heads >= kv_num_heads:
            return x
        times = g.check.quotient(kv_num_heads, heads, "kv_num_heads")
        return merge_heads(g, repeat(g, split_heads(g, x, heads), 1, times))

    heads = {"q_num_heads": max(q_num_heads, kv_num_heads), "kv_num_heads": kv_num_heads}
    return g.emit("LinearAttention", widened(query), widened(key), value, *others, **heads, **attributes, outputs=2)


@composite("com.microsoft.GatedDeltaNet", inline=True)
def gated_delta_net(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    cu_seqlens: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_count: Value | None = None,
    state_update_active: Value | None = None,
    *,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    gate_activation: str = "none",
    beta_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    chunk_size: int = 64,
    state_update_capacity: int = 0,
) -> list[Value]:
    """The state is [batch, heads, value size, key size], the transpose of LinearAttention's."""
    check = g.check
    refuse(g, cu_seqlens=cu_seqlens, state_update_capacity=state_update_capacity)
    check.choice("gate_activation", gate_activation, "none", "softplus", "qwen", "sigmoid", "kda")
    check.choice("beta_activation", beta_activation, "none", "sigmoid")
    if state is None:
        check.fail("it needs initial_state")
    batch, heads, width, size = check.rank(state, 4)
    leading = query.shape[: -1 if key is None or value is None else -2]
    length = leading[1] if len(leading) == 2 else check.quotient(leading[0], batch, "the number of tokens")
    if key is None or value is None:
        half = check.quotient(query.shape[-1] - heads * width, 2, "the width of the packed input")
        query, key, value = g.emit("Split", query, [half, half, heads * width], axis=-1, outputs=3)

    def by_head(x: Value, last: Any) -> Value:
        return g.Reshape(cast(g, x, DType.FLOAT), [batch, length, -1, last])

    def packed(x: Value) -> Value:
        return reshape(g, x, [batch, length, x.shape[2] * x.shape[3]])

    q, k = (by_head(x, size) for x in (query, key))
    if qk_l2_norm:
        q, k = (x / g.Sqrt(g.ReduceSumSquare(x, [-1]) + _L2_EPSILON) for x in (q, k))
    if decay is not None:
        decay = g.Reshape(cast(g, decay, DType.FLOAT), [batch, length, heads, -1])
        if gate_activation != "none":
            shifted = decay if dt_bias is None else decay + g.Reshape(widen(g, dt_bias), [heads, -1])
            rate = 1 if a_log is None else g.Exp(reshape(g, widen(g, a_log), [heads, 1]))
            is_softplus = gate_activation in ("softplus", "qwen")
            decay = -(g.Softplus(shifted) * rate) if is_softplus else g.Sigmoid(shifted * rate) * gate_lower_bound
        decay = packed(decay)
    if beta is not None:
        beta = packed(by_head(beta, 1))
        beta = g.Sigmoid(beta) if beta_activation == "sigmoid" else beta
    operands = packed(q), packed(k), packed(by_head(value, width)), transpose(g, state, 0, 1, 3, 2), decay, beta
    counts = {"q_num_heads": check.concrete(q.shape[2]), "kv_num_heads": check.concrete(heads)}
    y, final = g.emit(
        "com.microsoft.LinearAttention", *operands, **counts, scale=scale, update_rule=update_rule, outputs=2
    )
    return [cast(g, reshape(g, y, [*leading, heads, width]), query.dtype), transpose(g, final, 0, 1, 3, 2)]


@composite("com.microsoft.LinearAttentionGate", inline=True)
def linear_attention_gate(
    g: Builder, a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> list[Value]:
    decay = cast(g, decay_scale * g.Softplus(widen(g, a) + dt_bias), a.dtype)
    return [decay] if b is None else [decay, g.Sigmoid(b)]


@composite("com.microsoft.GatedRMSNorm", inline=True)
def gated_rms_norm(
    g: Builder, x: Value, scale: Value, gate: Value, *, epsilon: float = 1e-5, activation: str = "silu"
) -> Value:
    """Each run of as many elements as `scale` has is normalised on its own."""
    g.check.choice("activation", activation, "silu", "swish", "sigmoid")
    g.check.shape(gate, *x.shape)
    (size,) = g.check.rank(scale, 1)
    groups = reshape(g, widen(g, x), [*x.shape[:-1], g.check.quotient(x.shape[-1], size, "the last axis"), size])
    normal = reshape(g, g.RMSNormalization(groups, widen(g, scale), epsilon=epsilon), x.shape)
    return cast(g, normal * (g.Sigmoid if activation == "sigmoid" else g.Swish)(widen(g, gate)), x.dtype)


@composite("com.microsoft.GatedAdd", inline=True)
def gated_add(g: Builder, x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    return x + y * (gate if gate_weight is None else g.Sigmoid(gate @ gate_weight))
