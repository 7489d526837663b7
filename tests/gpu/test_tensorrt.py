"""The TensorRT provider, on stand-ins for TensorRT and for the GPU."""

import importlib.util
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import ferrule
from ferrule.errors import InvalidArgument
from ferrule.providers.discovery import find_provider
from ferrule.testing import EngineSuite
from gpu.stand_in import forget_probe, tensorrt
from gpu.support import unavailable
from native import floats, model

W = np.linspace(-1, 1, 128 * 128, dtype=np.float32).reshape(128, 128) / 8
LAYERS = "(float[n, 128] x) => (y) { [up] a = MatMul(x, w) [bend] b = Tanh(a) [down] y = MatMul(b, w) }"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    if find_provider("tensorrt") is None or importlib.util.find_spec("tensorrt_bindings") is None:
        unavailable("tensorrt", "ferrule-ep-tensorrt or TensorRT's bindings are not installed")
    return tensorrt.real_bindings(tmp_path_factory.mktemp("libraries"))


@pytest.fixture(autouse=True)
def trt(real, stand_in, monkeypatch):
    from ferrule_ep_tensorrt import library

    module = tensorrt.module(real, stand_in.runtime)
    monkeypatch.setitem(sys.modules, "tensorrt", module)
    library.tensorrt.cache_clear()
    forget_probe("tensorrt")
    yield module.state
    forget_probe("tensorrt")


def session(text=LAYERS, **options):
    return ferrule.InferenceSession(model(text, w=W), providers=[("TensorrtExecutionProvider", options)])


def check(found, rng, rows, tolerance=1e-5):
    x = floats(rng, rows, 128)
    assert_allclose(found.run(None, {"x": x})[0], np.tanh(x @ W) @ W, atol=tolerance * 30, strict=True)


class TestTensorRt(EngineSuite):
    provider = "tensorrt"
    options = {"use_tf32": False}  # noqa: RUF012

    def node_test_names(self):
        return ["test_matmul_3d", "test_conv_with_strides_padding", "test_gather_1", "test_reshape_negative_dim"]


def test_the_real_signatures_refuse_a_wrong_call(real):
    assert tensorrt.accepts(real.IExecutionContext.set_tensor_address, ("x", 4096), real)
    assert not tensorrt.accepts(real.IExecutionContext.set_tensor_address, (4096, "x"), real)
    assert not tensorrt.accepts(real.IExecutionContext.execute_async_v3, (), real)


def test_without_a_gpu_it_is_listed_with_the_reason(real, stand_in, monkeypatch):
    from ferrule_ep_cuda.libraries import cuda

    monkeypatch.setitem(vars(cuda), "has_driver", False)
    forget_probe("tensorrt")
    assert not find_provider("tensorrt").is_usable and "no NVIDIA driver" in find_provider("tensorrt").problem
    forget_probe("tensorrt")


def test_it_comes_before_cuda(trt):
    names = ferrule.get_available_providers()
    assert names.index("TensorrtExecutionProvider") < names.index("CUDAExecutionProvider")


def test_cuda_takes_what_the_parser_refuses_with_no_copy_between(trt, rng):
    trt.refused.add("Tanh")
    found = session(device_id=1, trt_max_workspace_size=1 << 30, use_tf32=False)
    check(found, rng, 64)
    assert [[node.op_type for node in plan.model.graph.node] for plan in trt.plans] == [["MatMul"], ["MatMul"]]
    excluded = session(trt_op_types_to_exclude="Tanh")
    check(excluded, rng, 64)
    explained = excluded.explain()
    assert [segment.provider for segment in explained.segments] == ["tensorrt", "cuda", "tensorrt"]
    assert [(copy.value, copy.target) for copy in explained.copies] == [("x", "cuda:0"), ("y", "host")]


def test_it_runs_on_the_stream_that_the_user_gives_cuda(trt, stand_in, rng):
    stand_in.runtime.setDevice(0)
    stream = stand_in.runtime.streamCreateWithFlags(0)
    check(session(user_compute_stream=str(stream)), rng, 3)
    assert trt.streams == {stream}


def test_two_gpus_for_one_device_are_refused(trt):
    with pytest.raises(InvalidArgument, match="share a device, but their 'device_id' differs"):
        ferrule.InferenceSession(
            model(LAYERS, w=W), providers=[("tensorrt", {"device_id": 1}), ("cuda", {"device_id": 0})]
        )


def test_a_stated_profile_is_built_at_load_and_grows_past_its_end(trt, rng):
    found = session(
        trt_profile_min_shapes="x:2x128", trt_profile_opt_shapes="x:8x128", trt_profile_max_shapes="x:20x128"
    )
    assert [plan.ranges for plan in trt.plans] == [{"x": [[2, 128], [8, 128], [20, 128]]}]
    for rows in (2, 20, 21, 1, 32):
        check(found, rng, rows)
    assert [plan.ranges["x"] for plan in trt.plans[1:]] == [[[1, 128], [32, 128], [32, 128]]]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (("x:1x128", "x:2x128", ""), "must all name the same inputs"),
        (("x:1*128",) * 3, "must look like"),
        (("x:1x128,x:2x128",) * 3, "names 'x' twice"),
        (("x:1",) * 3, "must have the rank 2"),
        (("x:9x128", "x:2x128", "x:3x128"), "must not shrink"),
    ],
)
def test_a_wrong_profile_is_named(trt, shapes, message):
    options = {f"trt_profile_{word}_shapes": text for word, text in zip(("min", "opt", "max"), shapes, strict=True)}
    with pytest.raises(InvalidArgument, match=message):
        session(**options)


def test_float16_reaches_the_weights_but_not_the_caller(trt, rng):
    check(session(trt_fp16_enable="1"), rng, 5, tolerance=1e-3)
    graph = trt.plans[0].model.graph
    assert [node.op_type for node in graph.node] == ["Cast", "MatMul", "Tanh", "MatMul", "Cast"]
    assert [weight.data_type for weight in graph.initializer] == [onnx.TensorProto.FLOAT16]
