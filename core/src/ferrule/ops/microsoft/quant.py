"""Quantized operators in onnxruntime's forms."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Array, Builder, Checker, Constant, DType, TensorType, Value, dims
from ferrule.graph.rules import composite, decomposition, type_rule
from ferrule.ops.common import (
    FLOATS,
    INDICES,
    Ints,
    cast,
    move_axis,
    positions,
    reshape,
    section,
    transpose,
    widen,
    with_size,
)
from ferrule.ops.microsoft.attention import attend_packed
from ferrule.ops.microsoft.fused import mask_lengths
from ferrule.ops.packing import unpack_bits
from ferrule.ops.quant import scaled_product


@type_rule("com.microsoft.MatMulNBits")
def matmul_n_bits_type(
    check: Checker,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> TensorType:
    """`a @ w.T`, where each of the N rows of `w` is `(code - zero point) * scale`, in blocks along K.

    Only the sizes of the weights' tensors count, not their shapes. `b` is [N, blocks, block_size * bits / 8], with
    the first code in a byte's lowest bits. `scales` is [N, blocks]. Zero points are like `scales`, or uint8 and packed
    like codes with each row padded to a byte; the default is 2 ** (bits - 1). `g_idx` gives each column's block.
    """
    check.choice("bits", bits, 2, 4, 8)
    check.positive(K=K, N=N, block_size=block_size)
    if weight_prepacked:
        raise Unsupported(f"{check.subject}: its weights are packed for one GPU kernel; export them unpacked")
    dtype = check.dtype(a, scales, bias, among=FLOATS)
    blocks = dims.ceildiv(K, block_size)
    check.dtype(b, among=[DType.UINT8])
    check.equal(a.shape[check.axis(-1, a.rank)], K, "the input has the shape {}, but K is {}", a.shape, K)
    expected = [(b, N * blocks * check.quotient(block_size * bits, 8, "a block's bits")), (scales, N * blocks)]
    if zero_points is not None:
        is_packed = check.dtype(zero_points, among=[DType.UINT8, dtype]) is DType.UINT8
        expected.append((zero_points, N * (dims.ceildiv(blocks * bits, 8) if is_packed else blocks)))
    for value, size in expected:
        check.equal(value.size, size, "'{}' has the shape {}, but must have {} elements", value.name, value.shape, size)
    if g_idx is not None:
        check.dtype(g_idx, among=INDICES)
        check.shape(g_idx, K if g_idx.size == K else blocks * block_size)
    if bias is not None:
        check.shape(bias, N)
    return TensorType(dtype, with_size(a.shape, -1, N))


@decomposition("com.microsoft.MatMulNBits")
def matmul_n_bits(
    g: Builder,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None,
    g_idx: Value | None,
    bias: Value | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int,
    **_: object,
) -> Value:
    x = widen(g, a)
    blocks = dims.ceildiv(K, block_size)
    codes = cast(g, unpack_bits(g, reshape(g, b, [N, blocks, block_size * bits // 8]), bits), x.dtype)
    if zero_points is not None and zero_points.dtype is DType.UINT8:
        rows = reshape(g, zero_points, [N, dims.ceildiv(blocks * bits, 8)])
        zero_points = section(g, unpack_bits(g, rows, bits), 1, 0, blocks)

    def per_code(factors: Value) -> Value:
        factors = reshape(g, cast(g, factors, x.dtype), [N, blocks, 1])
        if g_idx is None:
            return factors
        padded = g.Pad(g_idx, [0, blocks * block_size - g_idx.size])
        return reshape(g, g.Gather(factors, padded, axis=1), codes.shape)

    w = (codes - (2 ** (bits - 1) if zero_points is None else per_code(zero_points))) * per_code(scales)
    y = x @ transpose(g, section(g, reshape(g, w, [N, blocks * block_size]), 1, 0, K), 1, 0)
    return cast(g, y if bias is None else y + widen(g, bias), a.dtype)


# bitsandbytes' codes: a tiny float, and the quantiles of a normal distribution.
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


@composite("com.microsoft.MatMulBnb4", inline=True)
def matmul_bnb4(
    g: Builder,
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """The codes are not evenly spaced, so no kernel multiplies by them: the weight is decoded when the model loads."""
    g.check.choice("quant_type", quant_type, 0, 1)
    g.check.positive(K=K, N=N, block_size=block_size)
    g.check.dtype(b, among=[DType.UINT8])
    for value, size in ((b, dims.ceildiv(N * K, 2)), (absmax, dims.ceildiv(N * K, block_size))):
        g.check.equal(
            value.size, size, "'{}' has the shape {}, but must have {} elements", value.name, value.shape, size
        )
    if b.constant is None or absmax.constant is None:
        raise Unsupported(f"{g.check.subject}: its weight is not a constant; export the model with its weights in it")
    key = "bnb4", b.constant.key, absmax.constant.key, K, N, block_size, quant_type, transB

    def decode() -> Array:
        packed = b.read({}).reshape(-1, 1)
        codes = np.concatenate([packed >> 4, packed & 15], axis=1).reshape(-1)[: N * K]
        peaks = absmax.read({}).astype(np.float32).repeat(block_size)[: N * K]
        weight = (np.array(_NF4 if quant_type else _FP4, np.float32)[codes] * peaks).reshape(N, K)
        return weight.T if transB else weight

    weight = Constant(DType.FLOAT, (K, N) if transB else (N, K), decode, key)
    return cast(g, widen(g, a) @ Value.of(weight), a.dtype)


@composite("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    g: Builder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the chosen rows are decoded. uint8 data packs its codes along the last axis."""
    check = g.check
    check.choice("bits", bits, 2, 4, 8)
    check.positive(block_size=block_size)
    is_packed = check.dtype(data, zero_points, among=[DType.UINT8, DType.INT4, DType.UINT4]) is DType.UINT8
    axis = check.axis(gather_axis, data.rank)
    blocked = check.axis(quantize_axis, data.rank)
    check.rank(scales, data.rank)
    if is_packed and axis == data.rank - 1:
        check.fail("packed codes cannot be gathered along the last axis")
    codes = g.Gather(data, indices, axis=axis)
    blocks = indices
    if axis == blocked:
        blocks = g.Where(g.Less(indices, 0), indices + data.shape[axis], indices) / block_size
    scale = g.Gather(scales, blocks, axis=axis)
    zero = zero_points and g.Gather(zero_points, blocks, axis=axis)
    if is_packed:
        codes = unpack_bits(g, codes, bits)
        usual = g.constant(2 ** (bits - 1), DType.UINT8)
        zero = usual if zero is None else section(g, unpack_bits(g, zero, bits), -1, 0, scale.shape[-1])
    if axis == blocked:
        centred = cast(g, codes, DType.FLOAT) - (0 if zero is None else cast(g, zero, DType.FLOAT))
        return cast(g, centred * widen(g, scale), scales.dtype)
    moved = blocked if blocked < axis else blocked + indices.rank - 1
    return g.DequantizeLinear(codes, scale, zero, axis=moved, block_size=block_size)


