"""The optimized model is standard ONNX, and onnxruntime gets the same answers from it."""

import numpy as np
import onnx
import pytest

import ferrule
from core.support import assert_agrees, floats, model, oracle, session
from core.test_control_flow import NESTED
from ferrule.formats import exporter


def optimized(source, tmp_path):
    session(source, optimized_model_filepath=str(tmp_path / "out.onnx"))
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    return onnx.load(tmp_path / "out.onnx")


def test_names_and_metadata_are_kept(tmp_path, rng):
    weights = {name: rng.random(2, "f4") for name in ("scale", "bias", "mean", "variance")}
    text = """(float[batch, 2, h, h] x) => (float[batch, 2, h, h] y) {
      ["/conv1/Conv"] c = Conv(x, w) ["/bn1"] y = BatchNormalization(c, scale, bias, mean, variance) }"""
    source = model(text, 11, w=rng.random((2, 2, 1, 1), "f4"), **weights)
    source.doc_string, source.graph.node[0].doc_string = "about", "net.py(7): forward"
    onnx.helper.set_model_props(source, {"labels": "cat,dog"})
    saved = optimized(source, tmp_path)
    assert [(node.name, node.doc_string) for node in saved.graph.node] == [("/conv1/Conv", "net.py(7): forward")]
    for part in (lambda m: (m.doc_string, m.metadata_props), lambda m: (m.graph.input, m.graph.output)):
        assert part(saved) == part(source)
    assert_agrees(oracle(saved), oracle(source), {"x": rng.random((3, 2, 4, 4), "f4")})


@pytest.mark.parametrize(
    "text",
    [
        """(float[n] x) => (int64 y) { s = Size(x) k = Constant <value_int = 3> () d = Add(k, s) y = Div(d, k) }""",
        """(float[n] x) => (float[a, b] y) { s = Shape(x) t = Concat <axis = 0> (s, s) y = Expand(x, t) }""",
        """(float[n] x) => (float[1, k] y, int64[1] s) { i = NonZero(x) y = Gather(x, i) s = Shape(x) }""",
        """(float[n] x) => (float[n] x, float[n] a, float[n] b, float[1] c) { a = Neg(x) b = Neg(x) c = Neg(w) }""",
        """(float[n] x, float[1] w) => (float[n] y) { t = Neg(w) y = Mul(x, t) }""",
        NESTED.replace(", int64 count", "").replace("  scale =", "count = Size(x) scale ="),
    ],
    ids=["division", "shape", "data-dependent", "shared outputs", "overridable", "control flow"],
)
def test_round_trip(tmp_path, text):
    source = model(text, w=floats(0.5))
    saved = optimized(source, tmp_path)
    assert len(saved.graph.input) == len(source.graph.input)
    for size in (1, 4, 8):
        for runtime in (oracle, session):
            assert_agrees(runtime(saved), oracle(source), {"x": np.arange(size, dtype="f4") % 3})


def test_a_feed_that_breaks_an_assumption_fails_instead_of_misleading(tmp_path):
    source = model("(float[a] x, float[b] z) => (float[c] y) { s = Shape(z) y = Expand(x, s) }")
    with pytest.warns(UserWarning, match="(a == b|b == a), and refuses others"):
        saved = session(optimized(source, tmp_path))
    assert saved.run(None, {"x": [1, 2], "z": [0, 0]})[0].tolist() == [1, 2]
    with pytest.raises(ferrule.errors.InvalidArgument, match="optimized_model_assumes"):
        saved.run(None, {"x": [1], "z": [0, 0]})


def test_a_large_model_gets_external_data(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(exporter, "MAX_EMBEDDED_BYTES", 1000)
    text = "(float[n, 30] x) => (float[n, 30] y) { t = MatMul(x, a) y = MatMul(t, b) }"
    source = model(text, a=rng.random((30, 30), "f4"), b=rng.random((30, 30), "f4"))
    optimized(source, tmp_path)
    assert (tmp_path / "out.onnx").stat().st_size < 1000
    assert_agrees(oracle(tmp_path / "out.onnx"), oracle(source), {"x": rng.random((2, 30), "f4")})


def test_a_meaning_that_onnx_has_dropped_is_saved_as_it_came(tmp_path):
    text = "(float[1, 1, 4, 4] x) => (float[1, 1, 2, 2] y) { y = Resize(x, scales) }"
    source = model(text, 10, scales=floats(1, 1, 0.6, 0.6))
    with pytest.warns(UserWarning, match="without optimization"):
        assert optimized(source, tmp_path) == source
