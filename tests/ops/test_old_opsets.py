"""An older opset keeps its own meaning and defaults."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import defs

from ferrule import errors
from ferrule.formats.upgrades import upgrade
from ferrule.formats.upgrades.draft import steps_for
from ferrule.graph import OPERATORS, Node, Value
from ops.harness import Fixed, agrees, assert_same, integers, normal, one_node, oracle, run, session

X = normal(2, 3, 4, 5)
CHANNELS = [Fixed(np.abs(normal(3, seed=i))) for i in range(4)]

CASES = [
    ("Softmax", 11, [X], {}),
    ("Softmax", 7, [X], {"axis": 2}),
    ("Softmax", 13, [X], {}),
    ("LogSoftmax", 12, [X], {"axis": -3}),
    ("Hardmax", 11, [X], {}),
    ("Clip", 7, [X], {"min": -0.5}),
    ("Clip", 11, [X, None, 0.5], {}),
    ("Pad", 7, [X], {"pads": [0, 0, 1, -1, 0, 0, 2, 3], "value": 1.5}),
    ("Pad", 10, [X], {"pads": [0, 0, 1, 2, 0, 0, 2, 3], "mode": "reflect"}),
    ("Slice", 9, [X], {"starts": [1, -3], "ends": [1000, -1], "axes": [1, 3]}),
    ("Slice", 9, [X], {"starts": [1], "ends": [2]}),
    ("Squeeze", 11, [X[:1, :, :1]], {"axes": [-2]}),
    ("Squeeze", 7, [X[:1, :, :1]], {}),
    ("Unsqueeze", 12, [X], {"axes": [-1, 0]}),
    ("Split", 11, [X], {"split": [1, 4], "axis": -1, "outputs": 2}),
    ("Split", 13, [X], {"axis": 2, "outputs": 2}),
    ("ReduceSum", 12, [X], {"axes": [1, -1], "keepdims": 0}),
    ("ReduceSum", 13, [X, Fixed([1])], {}),
    *((f"Reduce{kind}", 17, [np.abs(X)], {"axes": [0, 2]}) for kind in ("Mean", "Max", "Min", "Prod", "L1", "L2")),
    *((f"Reduce{kind}", 13, [np.abs(X)], {"axes": [-1]}) for kind in ("LogSum", "LogSumExp", "SumSquare")),
    ("TopK", 9, [X], {"k": 2, "axis": 1, "outputs": 2}),
    ("Dropout", 7, [X], {"ratio": 0.3}),
    ("BatchNormalization", 7, [X, *CHANNELS], {"spatial": 1}),
    ("BatchNormalization", 8, [X, *(Fixed(np.abs(normal(3, 4, 5, seed=i))) for i in range(4))], {"spatial": 0}),
    ("Upsample", 7, [X], {"scales": [1.0, 1.0, 1.5, 2.0]}),
    ("Upsample", 9, [X, Fixed([1, 1, 2.5, 2])], {"mode": "linear"}),
    ("Resize", 10, [X, Fixed([1, 1, 0.6, 1.7])], {}),
    ("Resize", 10, [X, Fixed([1, 1, 0.6, 1.7])], {"mode": "linear"}),
    ("Resize", 11, [X, Fixed(np.float32([])), Fixed(np.float32([])), [2, 3, 7, 3]], {"mode": "linear"}),
    (
        "Resize", 11, [X, Fixed(np.float32([])), Fixed([1, 1, 1.5, 0.5])],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"},
    ),
    ("Scatter", 9, [X[0, 0], [[1, 3, 0]], normal(1, 3)], {}),
    ("RoiAlign", 10, [X, [[0.5, 1.0, 3.0, 3.5]], [1]], {"output_height": 2, "output_width": 2}),
    ("GridSample", 16, [X, normal(2, 3, 3, 2)], {"mode": "bicubic"}),
    ("GridSample", 16, [X, normal(2, 3, 3, 2)], {}),
    ("DFT", 17, [X[..., :2]], {}),
    ("HammingWindow", 17, [10], {}),
    ("Gemm", 7, [X[0, 0], normal(3, 5), normal(3)], {"transB": 1, "beta": 0.5}),
    ("OneHot", 9, [integers(0, 4, 2, 3), Fixed(4), [0.5, 2.0]], {"axis": 1}),
    ("MaxPool", 8, [X], {"kernel_shape": [2, 2], "outputs": 2}),
    ("AveragePool", 7, [X], {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0]}),
    ("Clip", 7, [np.float32([np.inf, -np.inf, 1])], {}),
    ("Affine", 8, [X], {"alpha": 1.5, "beta": -2.0}),
    ("Scale", 8, [X], {"scale": 1.5}),
    ("ScaledTanh", 8, [X], {"alpha": 1.5, "beta": 0.5}),
    ("ParametricSoftplus", 8, [X], {"alpha": 1.5, "beta": 0.5}),
    ("ThresholdedRelu", 8, [X], {"alpha": 0.5}),
    ("ImageScaler", 8, [X], {"scale": 0.25, "bias": [-1.0, 0.5, 2.0]}),
    ("Crop", 7, [X], {"border": [1, 2, 3, 0]}),
    ("Crop", 7, [X], {"border": [2, 1, 0, 0], "scale": [2, 3]}),
    ("DynamicSlice", 9, [X, [1], [-1], Fixed([3])], {}),
    ("MeanVarianceNormalization", 8, [X], {}),
    ("MeanVarianceNormalization", 8, [X], {"across_channels": 1, "normalize_variance": 0}),
]  # fmt: skip


@pytest.mark.parametrize("op, opset, inputs, attributes", CASES, ids=[f"{case[0]}-{case[1]}" for case in CASES])
def test_agrees_with_onnxruntime(op, opset, inputs, attributes):
    agrees(op, *inputs, opset=opset, **attributes)


def test_group_normalization_had_one_scale_for_each_group():
    x, scale = normal(2, 6, 5), normal(3)
    groups = x.reshape(2, 3, 10)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * scale[:, None] + 1
    agrees("GroupNormalization", x, scale, [1.0] * 3, num_groups=3, opset=18, expected=[y.reshape(x.shape)])


# onnxruntime runs nothing before opset 7, and departs from the specification in the others here.
A, B, C = X[0, 0], normal(3, 4), normal(3)
PER_CHANNEL = C[:, None, None]
SCALE, BIAS, MEAN, VARIANCE = (vector.data[:, None, None] for vector in CHANNELS)
BATCH_MEAN, BATCH_VARIANCE = X.mean((0, 2, 3), keepdims=True)[0], X.var((0, 2, 3), keepdims=True)[0]
INFERRED = (X - MEAN) / np.sqrt(VARIANCE + 1e-5) * SCALE + BIAS
TRAINED = (X - BATCH_MEAN) / np.sqrt(BATCH_VARIANCE + 1e-5) * SCALE + BIAS
STATISTICS = [0.9 * MEAN + 0.1 * BATCH_MEAN, 0.9 * VARIANCE + 0.1 * BATCH_VARIANCE, BATCH_MEAN, BATCH_VARIANCE]
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Less": np.less}
LOGIC = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Equal": np.equal}
ALONG_1 = {"broadcast": 1, "axis": 1}

SPECIFIED = [
    *((op, 6, [X, B], ALONG_1, [function(X, B[:, :, None])]) for op, function in ARITHMETIC.items()),
    *((op, 1, [X > 0, C > 0], ALONG_1, [function(X > 0, PER_CHANNEL > 0)]) for op, function in LOGIC.items()),
    ("Greater", 1, [X, C], ALONG_1, [np.greater(X, PER_CHANNEL)]),
    ("Pow", 1, [np.abs(X), C], ALONG_1, [np.abs(X) ** PER_CHANNEL]),
    ("Add", 6, [A[:, :4], A[0, :4]], {"broadcast": 1, "axis": 0}, [A[:, :4] + A[0, :4, None]]),
    ("Add", 6, [X, A], {"broadcast": 1}, [X + A]),
    ("Add", 6, [X, A], {"broadcast": 1, "axis": -1}, [X + A]),
    ("Add", 1, [X, [[2.0]]], {"broadcast": 1, "axis": 3, "consumed_inputs": [0, 0]}, [X + 2]),
    ("Gemm", 6, [B, A, A[0]], {"broadcast": 1}, [B @ A + A[0]]),
    ("PRelu", 6, [X[..., :3], C], {}, [np.where(X < 0, X * PER_CHANNEL, X)[..., :3]]),
    ("PRelu", 6, [X, PER_CHANNEL], {}, [np.where(X < 0, X * PER_CHANNEL, X)]),
    ("PRelu", 1, [X, [0.5]], {"consumed_inputs": [0, 0]}, [np.where(X < 0, X / 2, X)]),
    ("Selu", 1, [[-50.0, 1e3]], {"tolerance": 2e-7}, [[-1.6732 * 1.0507, 1050.7]]),
    ("Cast", 1, [X], {"to": "INT32"}, [X.astype(np.int32)]),
    ("Clip", 1, [[np.inf, -2.0]], {"min": -1.0}, [[np.inf, -1.0]]),
    ("Concat", 1, [X, X], {}, [np.concatenate([X, X], 1)]),
    ("Reshape", 1, [X], {"shape": [0, -1]}, [X.reshape(2, -1)]),
    ("Pad", 1, [A], {"paddings": [0, 1, 2, 0]}, [np.pad(A, [(0, 2), (1, 0)])]),
    ("Tile", 1, [A, Fixed(3.0), Fixed(1.0)], {}, [np.tile(A, (1, 3))]),
    ("Split", 1, [A, Fixed([1.0, 3.0])], {"outputs": 2}, [A[:1], A[1:]]),
    ("Upsample", 6, [X], {"height_scale": 2.0, "width_scale": 3.0}, [X.repeat(2, 2).repeat(3, 3)]),
    ("GlobalLpPool", 1, [X], {"p": 1.5}, [(np.abs(X) ** 1.5).sum((2, 3), keepdims=True) ** (1 / 1.5)]),
    ("LpPool", 1, [X], {"p": 3.0, "kernel_shape": [4, 5]}, [np.cbrt((np.abs(X) ** 3).sum((2, 3), keepdims=True))]),
    ("Dropout", 6, [X], {"is_test": 1, "ratio": 0.9}, [X]),
    ("Dropout", 7, [X], {"outputs": 2}, [X, np.ones_like(X)]),
    ("BatchNormalization", 1, [X, *CHANNELS], {"is_test": 1, "consumed_inputs": [0, 0, 0, 1, 1]}, [INFERRED]),
    ("BatchNormalization", 7, [X, *CHANNELS], {"spatial": 0}, [INFERRED]),
    ("BatchNormalization", 6, [X, *CHANNELS], {"is_test": 0}, [TRAINED]),
    ("BatchNormalization", 9, [X, *CHANNELS], {"outputs": 5}, [TRAINED, *(x.reshape(3) for x in STATISTICS)]),
    ("OneHot", 9, [[-1, 1], Fixed(2), [0.0, 1.0]], {}, [[[0.0, 0.0], [0.0, 1.0]]]),
    ("OneHot", 11, [[-1, 0], Fixed(2), [0.0, 1.0]], {}, [[[0.0, 1.0], [1.0, 0.0]]]),
    ("ConstantFill", 8, [[2, 1]], {"input_as_shape": 1, "extra_shape": [3], "value": 1.5}, [[[[1.5] * 3]] * 2]),
    ("ConstantFill", 8, [A], {"dtype": 7, "value": 3.0}, [np.full(A.shape, 3)]),
    ("GivenTensorFill", 8, [], {"shape": [2, 1], "values": [1.0, 2.0]}, [[[1.0], [2.0]]]),
]  # fmt: skip


@pytest.mark.parametrize(
    "op, opset, inputs, attributes, expected", SPECIFIED, ids=[f"{case[0]}-{case[1]}" for case in SPECIFIED]
)
def test_agrees_with_the_specification(op, opset, inputs, attributes, expected):
    agrees(op, *inputs, opset=opset, expected=expected, **attributes)


def test_dropout_trains_if_it_says_that_it_is_no_test():
    y, mask = run("Dropout", np.ones(1000, np.float32), is_test=0, ratio=0.75, opset=6, outputs=2)
    assert 150 < mask.sum() < 350
    assert_same(y, 4 * mask)


@pytest.mark.parametrize("op, gates", [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_the_first_recurrent_layers_are_those_of_opset_7(op, gates):
    inputs = X[0], normal(1, 2 * gates, 5), normal(1, 2 * gates, 2)
    model, feeds = one_node(op, *inputs, hidden_size=2, opset=7, outputs=2)
    agrees(op, *inputs, hidden_size=2, output_sequence=1, opset=1, outputs=2, expected=oracle(model).run(None, feeds))


@pytest.mark.parametrize("opset, infinity", [(23, np.nan), (24, 240)])
def test_infinity_saturates_in_fnuz_types_from_opset_24(opset, infinity):
    (y,) = run("Cast", [np.inf, 1e9], to=18, opset=opset)
    assert y.dtype == ml_dtypes.float8_e4m3fnuz
    np.testing.assert_array_equal(y.astype(np.float32), [infinity, 240])


@pytest.mark.parametrize(
    "op, opset, inputs, attributes, words",
    [
        ("Add", 6, [X, B], {"broadcast": 1, "axis": 3}, "from axis 3"),
        ("Add", 7, [X, X], {"axis": 1}, "'axis'"),
        ("Upsample", 6, [X], {"height_scale": 2.0}, "'width_scale' is missing"),
        ("Cast", 1, [X], {"to": "REAL"}, "'REAL'"),
        ("Squeeze", 11, [X[:1], [0]], {"axes": [0]}, "'axes' both as"),
        ("Crop", 7, [X], {"border": [3, 0, 3, 0]}, "not inside"),
        ("ImageScaler", 7, [X], {"bias": [1.0, 2.0]}, "'bias' has 2"),
    ],
)
def test_a_node_that_does_not_fit_its_opset_is_refused(op, opset, inputs, attributes, words):
    with pytest.raises(errors.FerruleError, match=f"'it'.*{words}"):
        session(one_node(op, *inputs, opset=opset, **attributes)[0])


def _history():
    """Each version of an operator, with the one that followed it."""
    schemas = sorted(defs.get_all_schemas_with_history(), key=lambda s: (s.domain, s.name, s.since_version))
    return [(a, b) for a, b in itertools.pairwise(schemas) if (a.domain, a.name) == (b.domain, b.name)]


def _upgraded(schema):
    """A node with every attribute of its schema."""
    examples = {"INT": 1, "FLOAT": 1.0, "STRING": "FLOAT", "INTS": (1,), "FLOATS": (1.0,), "STRINGS": ("a",)}
    attributes = {name: examples.get(found.type.name) for name, found in schema.attributes.items()}
    if schema.name == "Scan":
        attributes["batched"] = 1
    op = f"{schema.domain}.{schema.name}".lstrip(".")
    (node,) = upgrade(Node(op, [Value() for _ in range(schema.min_input)], [Value()], attributes), schema.since_version)
    return node


def test_every_attribute_of_every_version_is_known_once_upgraded():
    unknown = {}
    for schema in defs.get_all_schemas_with_history():
        if schema.name != "Gradient":
            node = _upgraded(schema)
            known = OPERATORS[node.op].attribute_names
            if known is not None and not known >= node.attributes.keys():
                unknown[schema.name, schema.since_version] = node.attributes.keys() - known
    assert unknown == {}


def test_every_changed_default_or_removed_attribute_has_an_upgrade():
    missed = set()
    for old, new in _history():
        for name, found in old.attributes.items():
            later = new.attributes.get(name)
            if later is None or (found.default_value.type and found.default_value != later.default_value):
                node = Node(f"{old.domain}.{old.name}".lstrip("."), [Value()] * old.min_input, [Value()], {name: 1})
                if not steps_for(node, old.since_version):
                    missed.add((old.name, name))
    assert missed == {("LpPool", "p"), ("GlobalLpPool", "p")}  # 2.0 became 2.


@pytest.mark.parametrize(
    "op, opset, inputs, attributes",
    [
        ("RoiAlign", 16, [X, [[0.5, 1.0, 3.0, 3.5]], [1]], {"mode": "AVG"}),
        ("Resize", 19, [X, None, Fixed([1, 1, 0.6, 1.5])], {"nearest_mode": ""}),
        ("Resize", 19, [X, None, Fixed([1, 1, 2, 1.5])], {"nearest_mode": "simple", "mode": "linear"}),
        ("ScatterND", 18, [A, [[1, 2]], [7.0]], {"reduction": ""}),
        ("LayerNormalization", 17, [X, A[0]], {"stash_type": 0}),
        ("RNN", 14, [X[0], normal(1, 2, 5), normal(1, 2, 2)], {"hidden_size": 2, "clip": -1.0}),
        ("Attention", 23, [X, X, X], {"qk_matmul_output_mode": -1}),
        ("NonMaxSuppression", 11, [np.abs(B[None]), C[None, None], [3], *[Fixed(np.float32([]))] * 2], {}),
        ("Conv", 11, [X, normal(2, 3, 2, 2)], {"auto_pad": ""}),
        ("Relu", 14, [X], {"__note": 1}),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_value_that_only_onnxruntime_defines(op, opset, inputs, attributes):
    agrees(op, *inputs, opset=opset, **attributes)
