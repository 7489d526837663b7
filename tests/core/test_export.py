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


GELU = "h = Mul(t, root) e = Erf(h) p = Add(e, one) q = Mul(t, p) r = Mul(q, half)"
CONSTANTS = {"root": floats(0.5**0.5), "one": floats(1), "half": floats(0.5), "w": floats([1, 2], [3, 4])}


def bodies(graph):
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from bodies(attribute.g)


def loop(nodes, carried="float[a, b]"):
    return f"""y = Loop(count, , x) <body = b (int64 i, bool go, {carried} s) => (bool on, {carried} r) {{
        on = Identity(go) {nodes} }}>"""


def branches(nodes, result="y"):
    return f"""{result} = If(flag) <then_branch = yes () => (float[a, b] r) {{ {nodes} }},
        else_branch = no () => (float[a, b] other) {{ other = Neg(x) }}>"""


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (branches(f"v = Transpose(w) t = MatMul(x, v) {GELU}"), [["MatMul", "Gelu"], ["Neg"]]),
        (loop(f"n = Neg(s) t = Neg(n) {GELU}"), [["Gelu", "Identity"]]),
        (loop(branches(f"t = Identity(x) {GELU}", "z") + " out = Add(z, s)").replace("] r) {\n", "] out) {\n"),
         [["If", "Add", "Identity"], ["Gelu"], ["Neg"]]),
        (f"z = NonZero(x) f = Cast <to = 1> (z) g = ReduceSum(f) {branches('v = Neg(one) r = Add(g, v)')}",
         [["Add"], ["Neg"]]),
        (f"""y = Scan(x) <num_scan_inputs = 1, body = b (float[2] t) => (float[2] r) {{ {GELU} }}>""", [["Gelu"]]),
    ],
    ids=["If", "Loop", "nested", "after a data-dependent shape", "Scan"],
)  # fmt: skip
def test_bodies_are_optimized(tmp_path, nodes, expected):
    source = model(f"(float[n, 2] x, bool flag, int64 count) => (float[c, d] y) {{ {nodes} }}", **CONSTANTS)
    saved = optimized(source, tmp_path)
    assert [[node.op_type for node in body.node] for body in bodies(saved.graph)] == expected
    read = {name for graph in (saved.graph, *bodies(saved.graph)) for node in graph.node for name in node.input}
    assert {weight.name for weight in saved.graph.initializer} <= read
    for flag in (True, False):
        feed = {"x": floats([1, -2], [0, 3], [-1, 1]), "flag": np.array(flag), "count": np.array(2)}
        for runtime in (oracle, session):
            assert_agrees(runtime(saved), oracle(source), feed)


@pytest.mark.parametrize(
    "nodes",
    [
        "n = Size(s) f = Cast <to = 1> (n) t = Add(s, f) r = Concat <axis = 1> (s, t)",
        "t = Transpose(s) k = Shape <start = 1> (t) f = Cast <to = 1> (k) r = Mul(t, f)",
        "a = Constant <value_ints = [0]> () k = Unsqueeze(i, a) t = Slice(x, a, k) r = Concat <axis = 0> (s, t)",
        "m = ReduceSum(s) r = Add(m, x)",
        "r = Add(s, w)",
    ],
    ids=["grows", "turns", "slices by the counter", "broadcasts", "broadcasts once"],
)
def test_a_loop_whose_shapes_change_is_right_in_every_iteration(tmp_path, nodes):
    source = model(f"(float[1, 2] x, int64 count) => (float[c, d] y) {{ {loop(nodes)} }}", **CONSTANTS)
    saved = optimized(source, tmp_path)
    for count in (0, 1, 3):
        assert_agrees(oracle(saved), oracle(source), {"x": floats([1, -2]), "count": np.array(count)})


@pytest.mark.parametrize(
    "product",
    [
        "y = com.microsoft.MatMulNBits <K = 32, N = 4, block_size = 32, accuracy_level = 4> (r, codes, scales)",
        "c, s, z = DynamicQuantizeLinear(r) y = DequantizeLinear(c, s, z)",
    ],
    ids=["MatMulNBits", "DynamicQuantizeLinear"],
)
def test_a_model_that_rounds_its_activations_keeps_its_arithmetic(tmp_path, rng, product):
    """A last bit that differs before the rounding is a whole step after it."""
    text = f"""(float[1, n, 32] x) => (float[1, n, m] y) {{ same = Identity(x) u = SimplifiedLayerNormalization(x, gain)
        t = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (same, u, gain) {GELU} {product} }}"""
    weights = {
        "gain": rng.random(32, "f4"),
        "codes": rng.integers(0, 256, (4, 1, 16), "u1"),
        "scales": floats(1, 2, 3, 4),
    }
    source = model(text, **CONSTANTS, **weights)
    source.opset_import.add(domain="com.microsoft", version=1)
    session(source, optimized_model_filepath=str(tmp_path / "out.onnx"))
    saved, feed = onnx.load(tmp_path / "out.onnx"), {"x": rng.standard_normal((1, 500, 32), "f4")}
    assert [node.op_type for node in saved.graph.node] == [node.op_type for node in source.graph.node[1:]]
    np.testing.assert_array_equal(oracle(saved).run(None, feed), oracle(source).run(None, feed))


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("y = GroupNormalization <num_groups = 1> (x, one, half)", 18),
        ("t = Affine <alpha = 2.0> (x) y = Softmax(t)", 8),
        ("y = Add <broadcast = 1, axis = 0> (x, w)", 6),
        ("y = GlobalLpPool <p = 1.5> (x)", 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*saved without optimization")
def test_an_old_meaning_survives_saving(tmp_path, rng, nodes, opset):
    source = model(f"(float[2, 2, 2] x) => (float[a, b, c] y) {{ {nodes} }}", opset, **CONSTANTS)
    assert_agrees(session(optimized(source, tmp_path)), session(source), {"x": rng.random((2, 2, 2), "f4")})


@pytest.mark.filterwarnings("error")
def test_a_saved_attention_takes_a_growing_cache_and_a_shared_buffer(tmp_path, rng):
    source = model("""(float[1, n, 24] x, float[1, 1, p, 8] pk, float[1, 1, p, 8] pv, int32[1] last, int32 total)
        => (float[1, n, 8] y, float[1, 1, t, 8] k, float[1, 1, t, 8] v) {
        y, k, v = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1> (x, , , pk, pv, last, total) }""")
    source.opset_import.add(domain="com.microsoft", version=1)
    saved = optimized(source, tmp_path)
    for rows in (2, 9):
        feed = {name: rng.random((1, 1, rows, 8), "f4") for name in ("pk", "pv")}
        feed |= {"x": rng.random((1, 1, 24), "f4"), "last": np.int32([2]), "total": np.array(3, np.int32)}
        np.testing.assert_array_equal(oracle(saved).run(["y"], feed), oracle(source).run(["y"], feed))
