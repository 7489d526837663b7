"""The OpenVINO provider, on the CPU."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ferrule
import manual
from core.support import python
from ferrule.errors import FallbackWarning, InvalidArgument
from ferrule.testing import EngineSuite
from native import floats, model


class TestOpenVino(EngineSuite):
    provider = "openvino"
    known_failures = {  # noqa: RUF012
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "See docs/conformance.md."
    }

    def node_test_names(self):
        return super().node_test_names()[:: int(os.environ.get("FERRULE_TEST_NODES", "1"))]


def session(text, options=(), **weights):
    return ferrule.InferenceSession(model(text, **weights), providers=[("OpenVINOExecutionProvider", dict(options))])


def providers_of(found):
    return {node.name: node.providers for node in found.explain().nodes}


@pytest.mark.parametrize("page", manual.pages(HOME := "openvino/test_openvino.py"))
def test_a_reader_can_follow(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(model("(float[n] x) => (float[n] y) { y = Neg(x) }"))
    names = {"ferrule": ferrule}
    manual.follow(page, HOME, names)
    assert "segment 0 on openvino" in names["printed"][0]
    assert names["session"].run(None, {"x": [3]})[0].tolist() == [-3]


def test_no_telemetry_is_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry')")
    code = "import ferrule; print(ferrule.get_available_providers())"
    assert "OpenVINOExecutionProvider" in python("-c", code, path=[tmp_path])


@pytest.mark.filterwarnings("error", "ignore:[0-9]+ of [0-9]+ nodes fall back")
def test_a_node_that_it_cannot_convert_is_left_out_of_the_engine(rng):
    text = "(float[n, 256] x) => (y) { [product] a = MatMul(x, w) [wrap] y = Pad<mode='wrap'>(a, pads) }".replace(
        "'", '"'
    )
    w = floats(rng, 256, 256)
    found = session(text, w=w, pads=[0, 1, 0, 1])
    x = floats(rng, 3, 256)
    assert_allclose(found.run(None, {"x": x})[0], np.pad(x @ w, [(0, 0), (1, 1)], "wrap"), atol=1e-3)
    assert providers_of(found) == {"product": ("openvino",), "wrap": ("cpu",)}


def test_an_integer_past_32_bits_keeps_its_value():
    found = session("(int64[n] x) => (y) { y = Neg(x) }")
    assert found.run(None, {"x": np.array([7])})[0].tolist() == [-7]
    with pytest.warns(FallbackWarning, match="past 32 bits"):
        assert found.run(None, {"x": np.array([2**40])})[0].tolist() == [-(2**40)]


@pytest.mark.parametrize(
    "options",
    [
        {"disable_dynamic_shapes": "True"},
        {"device_type": "auto:cpu", "precision": "ACCURACY"},
        {"device_type": "HETERO:CPU"},
        {"num_of_threads": "2", "num_streams": "2", "load_config": '{"CPU": {"PERF_COUNT": "YES"}}'},
    ],
)
@pytest.mark.filterwarnings("error")
def test_onnxruntimes_options(options, rng):
    found = session("(float[n, 4] x) => (y) { y = Tanh(x) }", options)
    for x in (floats(rng, 2, 4), floats(rng, 5, 4)):
        assert_allclose(found.run(None, {"x": x})[0], np.tanh(x), atol=1e-5)
    assert providers_of(found) == {"y": ("openvino",)}


def test_wrong_options_are_named():
    text = "(float[n] x) => (y) { y = Tanh(x) }"
    with pytest.warns(FallbackWarning, match="device_type names NPU.7, but OpenVINO finds only CPU"):
        assert session(text, {"device_type": "NPU.7"}).get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(InvalidArgument, match="load_config must be JSON"):
        session(text, {"load_config": "{"})
