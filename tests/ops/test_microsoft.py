"""The com.microsoft operators, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

from ferrule import errors
from ops.harness import Fixed, agrees, assert_same, integers, normal, one_node, oracle, run, session

MS = "com.microsoft."


def int32(data):
    return np.array(data, np.int32)


def codes(*shape, dtype=np.uint8):
    # Weights stay under 7 bits, since onnxruntime saturates wider products on AVX2.
    return integers(*((0, 256) if dtype == np.uint8 else (-64, 64)), *shape, dtype=dtype)


MASKS = {
    "none": None,
    "lengths": int32([5, 3]),
    "ends and starts": int32([5, 4, 1, 0]),
    "keys": int32([[1, 1, 0, 1, 1], [1, 0, 1, 0, 0]]),
    "pairs": integers(0, 2, 2, 5, 5, dtype=np.int32) | np.eye(5, dtype=np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask):
    inputs = normal(2, 5, 6), Fixed(normal(6, 28)), Fixed(normal(28)), MASKS[mask], None, normal(1, 2, 5, 5)
    agrees(MS + "Attention", *inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 12], scale=0.3)


def test_attention_with_a_past():
    inputs = normal(2, 3, 8), Fixed(normal(8, 24)), Fixed(normal(24)), MASKS["keys"], normal(2, 2, 2, 2, 4)
    agrees(MS + "Attention", *inputs, num_heads=2, unidirectional=1, outputs=2)


def test_quantized_attention():
    weights = Fixed(codes(8, 24, dtype=np.int8))
    inputs = codes(2, 5, 8), weights, Fixed(normal(24)), 0.01, Fixed(0.02), MASKS["lengths"], np.uint8(120)
    agrees(MS + "QAttention", *inputs, num_heads=2)


@pytest.mark.parametrize("mask", ["none", "lengths", "keys"])
def test_multi_head_attention(mask):
    inputs = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12), Fixed(normal(28)), MASKS[mask]
    agrees(MS + "MultiHeadAttention", *inputs, num_heads=2)


def test_multi_head_attention_with_caches():
    q, k, v = (normal(2, 3, 8, seed=i) for i in range(3))
    past = normal(2, 2, 4, 4), normal(2, 2, 4, 4, seed=1)
    agrees(MS + "MultiHeadAttention", q, k, v, None, None, None, *past, num_heads=2, unidirectional=1, outputs=3)
    agrees(MS + "MultiHeadAttention", q, *past, num_heads=2)


def grouped(batch, length, past, ends, *extra, packed=False, **options):
    q, k, v = normal(batch, length, 64), normal(batch, length, 32), normal(batch, length, 32, seed=1)
    qkv = (np.concatenate([q, k, v], -1), None, None) if packed else (q, k, v)
    held = np.arange(past)[:, None] < (np.array(ends) + 1 - length).reshape(-1, 1, 1, 1)
    caches = [normal(batch, 2, past, 16, seed=i) * held for i in (0, 1)]
    angles = normal(20, 8)
    rotary = (Fixed(np.cos(angles)), Fixed(np.sin(angles))) if options.get("do_rotary") else (None, None)
    inputs = *qkv, *caches, int32(ends), int32(past + length), *rotary, *extra
    agrees(MS + "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1, "packed": True},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 3},
        {"softcap": 1.5, "scale": 0.4},
        {"smooth_softmax": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("step", [(2, 5, 0, [4, 4]), (2, 1, 6, [6, 3]), (1, 3, 4, [6])], ids=str)
def test_group_query_attention(step, options):
    grouped(*step, **options)


def test_group_query_attention_with_positions_bias_and_sinks():
    extra = np.array([[9, 2, 5]]), normal(1, 4, 3, 7), Fixed(normal(4))
    grouped(1, 3, 4, [6], *extra, do_rotary=1, local_window_size=4)


def test_group_query_attention_on_a_prompt_padded_on_the_right():
    inputs = normal(2, 5, 48), None, None, normal(2, 1, 0, 16), normal(2, 1, 0, 16), int32([4, 1]), int32(5)
    model, feeds = one_node(MS + "GroupQueryAttention", *inputs, num_heads=1, kv_num_heads=1, outputs=3)
    is_real = np.arange(5) <= inputs[5][:, None]
    assert_same(session(model).run(None, feeds)[0][is_real], oracle(model).run(None, feeds)[0][is_real])


@pytest.mark.parametrize("capacity", [4, 6])
@pytest.mark.parametrize("extra", [{}, {"do_rotary": 1, "smooth_softmax": 1}], ids=["plain", "rotary"])
def test_a_sliding_cache_gives_what_a_whole_one_gives(capacity, extra):
    def stepper(rows, **options):
        caches = [np.zeros((1, 1, rows, 16), np.float32)] * 2
        tables = Fixed(np.cos(normal(20, 8))), Fixed(np.sin(normal(20, 8)))
        inputs = normal(1, 1, 64), None, None, *caches, int32([0]), int32(1), *tables, None, normal(1, 2, 1, 1)
        options |= {"num_heads": 2, "kv_num_heads": 1, "local_window_size": 4, "outputs": 3, "dynamic": True}
        return one_node(MS + "GroupQueryAttention", *inputs, **options, **extra)[0], caches

    (sliding, ours), (whole, theirs) = stepper(capacity, sliding_window_cache=1), stepper(0)
    running, reference, total = session(sliding), oracle(whole), 0
    for length in (3, 1, 1, 7, 1, 1, 1, 2):
        total += length
        feeds = {"x0": normal(1, length, 64, seed=total), "x5": int32([total - 1]), "x6": int32(total)}
        feeds["x10"] = normal(1, 2, length, total)
        y, *ours = running.run(None, feeds | {"x3": ours[0], "x4": ours[1]})
        expected, *theirs = reference.run(None, feeds | {"x3": theirs[0], "x4": theirs[1]})
        assert_same(y, expected)
        kept = total if total <= capacity else total + (capacity - total) // (capacity - 3) * (capacity - 3)
        assert_same([x[:, :, :kept] for x in ours], [x[:, :, -kept:] for x in theirs])


@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("bits", [8, 4])
def test_group_query_attention_with_a_quantized_cache(kind, bits):
    caches = [codes(1, 2, 4, 2 * bits, dtype=np.int8 if bits == 8 else np.uint8)] * 2
    scales = [
        Fixed((abs(normal(*((1,) if kind == "PER_TENSOR" else (2, 1, 16)), seed=n)) + 1) / 2**bits) for n in (0, 1)
    ]
    inputs = normal(1, 2, 128), None, None, *caches, int32([5]), int32(6), *[None] * 5, *scales
    options = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    agrees(MS + "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, tolerance=1e-4, **options)


@pytest.mark.parametrize("mode", [1, 2])
def test_group_query_attention_gives_its_scores(mode):
    inputs = normal(1, 3, 128), None, None, normal(1, 2, 4, 16), normal(1, 2, 4, 16), int32([6]), int32(7)
    agrees(MS + "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=4, qk_output=mode)


def test_a_padded_chunk_gives_what_its_real_tokens_give():
    x, caches = normal(1, 5, 128), (normal(1, 2, 6, 16), normal(1, 2, 6, 16, seed=1))
    rest = None, None, *caches, int32([5]), int32(6), Fixed(np.cos(normal(6, 8))), Fixed(np.sin(normal(6, 8)))
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "do_rotary": 1, "local_window_size": 3}
    y, *held = run(MS + "GroupQueryAttention", x, *rest, *[None] * 7, int32([2]), **options)
    assert_same([y[:, :2], *held], run(MS + "GroupQueryAttention", x[:, :2].copy(), *rest, **options))


def test_group_query_attention_refuses_a_position_past_its_cache():
    inputs = normal(1, 1, 48), None, None, normal(1, 1, 2, 16), normal(1, 1, 2, 16), int32([7]), int32(3)
    with pytest.raises(errors.InvalidArgument, match="index 7"):
        run(MS + "GroupQueryAttention", *inputs, num_heads=1, kv_num_heads=1, outputs=3)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [[2], [[4, 0, 1], [3, 3, 2]]], ids=str)
def test_rotary_embedding(positions, interleaved):
    tables = Fixed(normal(9, 2)), Fixed(normal(9, 2, seed=1))
    agrees(MS + "RotaryEmbedding", normal(2, 3, 12), positions, *tables, interleaved=interleaved)
    partial = {"rotary_embedding_dim": 4, "num_heads": 5, "interleaved": interleaved}
    agrees(MS + "RotaryEmbedding", normal(2, 5, 3, 6), positions, *tables, **partial)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("depth", [96, 70])
def test_matmul_n_bits(bits, has_zero_points, depth):
    zero_points = Fixed(codes(5, -(-3 * bits // 8))) if has_zero_points else None
    weights = Fixed(codes(5, 3, 4 * bits)), Fixed(normal(5, 3) / 2**bits), zero_points, None, Fixed(normal(5))
    agrees(MS + "MatMulNBits", normal(2, 3, depth), *weights, K=depth, N=5, bits=bits, block_size=32)


def test_matmul_n_bits_with_real_zero_points_and_reordered_groups():
    groups = np.random.default_rng(0).permutation(64).astype(np.int32) // 32
    weights = Fixed(codes(5, 2, 16)), Fixed(normal(5, 2) / 16)
    for extra in ([Fixed(normal(5, 2, seed=1) + 8)], [None, Fixed(groups)]):
        agrees(MS + "MatMulNBits", normal(3, 64), *weights, *extra, K=64, N=5, bits=4, block_size=32)


def test_matmul_n_bits_refuses_short_weights():
    with pytest.raises(errors.FerruleError, match=r"'it'.*must have 160 elements"):
        run(MS + "MatMulNBits", normal(3, 64), Fixed(codes(5, 2, 8)), Fixed(normal(10)), K=64, N=5, block_size=32)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_gather_block_quantized(has_zero_points):
    op, indices = MS + "GatherBlockQuantized", [[3, -1], [0, 17]]
    zero_points = Fixed(codes(32, 2)) if has_zero_points else None
    agrees(op, Fixed(codes(32, 24)), indices, Fixed(normal(32, 3)), zero_points, block_size=16)
    data = Fixed(integers(-8, 8, 32, 48).astype(ml_dtypes.int4))
    for axis, shape in enumerate([(2, 48), (32, 3)]):
        zero_points = Fixed(integers(-8, 8, *shape).astype(ml_dtypes.int4)) if has_zero_points else None
        agrees(op, data, indices, Fixed(normal(*shape)), zero_points, block_size=16, quantize_axis=axis)


X, SKIP, GAMMA, BETA, BIAS = normal(2, 3, 8), normal(2, 3, 8, seed=1), *(Fixed(normal(8, seed=i)) for i in range(3))
IMAGE, IDS = normal(2, 4, 5, 6), integers(0, 9, 2, 3, dtype=np.int32)
TABLES = [Fixed(normal(9, 8, seed=i)) for i in range(3)]
WEIGHTS, COLUMNS = Fixed(codes(8, 5, dtype=np.int8)), Fixed(np.abs(normal(5)) / 100)

FLOAT_CASES = {
    "Gelu": ([X], {}),
    "BiasGelu": ([X, BIAS], {}),
    "FastGelu": ([X, BIAS], {}),
    "QuickGelu": ([X], {"alpha": 1.3}),
    "SkipLayerNormalization": ([X, SKIP, GAMMA, BETA, BIAS], {}),
    "SkipSimplifiedLayerNormalization": ([X, SKIP, GAMMA, BIAS], {"epsilon": 0.1}),
    "EmbedLayerNormalization": ([IDS, IDS // 5, *TABLES, GAMMA, BETA, int32([[1, 1, 0], [1, 0, 0]])], {"outputs": 3}),
    "FusedMatMul": ([normal(4, 2, 3), normal(2, 5, 4)], {"transA": 1, "transBatchA": 1, "transB": 1, "alpha": 0.5}),
    "FusedGemm": ([X[0], normal(8, 5), normal(5)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    "FusedConv": ([IMAGE, Fixed(normal(3, 4, 2, 2))], {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
    "CDist": ([X[0], X[1]], {"metric": "euclidean"}),
    "DynamicQuantizeMatMul": ([X, WEIGHTS, COLUMNS, None, Fixed(normal(5))], {}),
    "MatMulIntegerToFloat": ([codes(2, 3, 8), WEIGHTS, [0.02], COLUMNS, np.uint8([100])], {}),
    "MurmurHash3": ([["", "a", "São Paulo", "four"]], {"seed": 42, "positive": 0}),
}


@pytest.mark.parametrize("op", FLOAT_CASES)
def test_fused_operator(op):
    agrees(MS + op, *FLOAT_CASES[op][0], **FLOAT_CASES[op][1])


def test_quantized_embed_layer_normalization():
    tables = [Fixed(codes(*shape)) for shape in [(9, 8), (4, 8), (2, 8), (8,), (8,)]]
    factors = [Fixed(0.01 * i) for i in range(1, 6)] + [Fixed(np.uint8(120 + i)) for i in range(5)]
    mask = int32([[1, 1, 0], [1, 0, 0]])
    agrees(MS + "QEmbedLayerNormalization", IDS, IDS // 5, *tables, mask, *factors, outputs=2)


def test_operators_that_onnxruntime_lacks_on_the_cpu_are_their_definitions():
    agrees(MS + "BiasAdd", X, BIAS, SKIP, expected=[X + BIAS.data + SKIP])
    left, right = np.split(X + BIAS.data, 2, -1)
    agrees(MS + "BiasSplitGelu", X, BIAS, expected=[left * run("Gelu", right)[0]])
    groups = X.reshape(2, 3, 2, 4)
    unit = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    y = (unit.reshape(X.shape) * GAMMA.data + BETA.data)[:, None]
    agrees(MS + "GroupNorm", X[:, None], GAMMA, BETA, groups=2, activation=1, expected=[y / (1 + np.exp(-y))])
    inputs = np.uint8([[10, 20, 33]]), 0.5, np.uint8(1), 2.0, np.uint8(7)
    agrees(MS + "QLinearReduceMean", *inputs, axes=[1], keepdims=0, expected=[np.uint8([12])])


def test_simplified_layer_normalization():
    agrees("SimplifiedLayerNormalization", X, GAMMA, epsilon=0.01, outputs=2)


A, B = [codes(2, 4, 5, 6), Fixed(0.03), Fixed(np.uint8(120))], [codes(1, 4, 5, 6), Fixed(0.02), Fixed(np.uint8(90))]
OUT = [Fixed(0.041), Fixed(np.uint8(101))]
QUANTIZED_CASES = {
    "QLinearAdd": ([*A, *B, *OUT], {}),
    "QLinearMul": ([*A, *B, *OUT], {}),
    "QLinearSigmoid": ([*A, *OUT], {}),
    "QLinearLeakyRelu": ([*A, *OUT], {"alpha": 0.2}),
    "QLinearAveragePool": ([*A, *OUT], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "channels_last": 1}),
    "QLinearGlobalAveragePool": ([*A, *OUT], {"channels_last": 0}),
    "QLinearSoftmax": ([*A, Fixed(1 / 256), Fixed(np.uint8(0))], {"axis": 1}),
    "QLinearConcat": ([*OUT, *A, *B], {"axis": 0}),
    "QLinearConv": (
        [*A, Fixed(codes(3, 6, 2, 2, dtype=np.int8)), Fixed(0.002), Fixed(np.int8(0)), *OUT],
        {"channels_last": 1},
    ),
    "QLinearWhere": ([IMAGE > 0, *A, *B, *OUT], {}),
    "QGemm": ([codes(3, 8), *A[1:], WEIGHTS, COLUMNS, Fixed(np.zeros(5, np.int8)), int32([9] * 5), *OUT], {}),
}


@pytest.mark.parametrize("op", QUANTIZED_CASES)
def test_quantized_operator_is_within_one_code(op):
    inputs, attributes = QUANTIZED_CASES[op]
    extra = {"attributes": {"opset": 13}} if op == "QLinearSoftmax" else {}
    agrees(MS + op, *inputs, tolerance=1, **attributes, **extra)


def test_quantized_lstm_is_the_lstm_of_its_decoded_weights():
    w, r, scale = codes(2, 8, 12, dtype=np.int8), codes(2, 3, 12, dtype=np.int8), np.abs(normal(2, 12)) / 100
    factors, options = [Fixed(scale), Fixed(np.zeros((2, 12), np.int8))], {"hidden_size": 3, "outputs": 3}
    inputs = X, Fixed(w), Fixed(r), *[None] * 5, *factors, *factors
    decoded = [(m * scale[:, None]).transpose(0, 2, 1) for m in (w, r)]
    expected = run("LSTM", X, *decoded, direction="bidirectional", **options)
    agrees(MS + "DynamicQuantizeLSTM", *inputs, direction="bidirectional", expected=expected, **options)
    # onnxruntime also rounds the activations to 8 bits.
    agrees(MS + "DynamicQuantizeLSTM", *inputs, direction="bidirectional", tolerance=0.02, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"tokenexp": r"[\p{L}']+|\pN"},
        {"separators": [r"\P{Ll}"]},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": "[[:alpha:]]+"},
        {"separators": [" ", "[,;]"]},
        {"separators": [""]},
    ],
    ids=str,
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokenizer(options, mark):
    texts = [["It's 5 o'clock, Zoë;  go", ""], ["京都 ab", "a"]]
    agrees(MS + "Tokenizer", texts, mark=mark, mincharnum=1, pad_value="#", **options)