@composite("com.microsoft.MatMulIntegerToFloat", inline=True)
def matmul_integer_to_float(
    g: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = scaled_product(g, a, a_scale, a_zero_point, b, b_scale, b_zero_point)
    return cast(g, y if bias is None else y + widen(g, bias), a_scale.dtype)


@composite("com.microsoft.DynamicQuantizeMatMul", inline=True)
def dynamic_quantize_matmul(
    g: Builder, a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero_point = g.emit("DynamicQuantizeLinear", a, outputs=3)
    return matmul_integer_to_float(g, codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@composite("com.microsoft.QAttention")
def quantized_attention(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    qkv = matmul_integer_to_float(g, x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return attend_packed(g, qkv, mask_index, past, None, **attributes)


@composite("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    g: Builder, ids: Value, segments: Value | None = None, *others: Value, epsilon: float = 1e-12
) -> list[Value]:
    """`others` are the three tables, gamma and beta; the mask; their five scales; and their five zero points."""
    tables = others[:5]
    mask = others[5]
    scales = others[6:11]
    zero_points = others[11:]
    words, places, kinds, gamma, beta = zip(tables, scales, zero_points, strict=True)

    def rows(table: tuple[Value, ...], indices: Value) -> Value:
        return g.DequantizeLinear(g.Gather(table[0], indices), *table[1:])

    total = rows(words, ids) + rows(places, positions(g, g.check.rank(ids, 2)[1]))
    total = total if segments is None else total + rows(kinds, segments)
    y = g.LayerNormalization(total, g.DequantizeLinear(*gamma), g.DequantizeLinear(*beta), epsilon=epsilon)
    return [y, mask_lengths(g, mask, ids.shape[0])]


@composite("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(g: Builder, x: Value, w: Value, r: Value, *others: Value, **attributes: Any) -> list[Value]:
    """The weights are decoded, and the activations stay in floating point, which is closer to the original."""
    *usual, w_scale, w_zero_point, r_scale, r_zero_point = others

    def decoded(codes: Value, scale: Value, zero_point: Value) -> Value:
        shape = [g.check.rank(codes, 3)[0], scale.shape[1] if scale.rank == 2 else 1, 1]
        centred = cast(g, transpose(g, codes, 0, 2, 1), x.dtype) - reshape(g, cast(g, zero_point, x.dtype), shape)
        return centred * reshape(g, scale, shape)

    w = decoded(w, w_scale, w_zero_point)
    r = decoded(r, r_scale, r_zero_point)
    return g.emit("LSTM", x, w, r, *usual, outputs=g.check.output_count, **attributes)


@composite("com.microsoft.QGemm")
def quantized_gemm(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a = transpose(g, a, 1, 0) if transA else a
    b = transpose(g, b, 1, 0) if transB else b
    total = g.MatMulInteger(a, b, a_zero_point, b_zero_point)
    y = cast(g, total if c is None else total + c, DType.FLOAT) * (a_scale * b_scale * alpha)
    return y if y_scale is None else g.QuantizeLinear(y, y_scale, y_zero_point)


@composite("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear", inline=True)
def standard_twin(g: Builder, *inputs: Value, **attributes: Any) -> Value:
    return g.emit(g.check.op.rpartition(".")[2], *inputs, **attributes)[0]


def _requantized(g: Builder, y: Value, like: Value, scale: Value, zero_point: Value | None = None) -> Value:
    return g.QuantizeLinear(y, scale, zero_point or g.constant(0, like.dtype))


@composite("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(g: Builder, a: Value, a_scale: Value, *others: Value) -> Value:
    a_zero_point, b, b_scale, b_zero_point, *result = others
    operands = g.DequantizeLinear(a, a_scale, a_zero_point), g.DequantizeLinear(b, b_scale, b_zero_point)
    return _requantized(g, g.emit(g.check.op.partition("QLinear")[2], *operands)[0], a, *result)


@composite("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu", "com.microsoft.QLinearAveragePool")
@composite("com.microsoft.QLinearGlobalAveragePool")
def qlinear_unary(g: Builder, x: Value, scale: Value, *others: Value, channels_last: int = 0, **options: Any) -> Value:
    y = g.DequantizeLinear(move_axis(g, x, -1, 1) if channels_last else x, scale, others[0])
    y = _requantized(g, g.emit(g.check.op.partition("QLinear")[2], y, **options)[0], x, *others[1:])
    return move_axis(g, y, 1, -1) if channels_last else y


@composite("com.microsoft.QLinearSoftmax")
def qlinear_softmax(g: Builder, x: Value, scale: Value, *others: Value, opset: int, axis: int = -1) -> Value:
    y = g.DequantizeLinear(x, scale, others[0])
    y = g.Softmax(y, axis=axis) if opset >= 13 else g.emit("ferrule.OverTrailingAxes", y, op="Softmax", axis=axis)[0]
    return _requantized(g, y, x, *others[1:])


@composite("com.microsoft.QLinearReduceMean")
def qlinear_mean(g: Builder, x: Value, scale: Value, *others: Value, axes: Ints, keepdims: int) -> Value:
    return _requantized(
        g, g.ReduceMean(g.DequantizeLinear(x, scale, others[0]), axes, keepdims=keepdims), x, *others[1:]
    )


def _dequantized(g: Builder, triples: tuple[Value, ...]) -> list[Value]:
    return [g.DequantizeLinear(*triples[i : i + 3]) for i in range(0, len(triples), 3)]


@composite("com.microsoft.QLinearConcat")
def qlinear_concat(g: Builder, scale: Value, zero_point: Value, *triples: Value, axis: int) -> Value:
    return g.QuantizeLinear(g.Concat(*_dequantized(g, triples), axis=axis), scale, zero_point)


@composite("com.microsoft.QLinearWhere")
def qlinear_where(g: Builder, condition: Value, *others: Value) -> Value:
    return g.QuantizeLinear(g.Where(condition, *_dequantized(g, others[:6])), *others[6:])


@composite("com.microsoft.QLinearConv")
def qlinear_conv(g: Builder, x: Value, *others: Value, channels_last: int = 0, **geometry: Any) -> Value:
    y = g.QLinearConv(move_axis(g, x, -1, 1) if channels_last else x, *others, **geometry)
    return move_axis(g, y, 1, -1) if channels_last else y
