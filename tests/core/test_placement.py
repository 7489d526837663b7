"""Several providers in one model, half precision, kernel queries and what a script can register."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from core.support import assert_agrees, floats, model, oracle, session
from ferrule import errors
from ferrule.graph import DType
from ferrule.providers import KernelProvider
from ferrule.providers.manifest import parse_manifest, with_kernels

pytestmark = pytest.mark.filterwarnings("ignore::ferrule.errors.FallbackWarning")

SPLIT = """(float[n] x) => (float[n] y) {
  [a] p = Tanh(x) [b] q = Sin(p) [c] r = Mul(p, p) [d] s = Cos(q) [e] y = Add(r, s) }"""


def placed(found):
    return [(segment.provider, [node.name for node in segment.nodes]) for segment in found.explain().segments]


def test_largest_segments_and_copies_only_at_borders(toy):
    with pytest.warns(errors.FallbackWarning, match="no such instruction") as caught:
        found = session(SPLIT, ["ToyExecutionProvider"])
        assert_agrees(found, oracle(model(SPLIT)), {"x": floats(1, 2, 3)})
        found.run(["q"], {"x": floats(1)})
    assert len(caught) == 1
    assert placed(found) == [("toy", ["a", "c"]), ("cpu", ["b", "d"]), ("toy", ["e"])]
    copies = [(copy.value, copy.target) for copy in found.explain().copies]
    assert copies == [("x", "toy:0"), ("p", "host"), ("s", "toy:0"), ("y", "host")]
    assert found.explain().nodes[1].reason == "not on toy: the toy has no such instruction"


def test_control_flow_around_a_device(toy):
    text = """(float[n] x, int64 count) => (float[n] y, float[k, n] all) { t = Tanh(x) y, all = Loop (count, , t) <body =
      b (int64 i, bool c, float[n] v) => (bool d, float[n] u, float[n] o) { d = Identity(c) u = Mul(v, t) o = Sin(u) }> }"""  # noqa: E501
    assert_agrees(session(text, ["toy"]), oracle(model(text)), {"x": floats(1, 2), "count": np.array(3)})


def test_fallback_can_be_forbidden(toy):
    entries = {"session.disable_cpu_ep_fallback": "1"}
    with pytest.raises(errors.NotImplemented, match=r"Sin on float.*'b'"):
        session(SPLIT, ["toy"], entries)
    with pytest.raises(errors.EPFail, match="abacus"):
        session(SPLIT, ["abacus"], entries)


def test_absent_provider_warns():
    with pytest.warns(UserWarning, match="AbacusExecutionProvider"):
        assert session(SPLIT, ["AbacusExecutionProvider"]).get_providers() == ["CPUExecutionProvider"]


def test_both_forms_of_options_and_the_override(toy, monkeypatch):
    for arguments in ([[("toy", {"device_id": 2})]], [["toy", "cpu"], [{"device_id": "2"}, {"unknown": "1"}]]):
        found = ferrule.InferenceSession(model(SPLIT), None, *arguments)
        assert found.get_provider_options()["ToyExecutionProvider"] == {"device_id": "2"}
    with pytest.raises(errors.InvalidArgument, match="'device_id' of 'toy' is 'two'"):
        found.set_providers([("toy", {"device_id": "two"})])
    found.set_providers(["cpu"])
    assert found.get_providers() == ["CPUExecutionProvider"]
    monkeypatch.setenv("FERRULE_PROVIDERS", "toy")
    expected = ["ToyExecutionProvider", "CPUExecutionProvider"]
    assert session(SPLIT, ["CPUExecutionProvider"]).get_providers() == ferrule.get_available_providers() == expected


def test_a_composite_is_decomposed_to_stay(toy):
    found = session("(float[n] x) => (y) { [total] y = Sum(x, x, x) }", ["toy"])
    assert {provider for provider, _ in placed(found)} == {"toy"}
    assert found.run(None, {"x": floats(2)})[0] == 6


def test_half_precision_runs_between_casts_that_cancel(toy):
    found = session("(float16[n] x) => (float16[n] y) { [a] t = Add(x, x) [b] y = Sub(t, x) }", ["toy"])
    assert [names for provider, names in placed(found) if provider == "toy"] == [["a", "b"]]
    x = np.array([60000, 1.5], np.float16)  # The sum overflows if it is rounded.
    assert_array_equal(found.run(None, {"x": x})[0], x, strict=True)


def test_the_models_own_casts_keep_their_rounding(toy):
    found = session("(float[n] x) => (y) { h = Cast <to = 10> (x) t = Mul(h, h) y = Cast <to = 1> (t) }", ["toy"])
    x = floats(1.0001, 1 / 3)
    assert_array_equal(found.run(None, {"x": x})[0], (x.astype("f2") * x.astype("f2")).astype("f4"))


def test_without_a_float_kernel_the_error_names_the_real_type():
    ferrule.register_operator("my", "OnlyInts", np.negative, lambda check, x: x.type)
    ferrule.providers.custom.CustomOperators.kernel("my.OnlyInts", types=["int64"])(np.negative)
    with pytest.raises(errors.NotImplemented, match=r"my.OnlyInts on float16.*'mine'"):
        session("(float16[n] x) => (y) { [mine] y = my.OnlyInts(x) }")


def test_kernel_query(toy):
    assert ferrule.has_kernel("toy", "Tanh", opset=13, types=[np.float32])
    assert not ferrule.has_kernel("toy", "Tanh", types="float16")
    assert not ferrule.has_kernel("toy", "Tanh", "com.microsoft")
    assert ferrule.has_kernel("CPUExecutionProvider", "Erf", opset=9) and not ferrule.has_kernel("cpu", "Erf", opset=8)
    assert not ferrule.has_kernel("cpu", "MatMul", types=["string"])
    with pytest.raises(errors.InvalidArgument, match="flaot"):
        ferrule.has_kernel("toy", "Tanh", types=["flaot"])


def test_kernel_lists_survive_the_manifest():
    kernels = {"Add": None, "my.Op": frozenset({DType.FLOAT}), "Mul": frozenset(DType) - {DType.FLOAT16}}
    text = with_kernels('schema = 1\nname = "a"\napi = ">=1"\n[kernels]\nOld = "*"', kernels)
    assert parse_manifest(text).kernels == kernels


def test_custom_operator():
    ferrule.register_operator("my", "Repeat", lambda x, *, times: np.repeat(x, times))
    found = session("(float[n] x) => (y) { t = my.Repeat <times = 2> (x) y = Exp(t) }")
    assert_allclose(found.run(None, {"x": floats(0, 1)})[0], np.exp([0, 0, 1, 1]), 1e-6)
    assert found.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(errors.InvalidArgument, match="taken"):
        ferrule.register_operator("", "Relu", np.abs)


@pytest.mark.parametrize(("kernel", "words"), [(lambda x: x[1:], "returned the shape"), (lambda x: {}[0], "KeyError")])
def test_a_faulty_kernel_is_named(register, kernel, words):
    class Faulty(KernelProvider):
        pass

    Faulty.kernel("Tanh")(kernel)
    register(Faulty, "faulty")
    with pytest.raises(errors.EPFail, match=f"node 'a'.*{words}"):
        session(SPLIT, ["faulty"]).run(None, {"x": floats(1, 2)})
