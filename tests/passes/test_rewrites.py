"""Each rewrite fires where it should, leaves near misses alone, and keeps the answer."""

import numpy as np
import onnx
import pytest

import ferrule
from native import Pair, floats, model

F = np.float32
CONSTANTS = {
    "one": F(1), "two": F(2), "three": F(3), "half": F(0.5), "root2": F(2**0.5), "eps": F(1e-5), "zero": F(0),
    "c1": F(0.044715), "c2": F((2 / np.pi) ** 0.5), "last": [-1], "middle": [1], "first": [0], "index": 0,
    "row": np.linspace(1, 2, 5, dtype=F), "column": np.linspace(1, 2, 3, dtype=F)[:, None], "flat": [-1, 5],
    "matrix": np.linspace(-1, 1, 25, dtype=F).reshape(5, 5), "channel": F([1, 2, 3]), "pads": [0, 0, 1, 0, 0, 2],
    "filter": np.linspace(-1, 1, 18, dtype=F).reshape(3, 3, 2), "end": [99], "back": [-1, 3, 5],
}  # fmt: skip


def layer_norm(axes="last", scale="row"):
    return f"""m = ReduceMean(x, {axes}) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, {axes}) e = Add(v, eps)
        s = Sqrt(e) n = Div(d, s) t = Mul(n, {scale}) y = Add(t, row)"""


def gelu(divisor="root2"):
    return f"d = Div(x, {divisor}) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"


CASES = {
    "identities": ("a = Identity(x) b = Mul(a, one) c = Cast<to=1>(b) d = Sub(c, zero) y = Exp(d)", "Exp"),
    "adding zero changes -0": ("y = Add(x, zero)", "Add"),
    "dead code": ("a = Sin(x) y = Exp(x)", "Exp"),
    "duplicates": ("a = Exp(x) b = Exp(x) y = Mul(a, b)", "Exp Mul"),
    "constants": ("a = Sqrt(row) b = Add(a, two) y = Mul(x, b)", "Mul"),
    "lossless casts": ("a = Cast<to=11>(x) b = Cast<to=1>(a) y = Exp(b)", "Exp"),
    "lossy casts": ("a = Cast<to=10>(x) y = Cast<to=1>(a)", "Cast Cast"),
    "transposes": ("a = Transpose<perm=[1, 2, 0]>(x) b = Transpose<perm=[2, 0, 1]>(a) y = Exp(b)", "Exp"),
    "other transposes": ("a = Transpose<perm=[1, 2, 0]>(x) y = Transpose<perm=[1, 2, 0]>(a)", "Transpose"),
    "reshapes": ("a = Reshape(x, flat) b = Reshape(a, back) y = Exp(b)", "Exp"),
    "shape chain": ("s = Shape(x) a = Reshape(x, s) y = Exp(a)", "Exp"),
    "whole slice": ("a = Slice(x, first, end, last) y = Exp(a)", "Exp"),
    "gelu": (gelu(), "Gelu"),
    "not gelu": (gelu("two"), "Div Erf Add Mul Mul"),
    "tanh gelu": (
        "h = Mul(x, half) p = Pow(x, three) q = Mul(p, c1) r = Add(x, q) s = Mul(r, c2) t = Tanh(s) u = Add(t, one)"
        " y = Mul(h, u)",
        "Gelu",
    ),
    "layer norm": (layer_norm(), "LayerNormalization"),
    "layer norm scaled by column": (layer_norm(scale="column"), "LayerNormalization Mul Add"),
    "norm over another axis": (layer_norm("middle"), "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add"),
    "rms norm": (
        "p = Mul(x, x) v = ReduceMean(p, last) e = Add(v, eps) s = Sqrt(e) r = Reciprocal(s) n = Mul(x, r)"
        " y = Mul(row, n)",
        "RMSNormalization",
    ),
    "batch norm": ("c = Conv(x, filter) y = BatchNormalization(c, channel, channel, channel, channel)", "Conv"),
    "batch norm of a shared result": (
        "c = Conv(x, filter) b = BatchNormalization(c, channel, channel, channel, channel) y = Add(b, c)",
        "Conv BatchNormalization Add",
    ),
    "zero padding": ("p = Pad(x, pads) y = Conv(p, filter)", "Conv"),
    "other padding": ("p = Pad(x, pads, one) y = Conv(p, filter)", "Pad Conv"),
    "one row is read": ("p = MatMul(x, matrix) t = Tanh(p) y = Gather<axis=1>(t, index)", "Slice MatMul Tanh Reshape"),
    "rows are mixed": (
        "p = MatMul(x, matrix) t = Softmax<axis=1>(p) y = Gather<axis=1>(t, index)",
        "MatMul Softmax Gather",
    ),
}


def build(body):
    used = {
        name: x for name, x in CONSTANTS.items() if f" {name})" in body or f" {name}," in body or f"({name}" in body
    }
    return model(f"(float[2, 3, 5] x) => (y) {{ {body} }}", **used)


def optimized(data, path, level=99):
    options = ferrule.SessionOptions()
    options.optimized_model_filepath = str(path / "optimized.onnx")
    options.graph_optimization_level = ferrule.GraphOptimizationLevel(level)
    ferrule.InferenceSession(data, options)
    return [node for node in onnx.load(options.optimized_model_filepath).graph.node if node.op_type != "Constant"]


@pytest.mark.parametrize("case", CASES)
def test_rewrite(case, rng, tmp_path):
    body, expected = CASES[case]
    Pair(build(body)).check(x=floats(rng, 2, 3, 5))
    assert " ".join(node.op_type for node in optimized(build(body), tmp_path)) == expected


def test_a_fused_node_keeps_the_users_name(tmp_path):
    assert [node.name for node in optimized(build(CASES["batch norm"][0]), tmp_path)] == ["c"]


@pytest.mark.parametrize(("level", "count"), [(0, 6), (1, 5), (2, 1), (3, 1), (99, 1)])
def test_each_level_does_its_share(level, count, rng, tmp_path):
    data = build("unused = Mul(x, one) " + gelu().replace("Div(x", "Div(unused"))
    assert len(optimized(data, tmp_path, level)) == count
    Pair(data, level=level).check(x=floats(rng, 2, 3, 5))


def test_a_rewrite_limit_stops_the_optimizer(monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_MAX_REWRITES", "1")
    assert len(optimized(build(layer_norm()), tmp_path)) > 1
