"""Threads, processes and memory."""

import gc
import multiprocessing
import os
import pickle
import runpy
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from core.support import ROOT, model, run_options, session
from ferrule.storage.files import wait_for_writes

W = np.random.default_rng(0).standard_normal((64, 9000), np.float32)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.onnx"
    onnx.save(model("(float[n, 64] x) => (y) { y = MatMul(x, w) }", w=W), path)
    return path


def is_right(found, rows=3, options=None):
    x = np.full((rows, 64), rows, np.float32)
    assert_allclose(found.run(None, {"x": x}, options)[0], x @ W, 1e-3, 1e-3)
    return True


def usage():
    gc.collect()
    megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
    return np.array([megabytes, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))])


@linux
def test_eight_threads_and_mixed_shapes():
    found = session("(float[a, b] x, float[c, d] z) => (y) { t = Add(x, z) y = Relu(t) }")

    def calls(thread, count):
        for call in range(count):
            x = np.full((1 + call % 23, 1 + call % 101), call - thread, np.float32)
            z = x[:1] if call % 3 else x
            assert (found.run(None, {"x": x, "z": z})[0] == np.maximum(x + z, 0)).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(calls, range(8), [200] * 8))
        before = usage()
        list(pool.map(calls, range(8), [1250] * 8))
        assert usage()[0] - before[0] < 20
    assert found.compilations == 2


@linux
def test_dropped_sessions_leave_nothing(path):
    assert all(is_right(session(path)) for _ in range(5))
    wait_for_writes()
    before = usage()
    assert all(is_right(session(path)) for _ in range(60))
    wait_for_writes()
    assert (usage() - before <= [30, 0, 0]).all()


@linux
def test_dropping_a_session_frees_its_code_and_weights_at_once(path):
    wait_for_writes()
    descriptors = usage()[2]
    found = session(path)
    wait_for_writes()
    entry = weakref.ref(found._engine.main.program.variants[0].entry)
    gc.disable()
    try:
        del found
        assert entry() is None and len(os.listdir("/proc/self/fd")) == descriptors
    finally:
        gc.enable()


def test_arena_switch_and_shrink_entry(path, monkeypatch):
    found, released = session(path), []
    entry = found._engine.main.program.variants[0].entry
    release = type(entry).release_memory
    monkeypatch.setattr(type(entry), "release_memory", lambda self: released.append(release(self)))
    assert is_right(found) and not released
    assert is_right(found, options=run_options(**{"memory.enable_memory_arena_shrinkage": "cpu:0"}))
    assert is_right(session(path, enable_cpu_mem_arena=False)) and is_right(found)
    assert len(released) == 2


def test_pickled_by_reference(path):
    data = pickle.dumps(session(path, [("cpu", {"native": False})], intra_op_num_threads=1))
    copy = pickle.loads(data)
    assert len(data) < 2000 and is_right(copy)
    assert copy.get_provider_options()["CPUExecutionProvider"]["native"] == "0"


def test_spawn(path):
    x = np.ones((2, 64), np.float32)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_allclose(pool.apply(session(path).run, (None, {"x": x}))[0], x @ W, 1e-3, 1e-3)


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_runs(path):
    found, done = session(path, intra_op_num_threads=2), threading.Event()

    def keep_running():
        while not done.is_set():
            found.run(None, {"x": np.ones((40, 64), np.float32)})

    def child():
        x = np.zeros((5, 64), np.float32)
        x[:, 7] = 1
        assert_allclose(found.run(["y", "x"], {"x": x})[0][4], W[7], 1e-5)  # Compiles in the child.
        assert_allclose(found.run(None, {"x": x})[0][4], W[7], 1e-5)

    threading.Thread(target=keep_running).start()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    done.set()
    assert process.exitcode == 0


def test_the_ray_examples_worker(path):
    predictor = runpy.run_path(ROOT / "examples/ray_batch_inference.py")["Predictor"]
    batch = {"row": np.arange(2), "x": np.ones((2, 64), np.float32)}
    assert_allclose(predictor(pickle.loads(pickle.dumps(session(path))))(batch)["y"], batch["x"] @ W, 1e-3, 1e-3)
