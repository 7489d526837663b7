import multiprocessing
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import ferrule
from ferrule.errors import Fail, InvalidArgument
from ferrule.providers import cache
from ferrule_ep_cpu import provider
from ferrule_ep_cpu.compiler import objects
from ferrule_ep_cpu.llvm import codegen, ir, jit
from ferrule_ep_cpu.runtime.code import runtime_code, runtime_functions
from ferrule_ep_cpu.runtime.memory import Recycler
from ferrule_ep_cpu.runtime.pool import WorkerPool
from ferrule_ep_cpu.target import find_target, targets
from native import Pair, floats, model, open_session

LAYER = "(float[m, 64] x) => (y) { p = MatMul(x, w) y = Tanh(p) }"
WEIGHT = np.linspace(-0.1, 0.1, 64 * 200, dtype=np.float32).reshape(64, 200)


def is_right(session, rows=900):
    x = floats(np.random.default_rng(rows), rows, 64)
    return np.allclose(session.run(None, {"x": x})[0], np.tanh(x @ WEIGHT), atol=1e-5)


class Compiled(Exception):
    pass


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("amx", ""),
        ("avx512", ""),
        ("avx512", "avx512vnni avx512bf16"),
        ("avx2", ""),
        ("avx2", "avxvnni"),
        ("neon", ""),
        ("neon", "dotprod"),
    ],
)
def test_every_kind_of_kernel_compiles_for_every_target(name, extra, monkeypatch, rng):
    target = replace(targets()[name], features=targets()[name].features | set(extra.split()))
    text = """(float[n, 32, h, 16] x, uint8[m, 32] a, int64[k] i) => (y, z, g, r, u, v) {
        c = Conv<pads=[1, 1, 1, 1]>(x, w) t = Attention<is_causal=1>(c, c, c) e = Gelu(t) s = Softmax(e)
        y = Cast<to=10>(s) z = MatMulInteger(a, b) f = Cast<to=1>(a) g = Gather<axis=1>(f, i)
        r = com.microsoft.MatMulNBits<K=32, N=4, block_size=32, accuracy_level=4>(f, codes, scales)
        u = Gemm<transA=1>(f, f) wide = Cast<to=1>(b) v = MatMul(f, wide) }"""
    weights = {"w": floats(rng, 32, 32, 3, 3), "b": rng.integers(-9, 9, (32, 5), np.int8), "scales": floats(rng, 4)}
    sizes, precision = [], "bfloat16" if "bf16" in extra else "float32"

    def emit_only(self):
        functions = [generated.function for generated in self._generated]
        for number, k in enumerate(functions):
            k.name = f"kernel{number}"
        called = {function: entry for k in functions for function, entry in k.routines.items()}
        routines = [build(name, tiled) for name, (build, tiled) in called.items()]
        for group in (functions, routines, runtime_functions(target)):
            sizes.append(len(codegen.emit_object(ir.module_text(group), target)))
        raise Compiled

    monkeypatch.setattr(provider, "find_target", lambda _: target)
    monkeypatch.setattr(objects.ModuleKernels, "compile", emit_only)
    with pytest.raises(Exception) as raised:
        open_session(model(text, codes=np.ones((4, 1, 16), np.uint8), **weights), precision=precision)
    assert len(sizes) == 3, raised.value
    assert min(sizes) > 1000


def test_an_unknown_target_is_named():
    with pytest.raises(InvalidArgument, match="'sparc' is unknown; choose one of amx, avx512"):
        open_session(model(LAYER, w=WEIGHT), target="sparc")


def test_threads_share_a_session_and_the_pool():
    session = open_session(model(LAYER, w=WEIGHT), threads=5)
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda n: is_right(session, n * 7 % 1000), range(300)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork")
def test_a_forked_child_runs_without_its_parents_workers():
    session = open_session(model(LAYER, w=WEIGHT))
    assert is_right(session)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(0 if is_right(session) else 1))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_result_too_large_for_the_machine_is_an_error_and_the_session_lives(rng):
    pair = Pair(model("(float[m, 1] a, float[n] b) => (y) { y = Add(a, b) }"))
    with pytest.raises(Fail, match=r"node 'y'.*GiB of memory"):
        pair.native.run(None, {"a": np.zeros((3_000_000, 1), np.float32), "b": np.zeros(3_000_000, np.float32)})
    pair.check(a=floats(rng, 3, 1), b=floats(rng, 2))


def test_names_from_a_model_never_reach_generated_code(monkeypatch, capsys):
    proto = onnx.load_from_string(model(LAYER, w=WEIGHT))
    proto.graph.node[0].name = proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = 'evil"\n}'
    monkeypatch.setenv("FERRULE_DEBUG", "ir")
    assert is_right(open_session(proto.SerializeToString()))
    printed = capsys.readouterr().err
    assert "define i64 @kernel(" in printed
    assert "evil" not in printed


