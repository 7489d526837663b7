"""`--target webgpu` in Chromium, whose adapter here is software, and its fallback."""

import json

import numpy as np
import pytest
import small_models
from small_models import parse
from web_cases import WRONG_FEEDS, assert_messages, cases, four_bits

from ferrule.errors import NotImplemented as Unsupported
from ferrule_standalone import compile_model

pytest.importorskip("ferrule_simt")

ON_GPU = {"executionProviders": ["webgpu"]}


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(0, 1, shape).astype(np.float32)


def dense_encoder():
    model = small_models.encoder()
    del model.graph.node[-1], model.graph.output[-1]
    return model


def vision():
    return parse(
        """g (float[n, 3, 9, 9] x) => (float[n, 2] best, int64[n, 2] at, int8[n, 96] codes, int64[2] shape) {
            c = Conv<pads = [1, 1, 1, 1]>(x, filters)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
            flat = Flatten(p)
            best, at = TopK(flat, two)
            codes = Cast<to = 3>(flat)
            shape = Shape(flat)
        }""",
        filters=normal(6, 3, 3, 3),
        two=[2],
    )


def sizes_from_an_input():
    text = "g (float[n] x, int64[2] to) => (float[a, b] y, float[n] same) { y = Reshape(x, to) same = Identity(x) }"
    return parse(text)


def teamwork():
    """Chromium alone refuses a barrier that not all of a group provably reach."""
    text = """g (float[2, n] x, int64[n, 1] rows, float[9] table) => (total, best, at, sums, p) {
        total = CumSum(x, one)
        best, at = TopK(x, two)
        row = Gather(x, one)
        sums = ScatterND<reduction = "add">(table, rows, row)
        g = Gather(table, rows)
        p = Softmax<axis = 0>(g)
    }"""
    return parse(text, one=1, two=[2])


MODELS = {
    "teamwork": (teamwork(), [{"x": normal(2, 601), "rows": np.arange(601)[:, None] % 9, "table": normal(9)}]),
    "encoder": (dense_encoder(), [small_models.tokens(2, 3), small_models.tokens(1, 37)]),
    "vision": (vision(), [{"x": normal(3, 3, 9, 9)}, {"x": normal(0, 3, 9, 9)}]),
    "four_bits": (four_bits(0), [{"x": normal(1, 64)}, {"x": normal(9, 64)}]),
    "reshape": (sizes_from_an_input(), [{"x": normal(6), "to": np.array(to)} for to in ([2, 3], [6, 1])]),
}


@pytest.fixture(scope="module")
def compiled(root):
    def folder(name):
        if not (root / f"gpu_{name}").exists():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("ferrule_standalone.web.gpu_program._USUAL_BUFFER", 4096)  # Several buffers of weights.
                compile_model(MODELS[name][0], root / f"gpu_{name}", target="webgpu", cpus=["simd"])
        return f"gpu_{name}"

    return folder


@pytest.mark.parametrize("name", MODELS)
def test_answers_are_the_sessions(name, compiled, root, page):
    model, feeds = MODELS[name]
    request = {"folder": compiled(name), "cases": cases(root, f"gpu_{name}", model, *feeds)}
    found = page.call("tensors.compare", options=ON_GPU, **request)
    assert found["backend"]["name"] == "webgpu"
    assert max(found["errors"]) < 1e-5


def test_a_wrong_feed_is_named_and_the_session_goes_on(compiled, root, page):
    found = page.call("api.wrongFeeds", folder=compiled("encoder"), options=ON_GPU)
    assert_messages(found, WRONG_FEEDS)
    assert found["goesOn"]
    assert len(json.loads((root / "gpu_encoder/model.webgpu.json").read_text())["weightCuts"]) > 3


def test_without_a_gpu_webassembly_runs_and_says_why(compiled, root, engine):
    model, feeds = MODELS["encoder"]
    found = engine.call("tensors.compare", folder=compiled("encoder"), cases=cases(root, "fallback", model, *feeds))
    assert found["backend"]["name"] == "wasm" and "WebGPU adapter" in found["backend"]["reason"]
    assert max(found["errors"]) < 1e-5


def test_tensors_stay_on_the_gpu_and_a_lost_device_is_replaced(root, page):
    text = "g (float[n] x) => (float[n] y, bool[n] flags) { y = Add(x, x) flags = Greater(y, bound) }"
    compile_model(parse(text, bound=np.float32(20)), root / "double", target="webgpu", cpus=["simd"])
    found = page.call("api.staying")
    assert (found["location"], found["y"], found["flags"]) == ("gpu-buffer", [16, 32, 48], [0, 1, 1])
    assert (found["onCpu"], found["afterLoss"]) == ([32, 64, 96], [2])
    assert_messages(found, {"data": "await tensor.getData()", "lost": "the GPU was lost"})


@pytest.mark.parametrize(("model", "named"), [(small_models.encoder, "NonZero"), (small_models.mixed, "Loop")])
def test_a_node_with_no_gpu_kernel_is_named(model, named, tmp_path):
    with pytest.raises(Unsupported, match=f"(?s){named}.*Use --target wasm32"):
        compile_model(model(), tmp_path, target="webgpu", cpus=["simd"])
