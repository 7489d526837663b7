"""For each operator whose output shape is computed, a recipe for a random node.

A recipe draws its attributes from `d.pick` and `d.number`, and its sizes from `d.size`. The two have separate seeds,
so that one model with free sizes meets several feeds.
"""

from __future__ import annotations

import numpy as np
from onnx import numpy_helper

from ops.harness import Fixed

RECIPES = {}
MS, ML = "com.microsoft.", "ai.onnx.ml."


class Draw:
    def __init__(self, op: str, node_seed: int, feed_seed: int) -> None:
        self.op = op
        self._node = np.random.default_rng([*op.encode(), node_seed])
        self._feed = np.random.default_rng([*op.encode(), node_seed, feed_seed])

    def pick(self, *choices):
        return choices[self._node.integers(len(choices))]

    def number(self, low, high):
        return int(self._node.integers(low, high + 1))

    def numbers(self, low, high, count):
        return [self.number(low, high) for _ in range(count)]

    def flag(self):
        return self.number(0, 1)

    def weight(self, *shape):
        return Fixed(np.asarray(self._node.standard_normal(shape), np.float32))

    def fixed_codes(self, *shape):
        return Fixed(self._node.integers(0, 256, shape).astype(np.uint8))

    def size(self, low=1, high=9):
        return int(self._feed.integers(low, high + 1))

    def shape(self, rank, low=1, high=6):
        return [self.size(low, high) for _ in range(rank)]

    def floats(self, *shape):
        return np.asarray(self._feed.standard_normal(shape), np.float32)

    def tensor(self, rank, low=1, high=6):
        return self.floats(*self.shape(rank, low, high))

    def integers(self, low, high, *shape, dtype=np.int64):
        return np.asarray(self._feed.integers(low, high, shape), dtype)

    def codes(self, *shape):
        return self.integers(0, 256, *shape, dtype=np.uint8)

    def words(self, *shape):
        return np.array(["a", "b c", "", "d e f"], object)[self.integers(0, 4, *shape)]

    def given(self, data):
        """As an initializer, or as an input."""
        return Fixed(data) if self.flag() else data

    def broadcasting(self, count):
        """Shapes that broadcast, and that may be empty."""
        shape = self.shape(3, 0, 4)
        return [[1 if self.size(0, 2) == 0 else n for n in shape[self.number(0, 2) :]] for _ in range(count)]

    def image(self, channels=2):
        return self.floats(self.size(1, 2), channels, self.size(3, 12), self.size(3, 12))

    def window(self, *, dilates=True, pads_itself=True):
        found = {"kernel_shape": self.numbers(2, 3, 2), "strides": self.numbers(1, 3, 2)}
        if dilates:
            found["dilations"] = self.numbers(1, 2, 2)
        if pads_itself and self.flag():
            return found | {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        return found | {"pads": self.numbers(0, 1, 4)}


def recipe(*ops):
    def register(function):
        RECIPES.update(dict.fromkeys(ops, function))
        return function

    return register


def quantized(codes):
    return [codes, *FACTORS]


FACTORS = [Fixed(0.05), Fixed(np.uint8(120))]


# Broadcasting


@recipe("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean", "PRelu")
@recipe("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def arithmetic(d):
    return [d.floats(*shape) for shape in d.broadcasting(2)], {}


@recipe("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift", "Mod", "Pow")
def integer_arithmetic(d):
    inputs = [d.integers(1, 5, *shape, dtype=np.uint32) for shape in d.broadcasting(2)]
    return inputs, {"direction": "LEFT"} if d.op == "BitShift" else {}


@recipe("And", "Or", "Xor")
def logic(d):
    return [np.asarray(d.floats(*shape) > 0) for shape in d.broadcasting(2)], {}


@recipe("Where")
def where(d):
    condition, *branches = (d.floats(*shape) for shape in d.broadcasting(3))
    return [np.asarray(condition > 0), *branches], {}


@recipe("StringConcat")
def string_concat(d):
    return [d.words(*shape) for shape in d.broadcasting(2)], {}


@recipe("Expand")
def expand(d):
    own, target = d.broadcasting(2)
    return [d.floats(*own), target], {}


# Shapes


@recipe("Shape")
def shape_of(d):
    return [d.tensor(3, 0)], {"start": d.number(-4, 3), "end": d.number(-4, 4)}


@recipe("Size", "NonZero", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "SequenceConstruct", "Optional")
def no_settings(d):
    return [np.round(d.tensor(d.number(3, 4)))], {}


@recipe("ConstantOfShape")
def constant_of_shape(d):
    return [d.shape(3, 0)], {"value": numpy_helper.from_array(np.float32([2]))}


@recipe("ConstantFill")
def constant_fill(d):
    return [d.tensor(2, 0)], {"extra_shape": d.numbers(1, 3, 2), "value": 2.0, "opset": 8}


@recipe("GivenTensorFill")
def given_tensor_fill(d):
    rows = d.size(1, 3)
    return [d.floats(rows, 6 // rows)], {"values": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], "opset": 8}


@recipe("Reshape")
def reshape(d):
    x = d.floats(d.size(), 2 * d.size(), d.size())
    return [x, d.given(d.pick([0, -1], [-1, 2], [0, 2, -1], [0, 0, -1, 1], [-1]))], {}


@recipe("Flatten")
def flatten(d):
    return [d.tensor(3, 0)], {"axis": d.number(-3, 3)}


@recipe("Squeeze")
def squeeze(d):
    return [d.floats(d.size(1, 2), 1, d.size(1, 2)), d.pick(None, Fixed([1]), [-2])], {}


@recipe("Unsqueeze")
def unsqueeze(d):
    return [d.tensor(2, 0), d.given(d.pick([0], [-1, 1], [3, 0]))], {}


@recipe("Transpose")
def transpose(d):
    return [d.tensor(3, 0)], {"perm": d.pick([1, 0, 2], [2, 0, 1], None)}


@recipe("Tile")
def tile(d):
    return [d.tensor(2, 0), d.given(d.numbers(0, 3, 2))], {}


@recipe("Slice", "DynamicSlice")
def slice_(d):
    bounds = [d.given([d.pick(d.number(-9, 9), d.number(-9, 9), 2**63 - 1, -(2**31)) for _ in "ab"]) for _ in "se"]
    steps = [Fixed([d.pick(1, 2, 3, -1, -2) for _ in "ab"])] if d.op == "Slice" else []
    return [d.tensor(3, 0, 9), *bounds, Fixed([2, 0]), *steps], {}


@recipe("Crop")
def crop(d):
    return [d.image()], {"border": d.numbers(0, 1, 4), "scale": d.pick(None, [2, 1]), "opset": 8}


@recipe("Split")
def split(d):
    count = d.number(2, 4)
    lengths = d.shape(count, 0)
    if d.flag():
        return [d.floats(2, sum(lengths)), lengths], {"axis": 1, "outputs": count}
    return [d.floats(2, d.size(1, 20))], {"axis": 1, "outputs": count, "num_outputs": count}


@recipe("SplitToSequence")
def split_to_sequence(d):
    return [d.tensor(2), d.pick(None, Fixed(2), 3)], {"axis": d.flag(), "keepdims": d.flag()}


@recipe("Concat")
def concat(d):
    rows = d.size(0)
    return [d.floats(rows, d.size(0)) for _ in range(d.number(1, 3))], {"axis": -1}


@recipe("Pad")
def pad(d):
    mode = d.pick("constant", "reflect", "edge", "wrap")
    return [d.tensor(2, 3), d.given(d.numbers(-1, 4, 4))], {"mode": mode}


@recipe("CenterCropPad")
def center_crop_pad(d):
    return [d.tensor(3), d.given(d.numbers(1, 7, 2))], {"axes": [0, 2]}


@recipe("Range")
def range_(d):
    dtype = d.pick(np.int64, np.int32, np.float32)
    return [dtype(d.size(-3, 3)), dtype(d.size(-9, 9)), d.given(dtype(d.pick(1, 2, -3)))], {}


@recipe("DepthToSpace", "SpaceToDepth")
def blocks(d):
    side = d.number(2, 3)
    return [d.floats(1, side * side * d.size(1, 2), side * d.size(), side * d.size())], {"blocksize": side}


@recipe("Pack")
def pack(d):
    return [d.integers(0, 4, d.size(), d.size(), dtype=np.uint8)], {"bits": d.number(2, 5), "opset": 29}


@recipe("Unpack")
def unpack(d):
    count, bits = d.size(), d.pick(2, 4)
    return [d.codes(d.size(), -(-count * bits // 8)), count], {"bits": bits, "opset": 29}


# Indices


@recipe("Gather")
def gather(d):
    return [d.tensor(3, 2), d.integers(-2, 2, *d.shape(d.number(0, 2), 0))], {"axis": d.number(-3, 2)}


@recipe("GatherElements")
def gather_elements(d):
    return [d.tensor(2, 3), d.integers(-3, 3, *d.shape(2, 0, 3))], {"axis": d.flag()}


@recipe("GatherND", MS + "GatherND")
def gather_nd(d):
    x = d.tensor(3, 2)
    return [x, d.integers(0, 2, len(x), d.size(0), d.number(1, 2))], {"batch_dims": d.flag()}


@recipe("TopK")
def top_k(d):
    return [d.tensor(2, 3), d.given([d.number(0, 3)])], {"axis": d.flag(), "outputs": 2}


@recipe("Compress")
def compress(d):
    return [d.tensor(2, 3), d.floats(3) > 0], {"axis": d.pick(None, 0, 1)}


@recipe("Unique")
def unique(d):
    return [d.integers(0, 2, *d.shape(2))], {"axis": d.pick(None, 0, 1), "outputs": 4}


@recipe("OneHot")
def one_hot(d):
    inputs = [d.integers(-3, 5, *d.shape(2, 0)), d.size(), Fixed([0.0, 1.0])]
    return inputs, {"axis": d.number(-3, 2), "opset": d.pick(9, 11)}


@recipe(*(f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Sum", "Prod", "Max", "Min", "Mean")))
@recipe("ReduceSumSquare")
def reduce(d):
    return [np.abs(d.tensor(3, 0, 4)), d.pick(None, Fixed([1]), [0, -1])], {"keepdims": d.flag()}


@recipe("ArgMax", "ArgMin")
def arg(d):
    return [d.tensor(3)], {"axis": d.number(-3, 2), "keepdims": d.flag()}


# Products


@recipe("MatMul", "MatMulInteger", MS + "FusedMatMul", MS + "TransposeMatMul")
def matmul(d):
    make, depth = d.codes if d.op == "MatMulInteger" else d.floats, d.size(0)
    left, right = (shape[:2] for shape in [d.shape(1, 1, 1), d.shape(d.number(0, 2), 1, 3)])
    return [make(*left, d.size(0), depth), make(*right, depth, d.size(0))], {}


@recipe("Gemm", MS + "FusedGemm")
def gemm(d):
    (rows, depth, columns), a, b = d.shape(3), d.flag(), d.flag()
    inputs = [d.floats(*[rows, depth][:: 1 - 2 * a]), d.floats(*[depth, columns][:: 1 - 2 * b]), d.floats(columns)]
    return inputs, {"transA": a, "transB": b, "activation": None if d.op == "Gemm" else "Relu"}


@recipe("GroupedMatMul")
def grouped_matmul(d):
    rows, depth, columns, picks = d.shape(4)
    return [d.floats(rows, depth), d.floats(3, depth, columns), d.integers(0, 3, rows, picks)], {"opset": 29}


@recipe("Einsum")
def einsum(d):
    equation = d.pick("bij,bjk->bki", "ij,kj", "ii,ij->j", "bi,bj->")
    sizes = dict(zip("bijk", d.shape(4), strict=True))
    return [d.floats(*map(sizes.get, term)) for term in equation.split("->")[0].split(",")], {"equation": equation}


@recipe("Det")
def det(d):
    side = d.size(1, 3)
    return [d.floats(d.size(), side, side)], {}


@recipe(MS + "CDist")
def distances(d):
    width = d.size()
    return [d.floats(d.size(), width), d.floats(d.size(), width)], {}


@recipe("QLinearMatMul", MS + "QGemm")
def quantized_product(d):
    rows, depth, columns = d.shape(3)
    bias = [] if d.op == "QLinearMatMul" else [None]
    return [*quantized(d.codes(rows, depth)), *quantized(d.codes(depth, columns)), *bias, *FACTORS], {}


@recipe(MS + "MatMulIntegerToFloat")
def integer_product(d):
    return [d.codes(*d.shape(2), 4), d.fixed_codes(4, 3), 0.01, Fixed(0.02)], {}


@recipe(MS + "DynamicQuantizeMatMul")
def dynamic_product(d):
    return [d.floats(*d.shape(2), 4), d.fixed_codes(4, 3), Fixed(0.02)], {}


@recipe(MS + "MatMulNBits")
def n_bits(d):
    return [d.floats(*d.shape(2), 32), d.fixed_codes(3, 2, 8), d.weight(3, 2)], {"K": 32, "N": 3, "block_size": 16}


@recipe(MS + "GatherBlockQuantized")
def quantized_gather(d):
    return [d.fixed_codes(5, 16), d.integers(0, 5, *d.shape(2)), d.weight(5, 2)], {"block_size": 16}


@recipe(MS + "QLinearAdd", MS + "QLinearMul", MS + "QLinearWhere")
def quantized_broadcast(d):
    first, second, third = d.broadcasting(3)
    condition = [np.asarray(d.floats(*third) > 0)] if d.op.endswith("Where") else []
    return [*condition, *quantized(d.codes(*first)), *quantized(d.codes(*second)), *FACTORS], {}


@recipe(MS + "QLinearConcat")
def quantized_concat(d):
    return [*FACTORS, *quantized(d.codes(d.size(), 2)), *quantized(d.codes(d.size(), 2))], {"axis": 0}


@recipe(MS + "QLinearReduceMean", MS + "QLinearGlobalAveragePool")
def quantized_mean(d):
    options = {"axes": [1], "keepdims": d.flag()} if "Reduce" in d.op else {"channels_last": d.flag()}
    return [*quantized(d.codes(*d.shape(4))), *FACTORS], options


# Windows


@recipe("Conv", MS + "FusedConv")
def conv(d):
    window = d.window()
    return [d.image(), d.weight(3, 2, *window["kernel_shape"])], window


@recipe(MS + "NhwcConv")
def channels_last_conv(d):
    window = d.window()
    return [np.moveaxis(d.image(), 1, -1).copy(), d.weight(3, *window["kernel_shape"], 2)], window


@recipe("ConvTranspose")
def conv_transpose(d):
    window = d.window()
    extra = [d.number(0, stride - 1) for stride in window["strides"]]
    return [d.image(), d.weight(2, 3, *window["kernel_shape"])], window | {"output_padding": extra}


@recipe("ConvInteger", "QLinearConv", MS + "QLinearConv")
def integer_conv(d):
    window = d.window()
    x, w = d.codes(*d.image().shape), d.fixed_codes(3, 2, *window["kernel_shape"])
    return [x, w] if d.op == "ConvInteger" else [*quantized(x), *quantized(w), *FACTORS], window


@recipe("DeformConv")
def deform_conv(d):
    x, stride = d.image(), d.number(1, 3)
    offsets = d.floats(len(x), 8, *((size - 2) // stride + 1 for size in x.shape[2:]))
    return [x, d.weight(3, 2, 2, 2), offsets], {"strides": [stride, stride]}


@recipe("MaxPool", "AveragePool", "LpPool")
def pool(d):
    return [d.image()], d.window() | {"ceil_mode": d.flag(), "outputs": 2 if d.op == "MaxPool" else 1}


@recipe(MS + "QLinearAveragePool")
def quantized_pool(d):
    return [*quantized(d.codes(*d.image().shape)), *FACTORS], d.window(dilates=False) | {"ceil_mode": d.flag()}


@recipe("MaxUnpool")
def max_unpool(d):
    x = d.image()
    return [x, np.arange(x.size).reshape(x.shape)], {"kernel_shape": d.numbers(2, 3, 2), "strides": d.numbers(1, 3, 2)}


@recipe("Col2Im")
def col2im(d):
    image, stride = d.shape(2, 2), d.number(1, 2)
    count = np.prod([(size - 2) // stride + 1 for size in image])
    return [d.floats(1, 4 * d.size(1, 2), count), image, Fixed([2, 2])], {"strides": [stride, stride]}


@recipe("CausalConvWithState", MS + "CausalConvWithState")
def causal_conv(d):
    return [d.floats(d.size(1, 2), 2, d.size(0)), d.weight(2, 1, d.number(1, 4))], {"outputs": 2, "opset": 29}


# In float32, length * (target / length) is less than the target.
_SHORT_OF_THEIR_TARGET = [
    (length, target)
    for length in range(3, 100)
    for target in range(3, 100)
    if np.float32(length) * np.float32(target / length) < target
]


@recipe("Resize")
def resize(d):
    length, target = d.pick(*_SHORT_OF_THEIR_TARGET)
    x = d.floats(d.size(2, 9), length * d.size(1, 3))
    options = {"mode": d.pick("nearest", "linear", "cubic")}
    options["coordinate_transformation_mode"] = d.pick("half_pixel", "half_pixel_symmetric", "align_corners")
    if d.number(0, 2):
        return [x, None, d.given([d.pick(0.7, 1.5, 1 / 1.1), target / length])], options
    policy = d.pick("stretch", "not_larger")
    return [x, None, None, d.given([d.number(2, 9), target])], options | {"keep_aspect_ratio_policy": policy}


@recipe("Upsample")
def upsample(d):
    return [d.image(), Fixed([1.0, 1.0, d.number(12, 30) / 11, d.number(8, 20) / 7])], {"opset": 9}


@recipe("GridSample", MS + "GridSample")
def grid_sample(d):
    x = d.image()
    return [x, d.floats(len(x), *d.shape(2), 2)], {"align_corners": d.flag()}


@recipe("AffineGrid")
def affine_grid(d):
    batch = d.size()
    return [d.floats(batch, 2, 3), [batch, 1, *d.shape(2)]], {"align_corners": d.flag()}


@recipe("RoiAlign")
def roi_align(d):
    count = d.size(0)
    return [d.image(), np.abs(d.floats(count, 4)), np.zeros(count, np.int64)], {"output_height": d.number(1, 3)}


@recipe("MaxRoiPool")
def max_roi_pool(d):
    return [d.image(), np.tile(np.float32([0, 0, 1, 2, 2]), (d.size(), 1))], {"pooled_shape": d.numbers(1, 3, 2)}


@recipe("NonMaxSuppression")
def suppression(d):
    batch, classes, count = d.shape(3)
    return [d.floats(batch, count, 4), d.floats(batch, classes, count), [3], [0.3]], {}


# Signals


@recipe("DFT")
def dft(d):
    inverse = d.flag()
    x = d.floats(d.size(), d.size(2), 1 + inverse)
    return [x, d.pick(None, d.size(2))], {"onesided": d.flag(), "inverse": inverse}


@recipe("STFT")
def stft(d):
    return [d.floats(1, d.size(8, 40), 1), d.given(d.number(1, 5)), d.weight(d.number(2, 8))], {"onesided": d.flag()}


@recipe("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(d):
    return [d.size(2)], {"periodic": d.flag()}


@recipe("MelWeightMatrix")
def mel(d):
    return [d.size(2, 4), d.size(30, 60), 8000, 0.0, 4000.0], {}


# Layers


@recipe("RNN", "GRU", "LSTM")
def recurrent(d):
    gates, ways = {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op], d.number(1, 2)
    options = {"hidden_size": 2, "direction": ("reverse", "bidirectional")[ways - 1], "layout": d.flag(), "outputs": 2}
    return [d.floats(*d.shape(2), 3), d.weight(ways, 2 * gates, 3), d.weight(ways, 2 * gates, 2)], options


@recipe(MS + "DynamicQuantizeLSTM")
def quantized_lstm(d):
    factors = [Fixed([0.01]), Fixed(np.uint8([120]))] * 2
    weights = d.fixed_codes(1, 3, 8), d.fixed_codes(1, 2, 8)
    return [d.floats(*d.shape(2), 3), *weights, *[None] * 5, *factors], {"hidden_size": 2, "outputs": 3}


@recipe("Attention", "ai.onnx.preview.FlexAttention")
def attention(d):
    batch, queries, keys, past, width = d.shape(5, 1, 4)
    inputs = [d.floats(batch, 2, queries, 4), d.floats(batch, 1, keys, 4), d.floats(batch, 1, keys, width)]
    if d.op != "Attention":
        return inputs, {}
    caches = d.floats(batch, 1, past, 4), d.floats(batch, 1, past, width)
    return [*inputs, d.floats(queries, past + keys), *caches], {"is_causal": d.flag(), "outputs": 4}


@recipe("LinearAttention", MS + "LinearAttention")
def linear_attention(d):
    batch, length = d.shape(2)
    inputs = [d.floats(batch, length, width) for width in (4, 4, 2 * d.size())]
    return inputs, {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2, "opset": 29}


@recipe(MS + "GatedDeltaNet")
def gated_delta_net(d):
    batch, length = d.shape(2)
    query, key, value = (d.floats(batch, length, 2, size) for size in (4, 4, 3))
    gates = [-np.abs(d.floats(batch, length, 2)), np.abs(d.floats(batch, length, 2)) / 8]
    return [query, key, value, None, *gates, d.floats(batch, 2, 3, 4)], {"qk_l2_norm": 1, "outputs": 2}


@recipe(MS + "GatedAdd")
def gated_add(d):
    return [d.floats(*shape) for shape in d.broadcasting(3)], {}


@recipe(MS + "GemmFastGelu")
def product_and_gelu(d):
    return [d.floats(*d.shape(2, 0), 3), d.weight(3, 5), d.weight(5)], {}


@recipe(MS + "MatMulBnb4")
def bnb4(d):
    settings = {"K": 16, "N": 3, "block_size": 16, "quant_type": d.flag()}
    return [d.floats(*d.shape(2, 0), 16), d.fixed_codes(24), d.weight(3)], settings


@recipe(MS + "MoE", MS + "QMoE")
def experts(d):
    tokens = d.size()
    layer = [d.weight(3, 4, 4), None] if d.op == MS + "MoE" else [d.fixed_codes(3, 4, 2), d.weight(3, 4), None]
    return [d.floats(tokens, 4), d.floats(tokens, 3), *layer, *layer[:-1]], {"k": d.number(1, 3)}


@recipe(MS + "SkipGroupNorm")
def skip_group_norm(d):
    x = d.floats(*d.shape(3), 4)
    return [x, d.weight(4), d.weight(4), d.floats(len(x), 4)], {"groups": 2, "activation": d.flag(), "outputs": 2}


@recipe(MS + "Attention", MS + "QAttention")
def projected_attention(d):
    batch, length, past = d.shape(3)
    cache = d.floats(2, batch, 2, past, 2)
    if d.op == MS + "Attention":
        inputs = [d.floats(batch, length, 4), d.weight(4, 12), d.weight(12), None, cache]
    else:
        inputs = [d.codes(batch, length, 4), d.fixed_codes(4, 12), d.weight(12), 0.01, 0.002, *[None] * 3, cache]
    return inputs, {"num_heads": 2, "unidirectional": d.flag(), "outputs": 2}


@recipe(MS + "MultiHeadAttention")
def multi_head_attention(d):
    batch, queries, keys, past = d.shape(4)
    inputs = [d.floats(batch, length, 4) for length in (queries, keys, keys)]
    return [*inputs, *[None] * 3, *(d.floats(batch, 2, past, 2) for _ in "kv")], {"num_heads": 2, "outputs": 3}


@recipe(MS + "GroupQueryAttention")
def group_query_attention(d):
    length, past = d.size(), d.size(0)
    caches = [d.floats(1, 1, max(past + d.size(0, 1) * length, 3), 4) for _ in "kv"]
    inputs = [d.floats(1, length, 16), None, None, *caches, np.int32([past + length - 1]), np.int32(past + length)]
    options = {"num_heads": 2, "kv_num_heads": 1, "local_window_size": 3, "sliding_window_cache": d.flag()}
    return inputs, options | {"outputs": 3}


@recipe(MS + "EmbedLayerNormalization")
def embedding(d):
    ids = d.integers(0, 5, *d.shape(2), dtype=np.int32)
    return [ids, None, d.weight(5, 4), d.weight(6, 4), None, d.weight(4), d.weight(4)], {"outputs": 2}


@recipe(MS + "QEmbedLayerNormalization")
def quantized_embedding(d):
    ids = d.integers(0, 5, *d.shape(2), dtype=np.int32)
    tables = [d.fixed_codes(*shape) for shape in [(5, 4), (6, 4), (5, 4), (4,), (4,)]]
    return [ids, ids, *tables, None, *FACTORS[:1] * 5, *FACTORS[1:] * 5], {"outputs": 2}


@recipe("LayerNormalization", "SimplifiedLayerNormalization")
def layer_norm(d):
    return [d.tensor(3, 2), Fixed([1.5])], {"axis": d.number(-3, 2), "outputs": 2}


@recipe(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def skip_layer_norm(d):
    x = d.floats(*d.shape(2), 4)
    return [x, d.floats(*x.shape[1:]), d.weight(4)], {"outputs": 4}


@recipe("BatchNormalization")
def batch_norm(d):
    x = d.tensor(3, 2)
    return [x, *(np.abs(d.floats(x.shape[1])) for _ in range(4))], {"training_mode": 1, "outputs": 3}


@recipe(MS + "BiasSplitGelu")
def split_gelu(d):
    width = 2 * d.size()
    return [d.floats(*d.shape(2), width), d.floats(width)], {}


@recipe("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(d):
    batch, length = d.shape(2)
    return [d.floats(batch, 3, length), d.integers(0, 3, batch, length)], {"reduction": d.pick("none", "mean")}


@recipe("Multinomial")
def multinomial(d):
    return [d.tensor(2)], {"sample_size": d.number(1, 4), "seed": 1.0}


# Text and classical models


@recipe("StringSplit")
def string_split(d):
    return [d.words(*d.shape(2))], {"outputs": 2}


@recipe("StringNormalizer")
def string_normalizer(d):
    return [d.words(d.size())], {"stopwords": ["a"]}


@recipe(MS + "Tokenizer")
def tokenizer(d):
    return [d.words(*d.shape(2))], {"mark": d.flag(), "mincharnum": 1, "pad_value": "#", "separators": [" "]}


@recipe("TfIdfVectorizer")
def tf_idf(d):
    grams = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    pool = {"ngram_indexes": [0, 2], "pool_int64s": [1, 2], "mode": "TF"}
    return [d.integers(0, 3, *d.shape(d.number(1, 2)))], grams | pool


@recipe(ML + "ArrayFeatureExtractor")
def feature_extractor(d):
    return [d.tensor(d.number(1, 2), 2), d.integers(0, 2, d.size())], {}


@recipe(ML + "FeatureVectorizer")
def feature_vectorizer(d):
    rows = d.size()
    return [d.floats(rows, d.size()), d.floats(rows, d.size())], {"inputdimensions": d.numbers(1, 9, 2)}


@recipe(ML + "OneHotEncoder")
def one_hot_encoder(d):
    return [d.integers(0, 3, *d.shape(2))], {"cats_int64s": [2, 0]}


@recipe(ML + "ZipMap")
def zip_map(d):
    return [d.floats(d.size(), 2)], {"classlabels_int64s": [4, 7]}


def _rows(d):
    return [d.floats(d.size(0), 2) if d.flag() else d.floats(2)]


@recipe(ML + "LinearRegressor", ML + "SVMRegressor")
def regressor(d):
    return _rows(d), {"coefficients": [1.0, -2.0], "rho" if "SVM" in d.op else "intercepts": [0.5]}


@recipe(ML + "LinearClassifier", ML + "SVMClassifier")
def classifier(d):
    options = {"coefficients": [1.0, -2.0, 0.5, 3.0], "classlabels_ints": [4, 7], "outputs": 2}
    return _rows(d), options | {"rho" if "SVM" in d.op else "intercepts": [0.5, 1.0]}


@recipe(ML + "TreeEnsembleRegressor", ML + "TreeEnsembleClassifier")
def trees(d):
    nodes = {"treeids": [0, 0, 0], "nodeids": [0, 1, 2], "modes": ["BRANCH_LEQ", "LEAF", "LEAF"]}
    nodes |= {"featureids": [0, 0, 0], "values": [0.0] * 3, "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 1], "weights": [1.0, 2.0]}
    prefix, options = "target", {"n_targets": 2}
    if "Classifier" in d.op:
        prefix, options = "class", {"classlabels_int64s": [4, 7], "outputs": 2}
    options |= {f"nodes_{name}": column for name, column in nodes.items()}
    return _rows(d), options | {f"{prefix}_{name}": column for name, column in leaves.items()}


@recipe(ML + "TreeEnsemble")
def tree_ensemble(d):
    nodes = {"featureids": [0], "truenodeids": [0], "falsenodeids": [1], "trueleafs": [1], "falseleafs": [1]}
    nodes |= {"modes": numpy_helper.from_array(np.uint8([0])), "splits": numpy_helper.from_array(np.float32([0]))}
    options = {"tree_roots": [0], "leaf_targetids": [0, 1], "n_targets": 2}
    options["leaf_weights"] = numpy_helper.from_array(np.float32([1, 2]))
    return _rows(d), options | {f"nodes_{name}": column for name, column in nodes.items()}