def test_the_cache_spares_the_compiler_and_survives_damage(tmp_path, monkeypatch):
    data, emitted, emit = model(LAYER, w=WEIGHT), [], jit.emit_object
    open_session(data, cache_dir=str(tmp_path))
    monkeypatch.setattr(jit, "emit_object", lambda *args: emitted.append(1) or emit(*args))
    assert is_right(open_session(data, cache_dir=str(tmp_path)))
    assert not emitted
    for path in tmp_path.glob("cpu/*.o"):
        path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    assert is_right(open_session(data, cache_dir=str(tmp_path)))
    assert len(emitted) == 1
    (tmp_path / "cpu").chmod(0o777)  # Anyone could have put code there.
    assert is_right(open_session(data, cache_dir=str(tmp_path)))
    assert len(emitted) == 2


def test_threads_that_generate_code_at_once_give_the_code_that_one_gives():
    target = find_target("generic")
    text = ir.module_text(runtime_functions(target))
    with ThreadPoolExecutor(codegen.MAX_THREADS + 2) as pool:
        found = set(pool.map(lambda _: codegen.emit_object(text, target), range(codegen.MAX_THREADS + 2)))
    assert found == {codegen.emit_object(text, target)}


def test_background_jobs_each_run_once_and_stop_with_an_error_in_the_block(monkeypatch):
    monkeypatch.setattr(codegen, "usable_cores", lambda: 4)
    done = []
    with codegen.in_background(lambda n=n: done.append(n) for n in range(100)):
        pass
    assert sorted(done) == list(range(100))
    with pytest.raises(KeyError), codegen.in_background([lambda: done.append(time.sleep(0.05))] * 1000):
        raise KeyError
    assert len(done) < 1100
    assert "ferrule-compiler" not in {thread.name for thread in threading.enumerate()}


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert is_right(open_session(model(LAYER, w=WEIGHT), cache_dir=str(tmp_path / "file")))


def test_the_cache_drops_its_oldest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for n in range(5):
        cache.write(tmp_path, f"key{n}", bytes(1000))
        os.utime(tmp_path / f"key{n}.o", (n, n))
    assert sorted(path.stem for path in tmp_path.glob("*.o")) == ["key3", "key4"]


def test_a_large_result_is_reused_only_once_every_view_of_it_is_gone(rng):
    session = open_session(model("(float[n] x) => (y) { y = Neg(x) }"))
    x = floats(rng, 100_000)
    kept = [view(session.run(None, {"x": x})[0]) for view in (lambda y: y[5:], memoryview, np.from_dlpack)]
    addresses = {session.run(None, {"x": 0 * x})[0].ctypes.data for _ in range(5)}
    assert len(addresses) == 1
    for view in kept:
        np.testing.assert_array_equal(np.asarray(view)[-9:], -x[-9:])


@pytest.mark.parametrize(("body", "in_place"), [("y = ScatterND(x, i, u)", True), ("y = Transpose(x)", False)])
def test_an_output_may_be_bound_to_an_input(body, in_place, rng, monkeypatch):
    data = model(f"(float[300, 300] x) => (y) {{ {body} }}", i=[[7]], u=floats(rng, 1, 300))
    session, x, taken, take = open_session(data), floats(rng, 300, 300), [], Recycler.take
    expected = open_session(data, native=False).run(None, {"x": x})[0]
    monkeypatch.setattr(Recycler, "take", lambda *args: taken.append(1) or take(*args))
    binding, value = session.io_binding(), ferrule.OrtValue.ortvalue_from_numpy(x)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(value.numpy(), expected)
    assert bool(taken) != in_place


@pytest.mark.parametrize("is_native", [True, False])
def test_an_empty_result_whose_other_sizes_overflow_is_a_typed_error(is_native):
    data = model("(float[n] x, int64[3] shape) => (y) { y = Reshape<allowzero=1>(x, shape) }")
    feed = {"x": np.zeros(0, np.float32), "shape": np.array([3, 2**63 - 1, 0])}
    with pytest.raises(Fail, match="memory"):
        open_session(data, native=is_native).run(None, feed)


def test_a_worker_that_is_about_to_sleep_does_not_miss_a_wake():
    """It has left the native loop, but has to wait for the interpreter while the next run starts."""
    pool, turns = WorkerPool(runtime_code(None)), queue.SimpleQueue()
    may_return = threading.Semaphore(0)
    pool._work = lambda *_: (turns.put(1), may_return.acquire())
    pool.wake(2)
    turns.get(timeout=60)
    pool.wake(2)
    may_return.release()
    turns.get(timeout=10)
    may_return.release()
    while not pool._asleep:
        time.sleep(0.01)
    assert turns.empty()
