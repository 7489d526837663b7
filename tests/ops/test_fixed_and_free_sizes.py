"""A node gives the same results whether the model fixes its inputs' sizes or leaves them free.

FERRULE_TEST_SEEDS=0:200 tries more nodes of each operator.
"""

import os

import onnx
import pytest
from onnx import helper

import ferrule.ops  # noqa: F401
from ferrule import errors
from ferrule.graph import OPERATORS
from ops.harness import assert_same, normal, one_node, session
from ops.sized_nodes import ML, MS, RECIPES, Draw

SEEDS = range(*map(int, os.environ.get("FERRULE_TEST_SEEDS", "0:4").split(":")))
FEEDS_FOR_EACH_NODE = 3

SHAPED_LIKE_AN_INPUT = """
Affine Bernoulli CastLike Clip CumProd CumSum Dropout DequantizeLinear DynamicQuantizeLinear Erfc EyeLike GeGLU
GroupNormalization Hardmax Identity ImageScaler InstanceNormalization LRN LogCumSumExp LogSoftmax LpNormalization
MeanVarianceNormalization ParametricSoftplus QuantizeLinear RMSNormalization RandomNormalLike RandomUniformLike
RegexFullMatch ReverseSequence RotaryEmbedding Scale ScaledTanh ScatterElements ScatterND Shrink Softmax SwiGLU
TensorScatter Trilu ML.Binarizer ML.CategoryMapper ML.Imputer ML.LabelEncoder ML.Normalizer ML.Scaler MS.BiasAdd
MS.BiasGelu MS.DequantizeLinear MS.FastGelu MS.Gelu MS.GroupNorm MS.MurmurHash3 MS.QLinearLeakyRelu MS.QLinearSigmoid
MS.QLinearSoftmax MS.QuantizeLinear MS.QuickGelu MS.RotaryEmbedding ai.onnx.preview.training.Adagrad
ai.onnx.preview.training.Adam ai.onnx.preview.training.Momentum MS.GatedRMSNorm MS.Inverse MS.LinearAttentionGate
MS.MRotaryEmbedding MS.ScaledSiLU MS.Trilu
"""
SHAPED_BY_ATTRIBUTES = "Constant DequantizePacked RandomNormal RandomUniform ML.DictVectorizer"
# The next stage reads the shape from the result itself.
SHAPED_BY_A_RUN = """
ConcatFromSequence If ImageDecoder Loop OptionalGetElement OptionalHasElement Scan SequenceAt SequenceEmpty
SequenceErase SequenceInsert SequenceLength SequenceMap ML.CastMap
"""


def test_no_operator_with_a_computed_shape_is_left_out():
    listed = f"{SHAPED_LIKE_AN_INPUT} {SHAPED_BY_ATTRIBUTES} {SHAPED_BY_A_RUN}".replace("ML.", ML).replace("MS.", MS)
    built_in = {op for op in OPERATORS if op.rpartition(".")[0] == "" or op.startswith(("ai.onnx.", MS))}
    unary = {op for op, o in OPERATORS.items() if o.elementwise and len(o.input_names) == 1 and not o.is_variadic}
    assert built_in - unary - set(listed.split()) == RECIPES.keys() - {"Upsample"}


def build(op, node_seed, feed_seed, *, dynamic, **more):
    inputs, settings = RECIPES[op](Draw(op, node_seed, feed_seed))
    return one_node(op, *inputs, dynamic=dynamic, **settings, **more)


def with_shapes(data):
    """The model also gives the shape that it has inferred for each result."""
    model = onnx.load_from_string(data)
    if model.graph.node[0].op_type not in ("SequenceConstruct", "SplitToSequence", "Optional", "ZipMap"):
        for name in model.graph.node[0].output:
            model.graph.node.append(helper.make_node("Shape", [name], [f"shape of {name}"]))
            model.graph.output.add(name=f"shape of {name}")
    return model.SerializeToString()


def results(sessions, model, backend, feeds):
    """None if the sizes do not suit the node."""
    try:
        if model not in sessions:
            sessions[model] = session(with_shapes(model), backend)
        return sessions[model].run(None, feeds)
    except errors.Fail:
        return None


@pytest.mark.parametrize("op", RECIPES)
def test_fixed_and_free_sizes_agree(op):
    compared = 0
    for node_seed in SEEDS:
        # Generated code takes longer to make, so one node in four gets it.
        backend = "native" if node_seed % 4 == 0 else "numpy"
        free_sessions = {}
        for feed_seed in range(FEEDS_FOR_EACH_NODE):
            fixed_model, feeds = build(op, node_seed, feed_seed, dynamic=False)
            free_model, _ = build(op, node_seed, feed_seed, dynamic=True)
            if op == "Multinomial":  # Its stream goes on from run to run.
                free_sessions.clear()
            fixed = results({}, fixed_model, "numpy", feeds)
            free = results(free_sessions, free_model, backend, feeds)
            assert (fixed is None) == (free is None), (node_seed, feed_seed)
            if fixed is not None:
                assert_same(free, fixed, tolerance=1 if "QLinear" in op else 1e-4)
                compared += 1
    assert compared >= len(SEEDS)


# Each of the other operators lists its attributes, and one check refuses the rest.
FORWARDING = sorted(
    op for op, found in OPERATORS.items() if found.attribute_names is None and not op.startswith(("my.", "ferrule."))
)
CODES = [normal(2).astype("uint8"), 0.5, normal(1).astype("uint8")]
OTHER_NODES = {
    MS + "QuantizeLinear": ([normal(2), 0.5], {}),
    MS + "DequantizeLinear": (CODES, {}),
    MS + "QLinearSigmoid": ([*CODES, 0.5], {}),
    MS + "QLinearLeakyRelu": ([*CODES, 0.5], {}),
    "RandomNormal": ([], {"shape": [2]}),
    "RandomUniform": ([], {"shape": [2]}),
}


@pytest.mark.parametrize("op", ["Relu", *FORWARDING])
def test_an_unknown_attribute_is_refused_by_name(op):
    if op in RECIPES:
        model, feeds = build(op, 0, 0, dynamic=False, novelty=1)
    else:
        inputs, settings = OTHER_NODES.get(op, ([normal(2)], {}))
        model, feeds = one_node(op, *inputs, novelty=1, **settings)
    with pytest.raises((errors.InvalidGraph, errors.NotImplemented), match=r"'it'.*'novelty'"):
        session(model, "numpy").run(None, feeds)
