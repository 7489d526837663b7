"""What the core does for an engine."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from engines.oracle import OracleEngine
from ferrule.engines import models
from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.downgrades import NotStandard
from ferrule.formats.exporter import write_model
from ferrule.providers import KernelProvider, NodesRefused
from ferrule.providers.discovery import unregister_provider
from ferrule.testing import EngineSuite
from native import floats, model

pytestmark = pytest.mark.filterwarnings("error", "ignore:[0-9]+ of [0-9]+ nodes fall back")

W = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)
CHAIN = "(float[n, 4] x) => (y) { [first] a = MatMul(x, w) [middle] b = Tanh(a) [last] y = MatMul(b, w) }"
# Its reshapes read sizes that most cuts leave outside their segment.
ATTENTION = """(float[b, s, 8] x, int64[b, s] ids) => (y, z) {
    shape = Shape<end=2>(x)
    split = Concat<axis=0>(shape, heads)
    merged = Concat<axis=0>(shape, eight)
    table = Transpose(square)
    embedded = Gather(table, ids)
    sum = Add(x, embedded)
    normed = LayerNormalization(sum, scale)
    rows = Flatten<axis=2>(normed)
    projected = MatMul(rows, table)
    q = Reshape(projected, split)
    t = Transpose<perm=[0, 2, 1, 3]>(q)
    attended = Attention<is_causal=1>(t, t, t)
    back = Transpose<perm=[0, 2, 1, 3]>(attended)
    wide = Reshape(back, merged)
    y = Gelu(wide)
    low, high = Split<axis=2, num_outputs=2>(y)
    mean = ReduceMean(high, last)
    z = Mul(low, mean) }"""


@pytest.fixture
def engine():
    class Engine(OracleEngine):
        models = []  # noqa: RUF012

    ferrule.register_provider(Engine, "oracle")
    yield Engine
    unregister_provider("oracle")


def session(text, *others, options=None, **weights):
    return ferrule.InferenceSession(model(text, **(weights or {"w": W})), options, providers=["oracle", *others])


def operators(engine):
    return [[node.op_type for node in found.graph.node] for found, _ in engine.models]


def check_chain(found, rng, *rows):
    for count in rows:
        x = floats(rng, count, 4)
        assert_allclose(found.run(None, {"x": x})[0], np.tanh(x @ W) @ W, atol=1e-5, strict=True)


def refuse(engine, *names):
    engine.supports = lambda _, node: "it is told to" if node.name in names else None


@pytest.mark.parametrize("sizes", ["free", "range", "fixed"])
class TestKit(EngineSuite):
    provider = "oracle"

    @pytest.fixture(autouse=True)
    def engine_class(self, engine, sizes, monkeypatch, tmp_path):
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
        engine.sizes = sizes
        engine.save = lambda _, built: built._model_bytes
        engine.load = lambda _, data: __import__("onnxruntime").InferenceSession(data)
        return engine

    test_node = test_manifest_lists_the_kernels = test_buffers_round_trip = None

    @pytest.fixture
    def sample(self):
        text = "(float[rows, 7] x) => (y) { y = Neg(x) }"
        return onnx.load_from_string(model(text)), np.negative

    test_an_index_out_of_range_is_an_error = test_listed_kernels_are_accepted = None  # Its manifest lists nothing.


@pytest.mark.parametrize("seed", range(12))
def test_every_cut_is_a_valid_model_with_the_same_values(engine, seed, rng):
    engine.seed = seed
    engine.opset = (13, 17, 21, 23)[seed % 4]
    engine.sizes = ("free", "range", "fixed")[seed % 3]
    weights = {"square": floats(rng, 8, 8), "scale": floats(rng, 8), "heads": [2, 4], "eight": [8], "last": [-1]}
    found = session(ATTENTION, **weights)
    oracle = ferrule.InferenceSession(model(ATTENTION, **weights), providers=[("cpu", {"native": False})])
    for shape in ((2, 3), (3, 2), (1, 6)):
        feed = {"x": floats(rng, *shape, 8), "ids": rng.integers(-8, 8, shape)}
        for ours, right in zip(found.run(None, feed), oracle.run(None, feed), strict=True):
            assert_allclose(ours, right, rtol=1e-4, atol=1e-4, strict=True)
    assert {found.opset_import[0].version for found, _ in engine.models} == {engine.opset}


def test_the_engine_sees_the_users_nodes_before_any_fusion(engine, rng):
    text = """(float[n, 4] x) => (y) {
        [scale] a = Div(x, root) [erf] b = Erf(a) [shift] c = Add(b, one)
        [gate] d = Mul(x, c) [halve] y = Mul(d, half) }"""
    session(text, root=np.float32(2**0.5), one=np.float32(1), half=np.float32(0.5))
    ((found, _),) = engine.models
    assert [node.name for node in found.graph.node] == ["scale", "erf", "shift", "gate", "halve"]
    assert [size.dim_param or size.dim_value for size in found.graph.input[0].type.tensor_type.shape.dim] == ["n", 4]


def test_large_weights_lie_beside_the_model(engine, monkeypatch, rng):
    monkeypatch.setattr(models, "MOST_EMBEDDED_BYTES", 1000)
    session("(float[n, 64] x) => (y) { y = MatMul(x, w) }", w=floats(rng, 64, 64))
    assert engine.models[0][0].graph.initializer[0].data_location == onnx.TensorProto.EXTERNAL


def test_a_weight_stays_a_constant_on_both_sides(engine, rng):
    refuse(engine, "other")
    text = "(float[n, 80] x) => (y) { t = Transpose(w) a = MatMul(x, t) [other] y = MatMul(a, t) }"
    w = floats(rng, 80, 80) / 9
    found = session(text, w=w)
    x = floats(rng, 3, 80)
    assert_allclose(found.run(None, {"x": x})[0], x @ w.T @ w.T, atol=1e-5)
    assert operators(engine) == [["Transpose", "MatMul"]]
    assert [[len(graph.graph.input), len(graph.graph.output)] for graph, _ in engine.models] == [[1, 1]]


def test_a_claim_that_does_little_is_dropped(engine, rng):
    engine.copy_cost = 16
    refuse(engine, "middle")
    text = "(float[n, 256] x) => (y) { a = MatMul(x, w) [middle] b = Tanh(a) [little] y = Neg(b) }"
    found = session(text, w=floats(rng, 256, 256))
    assert operators(engine) == [["MatMul"]]
    assert found.explain().nodes[-1].reason == "not on oracle: too little work to pay for its copies"


def test_explain_names_only_the_engine_for_its_nodes(engine, rng):
    found = session("(float[n, 4] x) => (y) { a = MatMul(x, w) y = Tanh(a) }", w=floats(rng, 4, 4))
    assert all(node.runs_as.startswith("fused into Engine") for node in found.explain().nodes)


def test_an_earlier_provider_keeps_what_it_takes(engine, rng):
    class First(KernelProvider):
        pass

    First.kernel("Tanh")(np.tanh)
    ferrule.register_provider(First, "first")
    try:
        found = ferrule.InferenceSession(model(CHAIN, w=W), providers=["first", "oracle"])
        check_chain(found, rng, 3)
        assert [segment.provider for segment in found.explain().segments] == ["oracle", "first", "oracle"]
    finally:
        unregister_provider("first")


def test_sizes_from_data_reach_an_engine(engine, rng):
    text = "(float[n, 4] x, bool[n] keep) => (y) { a = Tanh(x) b = Compress<axis=0>(a, keep) y = MatMul(b, w) }"
    found = session(text)
    x = floats(rng, 3, 4)
    for keep in ([True, False, True], [False] * 3, [True] * 3):
        assert_allclose(
            found.run(None, {"x": x, "keep": np.array(keep)})[0], np.tanh(x)[keep] @ W, atol=1e-5, strict=True
        )
    assert operators(engine) == [["Tanh"], ["MatMul"]]


def test_fixed_sizes_take_a_build_each(engine, rng):
    engine.sizes = "fixed"
    check_chain(session(CHAIN), rng, 3, 5, 3)
    assert [found.graph.input[0].type.tensor_type.shape.dim[0].dim_value for found, _ in engine.models] == [3, 5]


def test_a_range_grows_in_powers_of_two_as_far_as_the_model_allows(engine, rng):
    engine.sizes = "range"
    found = session("(float[1, 1, n] x) => (y) { y = Conv(x, w) }", w=np.ones((1, 1, 3), np.float32))
    for length in (5, 8, 9, 4, 16):
        assert_array_equal(found.run(None, {"x": np.ones((1, 1, length), np.float32)})[0], [[[3] * (length - 2)]])
    assert [(ranges["x"].smallest[2], ranges["x"].largest[2]) for _, ranges in engine.models] == [
        (5, 8),
        (5, 16),
        (4, 16),
    ]


@pytest.mark.parametrize("sizes", ["free", "fixed"])
def test_a_build_that_names_its_culprit_keeps_the_other_nodes(engine, sizes, rng):
    build = engine.build

    def picky(own, found):
        if b"Tanh" in found.read():
            raise NodesRefused({"middle": "the parser lacks it"})
        return build(own, found)

    engine.build = picky
    engine.sizes = sizes
    check_chain(session(CHAIN), rng, 3)
    assert operators(engine) == [["MatMul"], ["MatMul"]]


def test_without_fallback_a_failed_build_is_an_error_with_its_cause(engine):
    engine.build = lambda *_: 1 / 0
    options = ferrule.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(Unsupported, match="failed to build the nodes 'first' to 'last': ZeroDivisionError"):
        session(CHAIN, options=options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = Gather(w, i)", r"'i' holds the index 4 at \[1, 0\], but node 'y' indexes an axis of size 4"),
        ("j = Add(i, i) y = Gather(w, j)", r"'j' holds the index 8 at \[1, 0\]"),
        ("y = GatherND(w, i)", r"'i' holds the index 4 at \[1, 0\]"),
        ("y = Div(i, i)", "node 'y' divides an integer by zero"),
    ],
)
def test_bad_indices_and_divisors_are_errors_although_the_engine_answers(engine, text, message):
    engine.run = lambda _, built, inputs, outputs: [
        inputs["i"] * 2 if name == "j" else np.zeros_like(y) for name, y in outputs.items()
    ]
    with pytest.raises(InvalidArgument, match=message):
        session(f"(int64[n, 2] i) => (y) {{ {text} }}").run(None, {"i": np.array([[0, 1], [4, 1]])})


def test_the_cache_tells_weights_and_versions_apart_and_keeps_no_model_given_as_bytes(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    engine.save = lambda *_: b"engine"
    engine.load = lambda *_: None
    session(CHAIN)
    assert not list(tmp_path.glob("oracle/*.o"))
    builds = []
    for weight, version in ((W, "1"), (W, "1"), (W + 1, "1"), (W, "2"), (W, "1")):
        engine.version = version
        (tmp_path / "m.onnx").write_bytes(model(CHAIN, w=weight))
        ferrule.InferenceSession(tmp_path / "m.onnx", providers=["oracle"])
        builds.append(len(engine.models) - 1)
    assert builds == [1, 1, 2, 3, 3]


def test_a_segment_whose_sizes_come_from_outside_is_not_saved_as_a_whole_model(tmp_path):
    class Saver(KernelProvider):
        def compile(self, graph):
            write_model(graph, tmp_path / "segment.onnx")

    Saver.kernel("Expand")(np.broadcast_to)
    ferrule.register_provider(Saver, "saver")
    text = "(float[1, 1, n] x) => (y) { s = Shape(x) g = ReduceSum(x) y = Expand(g, s) }"
    try:
        with pytest.raises(NotStandard, match="no input of the graph gives the size n"):
            ferrule.InferenceSession(model(text), providers=["saver"])
    finally:
        unregister_provider("saver")
