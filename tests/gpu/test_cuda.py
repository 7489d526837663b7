"""The CUDA provider's host code, on the stand-in."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule.errors import EPFail, Fail, FallbackWarning, InvalidArgument
from ferrule.runtime import Runtime
from gpu import models
from gpu.stand_in import forget_probe, installed
from gpu.stand_in.blas import BIAS, COMPUTE_32F, FAST_TF32, GELU, RELU
from gpu.support import Pair, assert_close, gpu_session
from native import floats, model, open_session

DOUBLE = model("(float[n] x) => (float[n] y) { y = Add(x, x) }")
SQUARE = model("(float[b, n, n] x) => (float[b, n, n] y) { t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(t, x) }")


@pytest.fixture(autouse=True)
def runtime(stand_in):
    stand_in.runtime.calls.clear()
    return stand_in.runtime


def products(stand_in, run):
    """Those of a second run, since a first one may be checked by others."""
    run()
    stand_in.cublas.products.clear()
    run()
    return stand_in.cublas.products


def test_a_run_with_bound_tensors_synchronises_once_and_allocates_nothing(runtime, monkeypatch):
    monkeypatch.setenv("FERRULE_DEBUG", "")
    data = models.encoder(layers=2, width=24, heads=2, vocabulary=50)
    for capture in (False, True):
        session, feed = (
            gpu_session(data, "cuda", enable_cuda_graph=capture, replay_repeated_runs=False),
            models.tokens(2, 9, 50),
        )
        binding = session.io_binding()
        for name, x in feed.items():
            binding.bind_cpu_input(name, x)
        binding.bind_ortvalue_output("x2", ferrule.OrtValue.ortvalue_from_shape_and_type((2, 9, 24), "f", "cuda"))
        for _ in range(6):
            runtime.calls.clear()
            session.run_with_iobinding(binding)
        assert (runtime.calls["streamSynchronize"], runtime.calls["malloc"]) == (1, 0)
        assert (runtime.calls["graphLaunch"], runtime.calls["launchKernel"] > 0) == (capture, not capture)
        assert_close(binding.copy_outputs_to_cpu(), open_session(data).run(None, feed))
    runtime.calls.clear()
    session.release_captured_graph(0)
    assert runtime.calls["graphExecDestroy"] >= 1


def test_batched_products_are_one_call_and_tf32_is_the_default(stand_in, rng):
    x = floats(rng, 3, 9, 9)
    pair, default = Pair(SQUARE, "cuda"), ferrule.InferenceSession(SQUARE, providers=["CUDAExecutionProvider"])
    found = products(stand_in, lambda: (pair.check(x=x), default.run(None, {"x": x})))
    assert [(p.transa, p.transb, p.count, p.compute) for p in found] == [(0, 1, 3, COMPUTE_32F), (0, 1, 3, FAST_TF32)]
    assert 0 < np.abs(default.run(None, {"x": x})[0] - pair.check(x=x)[0]).max() < 0.02


def test_a_batch_too_large_for_one_call(stand_in, rng):
    pair = Pair(SQUARE, "cuda")
    x = floats(rng, 65540, 5, 5)
    assert [p.count for p in products(stand_in, lambda: pair.check(x=x))] == [65535, 5]


def test_two_batch_axes_reach_cublas_when_each_call_has_work_enough(stand_in, monkeypatch, rng):
    monkeypatch.setattr("ferrule_ep_cuda.products.LEAST_FLOPS_IN_A_CALL", 5000)
    text = """(float[b, s, 3, 8] x) => (float[] y) {
        q = Transpose<perm=[0, 2, 1, 3]>(x) k = Transpose<perm=[0, 2, 3, 1]>(x) y = MatMul(q, k) }"""
    pair = Pair(model(text), "cuda")
    for length, counts in ((20, [3, 3]), (6, [])):
        x = floats(rng, 2, length, 3, 8)
        assert [p.count for p in products(stand_in, lambda x=x: pair.check(x=x))] == counts


@pytest.mark.parametrize(
    ("activation", "keeps_nan", "epilogue"),
    [("Identity", False, BIAS), ("Relu", True, BIAS + RELU), ("Relu", False, 1), ("Gelu", True, 1),
     ('Gelu<approximate="tanh">', False, BIAS + GELU)],
)  # fmt: skip
def test_an_epilogue_goes_to_cublas_only_as_the_same_function(
    stand_in, monkeypatch, rng, activation, keeps_nan, epilogue
):
    monkeypatch.setattr(stand_in.cublas, "relu", np.maximum if keeps_nan else np.fmax)
    stand_in.verdicts.clear()
    text = (
        f"(float[n, 7] x, float[n, 5] r) => (y) {{ p = MatMul(x, w) q = Add(p, b) s = Add(q, r) y = {activation}(s) }}"
    )
    pair = Pair(model(text, w=floats(rng, 7, 5), b=floats(rng, 5)), "cuda")
    feed = {"x": floats(rng, 6, 7), "r": floats(rng, 6, 5)}
    feed["x"][2, 3] = np.nan
    (found,) = products(stand_in, lambda: pair.check(**feed))
    assert (found.epilogue, found.has_addend) == (epilogue, epilogue != 1)
    stand_in.verdicts.clear()


def test_paths_that_fail_their_first_check_give_way_to_portable_kernels(stand_in, monkeypatch, rng):
    compile_program = stand_in.nvrtc.createProgram

    def with_swapped_fragments(text, *rest):
        return compile_program(text.replace("float a0, float a1, float a2", "float a0, float a2, float a1"), *rest)

    monkeypatch.setattr(stand_in.cublas, "error", 1.0)
    monkeypatch.setattr(stand_in.nvrtc, "createProgram", with_swapped_fragments)
    monkeypatch.setenv("FERRULE_CACHE_DIR", "off")
    stand_in.verdicts.clear()
    with pytest.warns(FallbackWarning, match="failed their check") as caught:
        pair = Pair(SQUARE, "cuda", use_tf32=True)
        pair.check(x=floats(rng, 2, 9, 9))
    stand_in.verdicts.clear()
    assert len(caught) == 2 and pair.kinds == {"tiled"}


@pytest.mark.parametrize(("architecture", "types"), [(75, ["float16"]), (80, ["float16", "bfloat16"])])
def test_halves_go_to_cublas_where_it_has_them(stand_in, monkeypatch, rng, architecture, types):
    monkeypatch.setattr(stand_in.runtime, "architecture", architecture)
    text = "(float16[8, 8] h, bfloat16[8, 8] b) => (float16[] y, bfloat16[] z) { y = MatMul(h, h) z = MatMul(b, b) }"
    x = rng.integers(-4, 5, (8, 8))
    with pytest.warns(FallbackWarning, match=r"sm_75\) has no bfloat16") if architecture == 75 else nullcontext():
        pair = Pair(model(text), "cuda")
    found = products(stand_in, lambda: pair.check(0, h=x.astype("f2"), b=x.astype(ml_dtypes.bfloat16)))
    assert [(p.dtype, p.result) for p in found] == [(name, name) for name in types]


def test_the_users_stream_takes_the_work_and_survives(runtime, rng):
    runtime.setDevice(0)
    stream = runtime.streamCreateWithFlags(0)
    options = {"user_compute_stream": str(stream), "has_user_compute_stream": "1", "cudnn_conv_algo_search": "DEFAULT"}
    Pair(SQUARE, "cuda", enable_cuda_graph="1", **options).check(x=floats(rng, 1, 5, 5))
    gc.collect()
    assert runtime.objects[stream].done > 0
    with pytest.raises(InvalidArgument, match="stream's address"):
        gpu_session(DOUBLE, "cuda", user_compute_stream="fast")


def test_a_second_gpu_leaves_the_current_one_alone(runtime, rng):
    pair = Pair(DOUBLE, "cuda", device_id=1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: pair.check(x=floats(rng, 5)) and runtime.getDevice()).result() == 0
    elsewhere = ferrule.OrtValue.ortvalue_from_numpy(np.ones(3, "f"), "cuda", 0)
    assert pair.gpu.run(None, {"x": elsewhere})[0].tolist() == [2, 2, 2]
    with pytest.raises(EPFail, match="numbered 0 to 1"):
        gpu_session(DOUBLE, "cuda", device_id=2)


def test_a_second_gpu_makes_no_context_on_the_first(build_folder, rng):
    def work():
        with installed(build_folder) as fresh:
            Pair(SQUARE, "cuda", device_id=1, capture=True).check(x=floats(rng, 1, 5, 5))
            gc.collect()
            return fresh.runtime.contexts, fresh.runtime.calls["free"] > 0

    forget_probe("cuda")  # What earlier tests left on the first GPU goes now.
    gc.collect()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == ({1}, True)


@pytest.mark.parametrize(
    ("visible", "numbers"), [(None, [0, 1]), ("1", [1]), ("GPU-2,0", [1, 0]), ("0,7,1", [0]), ("", []), ("-1", [])]
)
def test_listing_does_not_start_cuda(runtime, monkeypatch, visible, numbers):
    from ferrule_ep_cuda.discovery import device_names

    monkeypatch.setattr(runtime, "is_started", False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with nullcontext() if numbers else pytest.raises(EPFail, match="CUDA_VISIBLE_DEVICES"):
        assert device_names() == [f"Stand-in {n}" for n in numbers]
    assert not runtime.is_started


@pytest.mark.parametrize(("how", "message"), [("silently", "waited 0 s"), ("with an error", "REMOTE_ERROR")])
def test_a_lost_worker_ends_the_exchange_with_an_error(stand_in, monkeypatch, how, message):
    device = Runtime([("cuda", {"exchange_timeout": 0})]).device
    exchange = device.connect(0, 1, lambda data: data)
    monkeypatch.setattr(stand_in.nccl, "lost_peer", how)
    with pytest.raises(EPFail, match=message):
        exchange.reduce_scatter(device.upload(np.ones(4, "f")))
    exchange.close()
    device.synchronize()
    assert stand_in.runtime.calls["communicator aborted"] == 1


def test_exported_results_are_used_again_without_the_allocator(stand_in, runtime, monkeypatch):
    monkeypatch.setenv("FERRULE_DEBUG", "")
    session, x = gpu_session(DOUBLE, "cuda"), ferrule.OrtValue.ortvalue_from_numpy(np.ones(3, "f"), "cuda")
    for _ in range(3):
        runtime.calls.clear()
        runtime.setDevice(0)
        stand_in.cupy.from_dlpack(session.run_with_ort_values(None, {"x": x})[0])
    assert [runtime.calls[name] for name in ("malloc", "free", "deviceSynchronize")] == [0, 0, 1]


def test_copies_larger_than_the_staging_memory(rng):
    x = floats(rng, 5_000_001)
    first, second = (ferrule.OrtValue.ortvalue_from_numpy(x + n, "cuda") for n in range(2))
    assert_close([first.numpy(), second.numpy()], [x, x + 1], 0)


def test_memory_limits(runtime, monkeypatch):
    x = np.ones(1 << 18, "f")
    with pytest.raises(Fail, match=r"out of memory.*gpu_mem_limit"):
        gpu_session(DOUBLE, "cuda", gpu_mem_limit=str(x.nbytes)).run(None, {"x": x})
    session = gpu_session(DOUBLE, "cuda")
    with monkeypatch.context() as patch, pytest.raises(Fail, match="out of memory"):
        patch.setattr(runtime, "capacity", 0)
        session.run(None, {"x": x})
    assert (session.run(None, {"x": x})[0] == 2).all()


def test_a_dropped_session_frees_its_memory(runtime, rng):
    gc.collect()
    runtime.finish()
    before = runtime.allocations.keys() | runtime.pinned.keys()
    Pair(SQUARE, "cuda", capture=True).check(x=floats(rng, 1, 5, 5))
    gc.collect()
    runtime.finish()
    assert runtime.allocations.keys() | runtime.pinned.keys() <= before


def test_a_tensor_in_a_reference_cycle_goes_back_to_the_pool_alive():
    cycle = [ferrule.OrtValue.ortvalue_from_numpy(np.zeros(11, "f"), "cuda")]
    address, _ = cycle[0].data_ptr(), cycle[0].numpy()
    cycle.append(cycle)
    del cycle
    gc.collect()
    again = ferrule.OrtValue.ortvalue_from_numpy(np.ones(11, "f"), "cuda")
    assert again.data_ptr() == address and again.numpy().all()


def test_memory_dropped_during_a_capture_is_freed_after_it(stand_in, runtime, monkeypatch, rng):
    from ferrule_ep_cuda.handles import reserve

    garbage, launch = [reserve(0, 8)], stand_in.driver.launchKernel
    address = garbage[0].address

    def collecting_launch(*arguments):
        if runtime.thread.is_capturing:
            garbage.clear()
        launch(*arguments)

    monkeypatch.setattr(stand_in.driver, "launchKernel", collecting_launch)
    Pair(DOUBLE, "cuda", capture=True).check(x=floats(rng, 5))
    runtime.finish()
    assert not garbage and address not in runtime.allocations


def test_dlpack_shares_memory_and_orders_streams(stand_in, runtime):
    cupy = stand_in.cupy
    runtime.setDevice(0)
    theirs, address = runtime.streamCreateWithFlags(runtime.streamNonBlocking), runtime.malloc(12)
    array = cupy.ndarray((3,), "f", cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 12, None, 0), 0))
    runtime.enqueue(theirs, lambda: runtime.view(address, 12).view("f").fill(21))  # Not done until it is waited for.

    def their_stream():
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, theirs)))

    with their_stream():
        x = ferrule.OrtValue.from_dlpack(array)
    (y,) = gpu_session(DOUBLE, "cuda").run_with_ort_values(None, {"x": x})
    late = ferrule.OrtValue.ortvalue_from_numpy(np.full(3, 7, "f"), "cuda")
    with their_stream():
        results = [cupy.from_dlpack(value) for value in (y, late)]
    assert (x.data_ptr(), results[0].data.ptr) == (address, y.data_ptr())
    del y, late
    runtime.streamSynchronize(theirs)
    assert [runtime.view(result.data.ptr, 12).view("f").tolist() for result in results] == [[42] * 3, [7] * 3]


def fails_with(runtime, status):
    def count():
        raise runtime.CUDARuntimeError(status)

    return count


@pytest.mark.parametrize(
    ("version", "status", "message"),
    [(0, 35, "no NVIDIA driver is installed"), (11040, 35, "for CUDA 11.4, which is too old"), (12090, 100, "no GPU")],
)
def test_what_is_missing_is_named_in_one_warning(runtime, monkeypatch, version, status, message):
    from ferrule_ep_cuda.libraries import cuda

    monkeypatch.setattr(runtime, "driverGetVersion", lambda: version)
    monkeypatch.setitem(vars(cuda), "has_driver", bool(version))
    monkeypatch.setattr(runtime, "getDeviceCount", fails_with(runtime, status))
    forget_probe("cuda")
    try:
        with pytest.warns(FallbackWarning, match=message) as caught:
            session = ferrule.InferenceSession(DOUBLE, providers=["CUDAExecutionProvider"])
    finally:
        forget_probe("cuda")
    assert len(caught) == 1 and session.get_providers() == ["CPUExecutionProvider"]


def test_without_cupy_the_error_names_the_extras(monkeypatch):
    from ferrule_ep_cuda.libraries import Libraries

    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(EPFail, match=r"CuPy is not installed.*\[cuda12\] or \[cuda13\]"):
        _ = Libraries().runtime


@pytest.mark.hub
def test_minilm():
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    feed = models.tokens(2, 11) | {"token_type_ids": np.zeros((2, 11), np.int64)}
    assert_close(gpu_session(path, "cuda", capture=True).run(None, feed), open_session(path).run(None, feed))
