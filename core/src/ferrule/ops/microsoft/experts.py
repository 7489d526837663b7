"""Mixtures of experts. Tokens are sorted by expert, so each expert is one plain product over its own tokens."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Builder, Constant, DType, Value
from ferrule.graph.rules import composite
from ferrule.ops.common import FLOATS, along, cast, positions, reshape, section, transpose, widen
from ferrule.ops.microsoft.attention import refuse
from ferrule.ops.packing import unpack_bits

_GATED = ("swiglu", "geglu")


@dataclass(frozen=True)
class _Layer:
    """One linear layer of every expert."""

    multiply: Callable[[Value, int], Value]  # Rows, by the weight of the expert of that number.
    bias: Value | None


def _of_expert(g: Builder, x: Value, expert: int) -> Value:
    """A weight stays a handle, so that each expert's is packed on its own."""
    if (whole := x.constant) is None:
        return g.Gather(x, expert)
    return Value.of(Constant(whole.dtype, whole.shape[1:], lambda: whole.read()[expert], (whole.key, expert)), x.name)


def _float_layer(g: Builder, weights: Value, bias: Value | None) -> _Layer:
    g.check.rank(weights, 3)
    return _Layer(lambda x, expert: x @ transpose(g, widen(g, _of_expert(g, weights, expert)), 1, 0), bias)


def _quantized_layer(
    g: Builder, weights: Value, scales: Value | None, bias: Value | None, zeros: Value | None, bits: int, level: int
) -> _Layer:
    g.check.choice("expert_weight_bits", bits, 2, 4, 8)
    if scales is None:
        g.check.fail(f"the weights '{weights.name}' have no scales")
    _, columns, packed = map(g.check.concrete, g.check.rank(weights, 3))
    depth = packed * 8 // bits
    blocks = 1 if len(g.check.rank(scales, 2, 3)) == 2 else g.check.concrete(scales.shape[2])
    block = g.check.concrete(g.check.quotient(depth, blocks, "an expert's depth"))

    def multiply(x: Value, expert: int) -> Value:
        zero = zeros and _of_expert(g, zeros, expert)
        if zero is not None and zero.rank == 1:  # Packed along the columns, where MatMulNBits packs each one's own.
            zero = cast(g, section(g, unpack_bits(g, zero, bits), 0, 0, columns), DType.FLOAT)
        operands = _of_expert(g, weights, expert), widen(g, _of_expert(g, scales, expert)), zero
        attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
        return g.emit("com.microsoft.MatMulNBits", x, *operands, **attributes)[0]

    return _Layer(multiply, bias)


def _activated(
    g: Builder,
    first: Value,
    third: Value | None,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
) -> Value:
    g.check.choice("activation_type", activation_type, "relu", "relu2", "gelu", "silu", "identity", *_GATED)
    g.check.choice("swiglu_fusion", swiglu_fusion, 0, 1, 2)
    if activation_type in _GATED and third is None:
        rows, width = first.shape
        half = g.check.quotient(width, 2, "the width of a fused gate")
        axis = 1 if swiglu_fusion == 2 else 2
        pairs = reshape(g, first, [rows, 2, half] if axis == 1 else [rows, half, 2])
        first, third = (reshape(g, section(g, pairs, axis, n, n + 1), [rows, half]) for n in (0, 1))
    if activation_type == "swiglu":
        assert third is not None
        limit = None if swiglu_limit is None else g.constant(swiglu_limit, first.dtype)
        is_late = bool(swiglu_limit_after_activation)
        gate = g.Swish(first if limit is None or is_late else g.Min(first, limit), alpha=activation_alpha)
        gate = g.Min(gate, limit) if limit is not None and is_late else gate
        return gate * ((third if limit is None else g.Clip(third, -limit, limit)) + activation_beta)
    if activation_type in ("gelu", "geglu"):
        first = g.Gelu(first, approximate="tanh")
    elif activation_type == "silu":
        first = g.Swish(first)
    elif activation_type != "identity":
        first = g.Relu(first)
        first = first * first if activation_type == "relu2" else first
    return first if third is None else first * third


