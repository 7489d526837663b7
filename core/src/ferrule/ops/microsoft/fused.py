"""What onnxruntime's optimizers fuse. Ferrule takes them apart, and fuses again in its own way."""

from __future__ import annotations

from typing import Any

from ferrule.graph import Builder, Dim, DType, Value
from ferrule.graph.rules import composite
from ferrule.ops.common import Floats, cast, full, move_axis, positions, widen
from ferrule.ops.linear import scaled, squared_distances


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@composite("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu", inline=True)
def gelu(g: Builder, x: Value, bias: Value | None = None) -> Value:
    return g.Gelu(_plus(x, bias), approximate="tanh" if g.check.op.endswith("FastGelu") else "none")


@composite("com.microsoft.QuickGelu", inline=True)
def quick_gelu(g: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return g.Swish(x, alpha=alpha)


@composite("com.microsoft.BiasSplitGelu", inline=True)
def bias_split_gelu(g: Builder, x: Value, bias: Value) -> Value:
    left, right = g.emit("Split", x + bias, axis=-1, outputs=2)
    return left * g.Gelu(right)


@composite("com.microsoft.BiasAdd", inline=True)
def bias_add(g: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@composite("SimplifiedLayerNormalization", inline=True)
def simplified_layer_norm(
    g: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """onnxruntime puts this one in the standard domain."""
    y = g.RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if g.check.output_count == 1:
        return [y]
    wide = widen(g, x)
    return [y, 1 / g.Sqrt(g.ReduceMean(wide * wide, range(x.rank)[axis:]) + epsilon)]


@composite("com.microsoft.SkipLayerNormalization", inline=True)
def skip_layer_norm(
    g: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _plus(x, bias) + skip
    y = g.LayerNormalization(total, gamma, beta, epsilon=epsilon)
    # The statistics come from a node of their own, since files list them only to reach the sum.
    _, *statistics = g.emit("LayerNormalization", total, gamma, epsilon=epsilon, outputs=3)
    return [y, *statistics, total]


@composite("com.microsoft.SkipSimplifiedLayerNormalization", inline=True)
def skip_simplified_layer_norm(
    g: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(x, bias) + skip
    y, inverse = g.emit("SimplifiedLayerNormalization", total, gamma, epsilon=epsilon, outputs=2)
    return [y, full(g, inverse.shape, 0, inverse.dtype), inverse, total]


@composite("com.microsoft.EmbedLayerNormalization", inline=True)
def embed_layer_norm(
    g: Builder,
    ids: Value,
    segments: Value | None = None,
    word_table: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    g.check.choice("mask_index_type", mask_index_type, 0, 1)  # No lengths, or the lengths that it always gives.
    batch, length = g.check.rank(ids, 2)
    total = g.Gather(word_table, ids) + g.Gather(position_table, position_ids or positions(g, length))
    total = _plus(total, segments and g.Gather(segment_table, segments))
    return [g.LayerNormalization(total, gamma, beta, epsilon=epsilon), mask_lengths(g, mask, batch), total]


def mask_lengths(g: Builder, mask: Value | None, batch: Dim) -> Value:
    if mask is None:
        return full(g, [batch], 0, DType.INT32)
    return g.ReduceSum(cast(g, g.Equal(mask, 1), DType.INT32), [1], keepdims=0)


@composite("com.microsoft.GroupNorm", inline=True)
def group_norm(
    g: Builder,
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    y = move_axis(g, x, -1, 1) if channels_last else x
    y = g.GroupNormalization(y, cast(g, gamma, x.dtype), cast(g, beta, x.dtype), num_groups=groups, epsilon=epsilon)
    y = g.Swish(y) if activation else y
    return move_axis(g, y, 1, -1) if channels_last else y


@composite("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", inline=True)
def fused_matmul(
    g: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, swap: int, batch: int) -> Value:
        x = move_axis(g, x, 0, -2) if batch else x
        return move_axis(g, x, -1, -2) if swap and x.rank > 1 else x

    return scaled(g, arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB), alpha)


_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@composite("com.microsoft.FusedConv", inline=True)
def fused_conv(
    g: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **geometry: Any,
) -> Value:
    g.check.choice("activation", activation, "", "Clip", *_PARAMETERS)
    y = _plus(g.Conv(x, w, bias, **geometry), z)
    if activation == "Clip":
        return g.Clip(y, *(g.constant(bound, y.dtype) for bound in activation_params))
    given: dict[str, Any] = dict(zip(_PARAMETERS.get(activation, ()), activation_params, strict=False))
    return g.emit(activation, y, **given)[0] if activation else y


@composite("com.microsoft.FusedGemm", inline=True)
def fused_gemm(g: Builder, a: Value, b: Value, c: Value | None = None, *, activation: str, **attributes: Any) -> Value:
    g.check.choice("activation", activation, *_PARAMETERS)
    given = {name: attributes.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")}
    used = {name: given[name] for name in _PARAMETERS[activation] if given[name] is not None}
    return g.emit(activation, g.Gemm(a, b, c, **attributes), **used)[0]


@composite("com.microsoft.CDist")
def pairwise_distances(g: Builder, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    g.check.choice("metric", metric, "sqeuclidean", "euclidean")
    squares = cast(g, squared_distances(g, a, b), a.dtype)
    return g.Sqrt(squares) if metric == "euclidean" else squares


@composite("com.microsoft.SkipGroupNorm", inline=True)
def skip_group_norm(
    g: Builder, x: Value, gamma: Value, beta: Value, skip: Value, bias: Value | None = None, **attributes: Any
) -> list[Value]:
    """`skip` has the shape of `x`, or one number for each sample and channel."""
    is_last = attributes.get("channels_last", 1)
    if skip.rank == 2:
        skip = g.Unsqueeze(skip, [1, 2] if is_last else [2, 3])
    total = x + skip
    if bias is not None:
        total = total + (bias if is_last else g.Unsqueeze(bias, [1, 2]))
    return [*g.emit("com.microsoft.GroupNorm", total, gamma, beta, **attributes), total]


@composite("com.microsoft.NhwcConv", inline=True)
def channels_last_conv(g: Builder, x: Value, weight: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return move_axis(g, g.Conv(move_axis(g, x, -1, 1), move_axis(g, weight, -1, 1), bias, **attributes), 1, -1)


@composite("com.microsoft.GemmFastGelu", inline=True)
def gemm_fast_gelu(g: Builder, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return g.Gelu(x @ weight if bias is None else x @ weight + bias, approximate="tanh")


@composite("com.microsoft.ScaledSiLU", inline=True)
def scaled_silu(g: Builder, x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    return g.Swish(x * (alpha if scale is None else scale))
