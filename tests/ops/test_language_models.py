"""The contributed operators of today's language models, against onnxruntime."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from ferrule import errors
from ops.harness import Fixed, agrees, assert_same, integers, normal, one_node, oracle, run, session

MS = "com.microsoft."
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "activation_beta": 1.0}


def codes(*shape):
    return Fixed(integers(0, 256, *shape, dtype=np.uint8))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    "options",
    [
        {"k": 1},
        {"k": 2, "activation_type": "gelu"},
        {"k": 5, "activation_type": "silu", "normalize_routing_weights": 1},
        {"k": 2, "swiglu_limit": 0.5, "normalize_routing_weights": 1, **SWIGLU},
    ],
    ids=str,
)
def test_experts(tokens, options):
    width = 24 if "swiglu_fusion" in options else 12
    weights = normal(5, width, 8) / 3, normal(5, width), normal(5, 8, 12) / 3, normal(5, 8)
    agrees(MS + "MoE", normal(1, tokens, 8), normal(tokens, 5), *map(Fixed, weights), **options)


def test_experts_with_a_separate_gate_and_weights_that_are_fed():
    x, router, gate, down, up = normal(6, 8), normal(6, 3), normal(3, 4, 8), normal(3, 8, 4), normal(3, 4, 8, seed=1)
    hidden = np.einsum("tk,enk->ten", x, gate)
    each = np.einsum("ten,ekn->tek", hidden * expit(hidden) * np.einsum("tk,enk->ten", x, up), down)
    shares = softmax(router, axis=1) * (router > router.min(axis=1, keepdims=True))
    expected = [np.einsum("te,tek->tk", shares, each)]
    agrees(MS + "MoE", x, router, gate, None, down, None, up, k=2, activation_type="silu", expected=expected)


def test_only_the_chosen_experts_are_computed():
    weights = np.full((4, 8, 8), np.nan, np.float32)
    weights[2] = np.eye(8)
    model, feeds = one_node(
        MS + "MoE", normal(3, 8), np.eye(4, dtype=np.float32)[[2, 2, 2]] * 50, Fixed(weights), None, Fixed(weights)
    )
    running = session(model)
    assert_same(running.run(None, feeds)[0], np.maximum(feeds["x0"], 0))
    assert {kernel.kind for segment in running.explain().segments for kernel in segment.kernels} == {"native"}


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"),
    [(4, 0, False), (4, 0, True), (4, 16, False), (4, 16, True), (8, 0, False), (2, 16, False)],
)
@pytest.mark.parametrize("normalize", [0, 1])
def test_quantized_experts(bits, block, has_zeros, normalize):
    def layer(columns, depth):
        scales = (abs(normal(3, columns, *([depth // block] if block else []))) + 0.5) / 2**bits / 4
        zeros = codes(3, columns, -(-depth // block * bits // 8)) if block else codes(3, columns * bits // 8)
        return (
            codes(3, columns, depth * bits // 8),
            Fixed(scales),
            Fixed(normal(3, columns)),
            zeros if has_zeros else None,
        )

    first, second = layer(64, 64), layer(64, 32)
    inputs = normal(5, 64), normal(5, 3), *first[:3], *second[:3], None, None, None, first[3], second[3]
    options = {"k": 2, "expert_weight_bits": bits, "normalize_routing_weights": normalize, **SWIGLU}
    agrees(MS + "QMoE", *inputs, **options, **({"block_size": block} if block else {}), tolerance=1e-4)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_weights(quant_type):
    weights = codes(7 * 40 // 2), Fixed(abs(normal(18)))
    agrees(MS + "MatMulBnb4", normal(2, 3, 40), *weights, K=40, N=7, block_size=16, quant_type=quant_type)


@pytest.mark.parametrize("options", [{"activation": "silu"}, {"dilation": 2}, {"channels_last": 1}], ids=str)
def test_causal_convolution(options):
    x, past = normal(2, 6, 5), normal(2, 6, 3 * options.get("dilation", 1))
    x, past = (y.transpose(0, 2, 1).copy() if "channels_last" in options else y for y in (x, past))
    agrees(MS + "CausalConvWithState", x, Fixed(normal(6, 1, 4)), Fixed(normal(6)), past, outputs=2, **options)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize(("queries", "keys", "values", "width"), [(2, 2, 2, 3), (4, 2, 2, 77), (1, 1, 2, 64)])
def test_linear_attention(rule, queries, keys, values, width):
    decay = -abs(normal(2, 5, values * (4 if width == 77 else 1))) if "gated" in rule else None
    beta = expit(normal(2, 5, 1 if width == 3 else values)) if "delta" in rule else None
    inputs = normal(2, 5, 4 * queries), normal(2, 5, 4 * keys, seed=1) / 3, normal(2, 5, values * width)
    options = {"q_num_heads": queries, "kv_num_heads": values, "update_rule": rule, "outputs": 2}
    agrees(MS + "LinearAttention", *inputs, normal(2, values, 4, width), decay, beta, **options)
    model, _ = one_node(MS + "LinearAttention", *inputs, None, decay, beta, **options)
    assert {kernel.kind for segment in session(model).explain().segments for kernel in segment.kernels} == {"native"}


@pytest.mark.parametrize("gate", ["none", "softplus", "kda"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_gated_delta_net(gate, is_packed):
    q, k, v = normal(2, 3, 2, 4), normal(2, 3, 2, 4, seed=1), normal(2, 3, 4, 6)
    qkv = (np.concatenate([x.reshape(2, 3, -1) for x in (q, k, v)], -1), None, None) if is_packed else (q, k, v)
    rates = (None, None) if gate == "none" else (Fixed(normal(4)), Fixed(normal(4, seed=1)))
    inputs = *qkv, None, -abs(normal(2, 3, 4)), normal(2, 3, 4, seed=1), normal(2, 4, 6, 4), *rates
    agrees(MS + "GatedDeltaNet", *inputs, gate_activation=gate, beta_activation="sigmoid", qk_l2_norm=1, outputs=2)


@pytest.mark.parametrize(
    "options",
    [{}, {"mrope_layout": 1}, {"interleaved": 1, "scale": 2.0}, {"rotary_embedding_dim": 16, "num_heads": 1}],
    ids=str,
)
def test_rotary_embedding_with_three_positions(options):
    tables = Fixed(np.cos(normal(9, 8))), Fixed(np.sin(normal(9, 8)))
    options = {"num_heads": 2, "mrope_section": [4, 2, 2], **options}
    agrees(MS + "MRotaryEmbedding", normal(2, 3, 32), integers(0, 9, 3, 2, 3), *tables, **options)


SMALL = {
    "LinearAttentionGate": ((normal(1, 3, 2), normal(2), normal(2, seed=1), normal(1, 3, 2, seed=1)), {"outputs": 2}),
    "GatedRMSNorm": ((normal(2, 3, 8), Fixed(normal(4)), normal(2, 3, 8, seed=1)), {"activation": "sigmoid"}),
    "GatedAdd": ((normal(2, 3, 8), normal(2, 3, 8, seed=1), normal(2, 3, 1)), {}),
    "ScaledSiLU": ((normal(2, 8),), {"alpha": 0.5}),
    "Inverse": ((normal(2, 3, 3) + 4 * np.eye(3, dtype=np.float32),), {}),
    "Trilu": ((normal(3, 4), np.array(1)), {"upper": 0}),
    "GatherND": ((normal(3, 4), np.array([[2, 1], [0, 3]])), {}),
    "GridSample": ((normal(1, 2, 3, 4), normal(1, 2, 2, 2)), {"align_corners": 1}),
}


@pytest.mark.parametrize("op", SMALL)
def test_small_operator(op):
    agrees(MS + op, *SMALL[op][0], **SMALL[op][1])


def test_operators_of_gpu_exports_are_their_definitions():
    x, w, skip, scale = normal(1, 3, 3, 4), normal(2, 2, 2, 4), normal(1, 4), normal(4)
    (expected,) = run("Conv", x.transpose(0, 3, 1, 2).copy(), w.transpose(0, 3, 1, 2).copy())
    agrees(MS + "NhwcConv", x, w, expected=[expected.transpose(0, 2, 3, 1)])
    total = x + skip + scale
    (normed,) = run(MS + "GroupNorm", total, scale, scale, groups=2, activation=1)
    agrees(
        MS + "SkipGroupNorm", x, scale, scale, skip, scale, groups=2, activation=1, outputs=2, expected=[normed, total]
    )
    model, feeds = one_node(MS + "FastGelu", x @ w[0, 0].T)
    agrees(MS + "GemmFastGelu", x, w[0, 0].T.copy(), expected=oracle(model).run(None, feeds))


def test_a_singular_matrix_is_an_error():
    with pytest.raises(errors.InvalidArgument, match=r"'it'.*singular"):
        run(MS + "Inverse", np.ones((2, 2), np.float32))


@pytest.mark.parametrize(
    ("op", "advice"),
    [
        ("WhisperBeamSearch", "ferrule generate"),
        ("PagedAttention", "without use_paged_attention"),
        ("AttnLSTM", "standard operators"),
    ],
)
def test_an_absent_operator_is_named_with_what_to_export(op, advice):
    with pytest.raises(errors.NotImplemented, match=f"{op} .*'it'. To do without it, .*{advice}"):
        run(MS + op, normal(2))
