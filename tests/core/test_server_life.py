"""Threads, processes and memory."""

import _thread
import copy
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

import ferrule
from core.support import ROOT, model, python, run_options, session
from ferrule import errors
from ferrule.storage.files import wait_for_writes
from ferrule_ep_cpu.runtime.layout import Pool
from ferrule_ep_cpu.runtime.pool import shared_pool

W = np.random.default_rng(0).standard_normal((64, 9000), np.float32)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
posix = pytest.mark.skipif(os.name == "nt", reason="forks, or sets a limit on open files")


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
@posix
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


def long_chain(count, body="p{i} = MatMul(t{i}, w) t{j} = Tanh(p{i})"):
    lines = " ".join(body.format(i=i, j=i + 1) for i in range(count))
    return model(f"(float[n, 512] t0) => (t{count}) {{ {lines} }}", w=np.eye(512, dtype="f4"), axis=np.int64(0))


ENDLESS = np.ones((4096, 512), np.float32)  # Through 2,000 layers, minutes of work.


@pytest.mark.timeout(60)
@pytest.mark.parametrize("capture", [False, True])
def test_terminate_acts_between_kernels(capture):
    """With capture the graph is a segment, and -1 runs it without a recording."""
    found = session(long_chain(2000), entries={"ep.cpu.enable_graph_capture": str(int(capture))})
    options = run_options(gpu_graph_id=-1)
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Fail, match="terminate"):
        found.run(None, {"t0": ENDLESS}, options)
    options.terminate = False
    assert found.run(None, {"t0": ENDLESS[:0]}, options)[0].shape == (0, 512)


@pytest.mark.timeout(60)
def test_ctrl_c_acts_between_kernels_and_leaves_the_workers_free():
    found = session(long_chain(2000), intra_op_num_threads=2)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        found.run(None, {"t0": ENDLESS})
    assert Pool.from_address(shared_pool(None).address).busy[0] == 0
    assert found.run(None, {"t0": np.zeros((1, 512), "f4")})[0].sum() == 0


def test_a_copy_of_run_options_has_its_own_flag():
    options = run_options()
    twins = [copy.copy(options), copy.deepcopy(options), pickle.loads(pickle.dumps(options))]
    options.terminate = True
    assert all(is_right(session(model("(float[n, 64] x) => (y) { y = MatMul(x, w) }", w=W)), 1, twin) for twin in twins)


def test_one_arena_serves_all_segments_and_variants():
    def arena_bytes(count):
        body = "a{i} = Neg(t{i}) e{i} = Exp(a{i}) d{i} = Atan(e{i}) c{i} = Cast<to=11>(d{i}) m{i} = MatMul(c{i}, v) "
        source = long_chain(count, body + "t{j} = Cast<to=1>(m{i})")
        source.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(512), "v"))
        found = session(source)
        found.run(None, {"t0": ENDLESS[:64]})
        assert sum(kernel.kind == "numpy" for kernel in found.explain().segments[0].kernels) >= count
        (workspace,) = found._engine.providers[0].provider._host.idle
        return workspace.block.size

    assert arena_bytes(12) <= arena_bytes(3)


def test_a_load_does_not_wait_for_another_threads_compiler():
    inside, may_go_on = threading.Event(), threading.Event()

    def slow_type(check, x):
        inside.set()
        may_go_on.wait(60)
        return x.type

    ferrule.register_operator("my", "SlowToType", np.negative, slow_type)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(session, "(float[n] x) => (y) { y = my.SlowToType(x) }")
        assert inside.wait(60)
        assert session("(float[n] x) => (y) { y = Abs(x) }").run(None, {"x": [-1.0]})[0] == 1
        assert not slow.done()
        may_go_on.set()
        assert slow.result().run(None, {"x": [1.0]})[0] == -1


@linux
def test_a_fork_during_another_threads_first_load_and_a_load_after_the_main_thread(path):
    """The first load is the one that imports."""
    script = f"""if True:
        import os, signal, threading, time, numpy, ferrule
        def check():
            found = ferrule.InferenceSession(open({str(path)!r}, "rb").read())
            assert found.run(None, {{"x": numpy.zeros((1, 64), "f4")}})[0].shape == (1, 9000)
        (first := threading.Thread(target=check)).start()
        children = []
        while first.is_alive() and len(children) < 6:
            if not (child := os.fork()):
                signal.alarm(100)
                check()
                os._exit(0)
            children.append(child)
            time.sleep(0.04)
        assert children and all(os.waitpid(child, 0)[1] == 0 for child in children)
        threading.Thread(target=lambda: (threading.main_thread().join(), check(), print("done"))).start()"""
    assert python("-W", "ignore", "-c", script, FERRULE_CACHE_DIR="off").strip() == "done"


@linux
def test_many_sessions_and_many_models_fit_few_descriptors(path, tmp_path):
    script = f"""if True:
        import resource, shutil, numpy, ferrule
        from ferrule.formats import weights
        from ferrule.storage.files import wait_for_writes
        ferrule.InferenceSession({str(path)!r})
        wait_for_writes()
        weights.MAX_OPEN_FILES = 8
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        found = [ferrule.InferenceSession({str(path)!r}) for _ in range(100)]
        copies = [shutil.copy({str(path)!r}, f"{tmp_path}/{{n}}.onnx") for n in range(40)]
        models = list(map(ferrule.load_model, copies))
        print({{s.run(None, {{"x": numpy.ones((1, 64), "f4")}})[0].size for s in found}})
        print({{m.initializers["w"].read().size for m in models}}, found[-1].explain().cache.split()[0])"""
    assert python("-c", script).split() == ["{9000}", f"{{{W.size}}}", "restored"]