def _mixture(
    g: Builder,
    x: Value,
    router: Value,
    shares: Value | None,
    layers: tuple[_Layer, _Layer, _Layer | None],
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Value:
    refuse(g, use_sparse_mixer=use_sparse_mixer)
    g.check.dtype(x, among=FLOATS)
    tokens, count = g.check.rank(router, 2)
    experts = g.check.concrete(count)
    g.check.positive(k=k)
    rows = reshape(g, widen(g, x), [tokens, g.check.rank(x, 2, 3)[-1]])
    _, chosen = g.emit("TopK", widen(g, router), [k], outputs=2)
    weights = g.GatherElements(g.Softmax(widen(g, router)) if shares is None else widen(g, shares), chosen, axis=1)
    if normalize_routing_weights:
        total = g.ReduceSum(weights, [1])
        weights = weights / g.Where(g.Equal(total, 0), 1, total)

    def network(inputs: Value, linear: Callable[[_Layer, Value], Value]) -> Value:
        first, second, third = layers
        return linear(
            second, _activated(g, linear(first, inputs), linear(third, inputs) if third else None, **activation)
        )

    mix = _only_chosen if g.graph.constraints.reads_sizes else _all_experts
    return cast(g, reshape(g, mix(g, rows, chosen, weights, experts, network), x.shape), x.dtype)


Network = Callable[[Value, Callable[[_Layer, Value], Value]], Value]


def _only_chosen(g: Builder, rows: Value, chosen: Value, weights: Value, experts: int, network: Network) -> Value:
    tokens, k = chosen.shape
    total = tokens * k
    owners, order = g.emit("TopK", reshape(g, chosen, [total]), [total], largest=0, outputs=2)
    before = g.Less(along(g, owners, 1, 2), positions(g, experts - 1, 0, 2) + 1)
    # As differences of their ends, the lengths before an expert add up to one symbol.
    ends = (
        [0, *g.check.dims(g.ReduceSum(cast(g, before, DType.INT64), [1], keepdims=0)), total]
        if experts > 1
        else [0, total]
    )
    lengths = [end - start for start, end in itertools.pairwise(ends)]

    def linear(layer: _Layer, inputs: Value) -> Value:
        pieces = g.emit("Split", inputs, lengths, outputs=experts)
        y = g.Concat(*map(layer.multiply, pieces, range(experts)), axis=0)
        y = reshape(g, y, [total, y.shape[1]])
        return y if layer.bias is None else y + widen(g, g.Gather(layer.bias, owners))

    results = network(g.Gather(rows, order / k), linear)
    places = g.ScatterElements(order, order, positions(g, total))
    return g.ReduceSum(g.Gather(results, reshape(g, places, chosen.shape)) * g.Unsqueeze(weights, [2]), [1], keepdims=0)


def _all_experts(g: Builder, rows: Value, chosen: Value, weights: Value, experts: int, network: Network) -> Value:
    """For providers that take no size from data. It does the work of every expert."""
    total = None
    for expert in range(experts):

        def linear(layer: _Layer, inputs: Value, expert: int = expert) -> Value:
            y = layer.multiply(inputs, expert)
            return y if layer.bias is None else y + widen(g, _of_expert(g, layer.bias, expert))

        share = g.ReduceSum(g.Where(g.Equal(chosen, expert), weights, 0), [1])
        term = g.Where(g.Equal(share, 0), 0, network(rows, linear) * share)
        total = term if total is None else total + term
    assert total is not None
    return total


@composite("com.microsoft.MoE")
def mixture_of_experts(
    g: Builder,
    x: Value,
    router: Value,
    first: Value,
    first_bias: Value | None = None,
    second: Value | None = None,
    second_bias: Value | None = None,
    third: Value | None = None,
    third_bias: Value | None = None,
    **attributes: Any,
) -> Value:
    if second is None:
        g.check.fail("its input 4 (fc2_experts_weights) is missing")
    g.check.equal(
        router.shape[-1], first.shape[0], "the router {} does not fit the experts {}", router.shape, first.shape
    )
    layers = _float_layer(g, first, first_bias), _float_layer(g, second, second_bias)
    return _mixture(g, x, router, None, (*layers, _float_layer(g, third, third_bias) if third else None), **attributes)


@composite("com.microsoft.QMoE")
def quantized_mixture_of_experts(
    g: Builder,
    x: Value,
    router: Value,
    *inputs: Value | None,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **attributes: Any,
) -> Value:
    """`inputs` are each layer's weights, scales and bias; then each one's zero points; then the routing weights."""
    if quant_type != "int" or weights_prepacked == 1:
        raise Unsupported(f"{g.check.subject}: its weights are laid out for a GPU kernel; export the model for the CPU")
    given = [*inputs, *[None] * 13]
    layers = []
    for n, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)):
        weights, scales, bias = given[3 * n : 3 * n + 3]
        if weights is not None:
            g.check.equal(router.shape[-1], weights.shape[0], "the router {} does not fit its experts", router.shape)
        layers.append(
            _quantized_layer(g, weights, scales, bias, given[9 + n], bits or expert_weight_bits, accuracy_level)
            if weights
            else None
        )
    first, second, third = layers
    if first is None or second is None:
        g.check.fail("it needs the weights of two layers")
    if given[12] is None:  # onnxruntime then takes the softmax of only the chosen, whatever the attribute says.
        attributes["normalize_routing_weights"] = 1
    return _mixture(g, x, router, given[12], (first, second, third), **attributes)
