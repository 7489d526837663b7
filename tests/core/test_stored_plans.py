"""A second load takes its plan from the cache, and answers as the first would."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule.errors import Fail, InvalidArgument, NoSuchFile
from ferrule.storage import files
from ferrule.testing.node_tests import node_tests, run_node_test
from native import floats, model

LAYER = "(float[n, 64] x) => (y) { h = MatMul(x, w) y = Relu(h) }"
W = floats(np.random.default_rng(0), 64, 9000)  # Large enough to be read on demand, and mapped.
X = floats(np.random.default_rng(1), 3, 64)
# The ranks differ, so each branch is compiled when a run first takes it.
BRANCHES = """(float[n, 64] x, bool c) => (y) { y = If(c) <
    then_branch = a () => (float[n, m] p) { p = MatMul(x, w) },
    else_branch = b () => (float[1, n, m] q) { o = Constant<value_ints=[0]>() t = Neg(x) q = Unsqueeze(t, o) }> }"""

with_posix_files = pytest.mark.skipif(os.name == "nt", reason="Windows has other rules for open and read-only files")


@pytest.fixture(autouse=True)
def plans(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: files.wait_for_writes() or sorted(tmp_path.glob("cache/cpu/plans/*"))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model(LAYER, w=W))
    return tmp_path / "m.onnx"


def load(path, options=None, **settings):
    files.wait_for_writes()
    return ferrule.InferenceSession(path, options, [("cpu", settings)])


def is_restored(session):
    """Whether it has come from the cache, and has compiled nothing since."""
    engine = session._engine
    return engine.cache_report.startswith("restored") and engine.compilations == engine._restored


def check(session, w=W):
    assert_allclose(session.run(None, {"x": X})[0], np.maximum(X @ w, 0), atol=1e-4)


def test_the_second_load_is_alike_without_parsing_the_model(path):
    first, second = load(path), load(path)
    assert (is_restored(first), is_restored(second)) == (False, True)
    assert_array_equal(first.run(None, {"x": X})[0], second.run(None, {"x": X})[0])
    for ask in ("get_inputs", "get_outputs", "get_modelmeta", "get_overridable_initializers"):
        assert getattr(first, ask)() == getattr(second, ask)()
    assert second.compilations == 1 and "model" not in vars(second._files)
    assert replace(first.explain(), cache="") == replace(second.explain(), cache="")
    assert_allclose(second.run(["h"], {"x": X})[0], X @ W, atol=1e-4)


def test_another_process_imports_no_compiler_and_maps_the_weights(path, plans):
    load(path)
    (plan,) = plans()
    script = f"""if True:
        import sys, numpy, ferrule
        session = ferrule.InferenceSession({str(path)!r})
        print(session.run(None, {{"x": numpy.ones((1, 64), "f4")}})[0].sum())
        assert not {{"ferrule.ops", "ferrule.passes", "ferrule.lowering"}} & sys.modules.keys()
        assert sys.platform != "linux" or {str(plan)!r} in open("/proc/self/maps").read()"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout
    assert_allclose(float(printed), np.maximum(W.sum(0), 0).sum(), 1e-4)


def test_a_process_without_assertions_reads_the_plan(path, plans):
    load(path)
    assert plans()
    script = f"import ferrule; print(ferrule.InferenceSession({str(path)!r})._engine.cache_report)"
    assert subprocess.check_output([sys.executable, "-O", "-c", script], text=True).startswith("restored")


_CONTROL = [
    name for name in node_tests() if name.startswith(("test_if", "test_loop", "test_scan", "test_sequence_map"))
]


@pytest.mark.parametrize("name", sorted({*_CONTROL, *list(node_tests())[::29]}))
def test_onnx_s_node_tests_pass_from_a_stored_plan(name, tmp_path, monkeypatch):
    onnx.save(node_tests()[name].model, tmp_path / "m.onnx")
    session = ferrule.InferenceSession
    monkeypatch.setattr(ferrule, "InferenceSession", lambda _, providers: session(tmp_path / "m.onnx"))
    run_node_test(name, None)
    files.wait_for_writes()
    assert is_restored(run_node_test(name, None))


def test_errors_name_the_same_nodes(tmp_path):
    text = "(float[n] a, float[m] b, int64[k] i) => (y, z) { y = MatMul(a, b) z = Gather(a, i) }"
    (path := tmp_path / "m.onnx").write_bytes(model(text))
    load(path)
    session, a = load(path), np.ones(3, "f4")
    with pytest.raises(InvalidArgument, match=r"'i' holds the index 7 at \[1\], but node 'z'"):
        session.run(None, {"a": a, "b": a, "i": [0, 7]})
    with pytest.raises(Fail, match=r"node 'y' \(MatMul\).*3.*2"):
        session.run(None, {"a": a, "b": a[:2], "i": [0]})
    with pytest.raises(InvalidArgument, match="rank 1, not 2"):
        session.run(None, {"a": a[None], "b": a, "i": [0]})
    assert is_restored(session)


@with_posix_files
def test_a_branch_that_was_not_stored_compiles_even_after_the_file_is_gone(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(model(BRANCHES, w=W))
    load(path).run(None, {"x": X, "c": False})
    session = load(path)
    assert_array_equal(session.run(None, {"x": X, "c": False})[0], [-X])
    assert is_restored(session)
    path.unlink()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: session.run(None, {"x": X, "c": n % 2 == 0})[0], range(16)))
    for n, y in enumerate(results):
        assert_allclose(y, [-X] if n % 2 else X @ W, atol=1e-4)


def test_new_variants_are_stored_too_and_bound_outputs_find_them(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(model("(float[n] a, float[m] b) => (y) { y = Add(a, b) }"))
    a = np.arange(3, dtype="f4")
    load(path)
    session = load(path)
    binding, y = session.io_binding(), np.zeros(3, "f4")
    binding.bind_cpu_input("a", a)
    binding.bind_cpu_input("b", a[2:])
    binding.bind_ortvalue_output("y", ferrule.OrtValue.ortvalue_from_numpy(y))
    session.run_with_iobinding(binding)
    assert y.tolist() == [2, 3, 4] and not is_restored(session)
    assert session.run(None, {"a": a, "b": a})[0].tolist() == [0, 2, 4]
    assert session._engine.compiler.compilations == 1
    later = load(path)
    assert [later.run(None, {"a": a, "b": b})[0].tolist() for b in (a, a[2:])] == [[0, 2, 4], [2, 3, 4]]
    assert is_restored(later)


@pytest.mark.parametrize("columns", [5, 9000])
def test_one_changed_weight_replaces_the_plan_though_size_and_time_are_put_back(columns, path, plans):
    w = W[:, :columns].copy()
    path.write_bytes(model(LAYER, w=w))
    before = path.stat()
    load(path)
    w[33, 3] = 100 * np.sign(X[0, 33])
    path.write_bytes(model(LAYER, w=w))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    check(load(path), w)
    assert len(plans()) == 1 and is_restored(load(path))


def test_external_data_is_checked_too(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    load(path)
    assert is_restored(load(path))
    path.with_name("w.bin").write_bytes((-W).tobytes())
    check(load(path), -W)
    files.wait_for_writes()
    path.with_name("w.bin").unlink()
    with pytest.raises(NoSuchFile, match=r"'w' keeps its data in 'w\.bin'"):
        load(path)


def test_a_weight_that_is_edited_through_an_open_map_replaces_the_plan(path):
    """Only the first write to a page changes the file's times."""
    w = np.memmap(path, W.dtype, "r+", path.read_bytes().index(W.tobytes()), W.shape)
    for value in (1, 2, 3):
        w[7] = value
        check(load(path), np.array(w))
        assert is_restored(load(path))


def test_a_live_session_never_computes_with_weights_that_changed_after_it_loaded(path):
    session = load(path)
    np.memmap(path, W.dtype, "r+", path.read_bytes().index(W.tobytes()), W.shape)[7] = 1
    check(session)
    unpacked = pytest.raises(Fail, match="has changed since the model was loaded")
    with unpacked:
        session.run(["w"], {"x": X})
    path.write_bytes(b"")
    with unpacked:
        session.run(["w"], {"x": X})
    check(session)


def test_one_flipped_bit_anywhere_leads_to_a_fresh_compile(path, plans, rng):
    load(path)
    (plan,) = plans()
    data, times = plan.read_bytes(), plan.stat()
    for position in (data.index(b".text") + 70, len(data) - 1, *rng.integers(len(data), size=4)):
        plans()
        plan.unlink()
        plan.write_bytes(data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :])
        os.utime(plan, ns=(times.st_atime_ns, times.st_mtime_ns))
        check(session := load(path))
        assert "the file is damaged" in session.explain().cache


def test_explain_says_why_a_plan_was_not_used(path):
    assert "no plan was stored for this path" in str(load(path).explain())
    assert "cache: restored from" in str(load(path).explain())
    path.write_bytes(model(LAYER, w=-W))
    assert "the model has changed" in load(path).explain().cache
    assert "given as bytes" in load(path.read_bytes()).explain().cache
    assert "turned off" in load(path, store_plans=False).explain().cache


def test_a_load_removes_what_a_killed_one_left(path, tmp_path):
    load(path)
    files.wait_for_writes()
    old, new = (tmp_path / "cache/cpu/partial" / name for name in ("old", "new"))
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    assert is_restored(load(path))
    assert (old.exists(), new.exists()) == (False, True)


@pytest.mark.parametrize("place", [0, 20, 300, -9000])
@pytest.mark.parametrize("damage", ["overwrite", "cut"])
def test_a_damaged_plan_is_compiled_again(damage, place, path, plans):
    load(path)
    (plan,) = plans()
    data = plan.read_bytes()
    plan.chmod(0o600)
    plan.write_bytes(data[:place] + (b"\x7f" * 8 + data[place + 8 :]) * (damage == "overwrite"))
    check(session := load(path))
    assert not is_restored(session) and is_restored(load(path))


@with_posix_files
def test_a_folder_that_others_can_write_to_is_not_read(path, plans):
    load(path)
    plans()[0].parent.chmod(0o777)
    assert not is_restored(load(path))


def test_options_that_change_the_plan_have_their_own(path, plans):
    fixed, plain, threads = (ferrule.SessionOptions() for _ in range(3))
    fixed.add_free_dimension_override_by_name("n", 3)
    plain.graph_optimization_level, threads.intra_op_num_threads = ferrule.GraphOptimizationLevel.ORT_DISABLE_ALL, 5
    load(path)
    others = [load(path, fixed), load(path, plain), load(path, target="generic"), load(path, native=False)]
    assert not any(map(is_restored, others)) and len(plans()) == 5
    assert is_restored(load(path, threads))


def test_what_is_never_stored(path, plans):
    replaced = ferrule.SessionOptions()
    replaced.add_initializer("w", ferrule.OrtValue.ortvalue_from_numpy(-W))
    check(load(path, replaced), -W)
    check(load(path.read_bytes()))
    check(load(path, store_plans=False))
    (seeded := path.with_name("seeded.onnx")).write_bytes(
        model("(float[n] x) => (y) { y = RandomNormalLike<seed=1.0>(x) }")
    )
    load(seeded)
    assert not plans()
    load(path)
    check(load(path, replaced), -W)


@with_posix_files
def test_the_folder_is_bounded_and_forgets_models_that_are_gone(path, plans, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", int(2.5 * W.nbytes))
    paths = [path.with_name(f"{n}.onnx") for n in range(4)]
    for n in (0, 1, 0, 2):
        paths[n].exists() or paths[n].write_bytes(path.read_bytes())
        load(paths[n])
    assert len(plans()) == 2 and is_restored(load(paths[0]))
    paths[0].unlink()
    paths[2].unlink()
    load(path)
    assert len(plans()) == 1


def test_a_relative_cache_folder_stays_where_it_was_at_load(tmp_path, monkeypatch):
    (path := tmp_path / "m.onnx").write_bytes(model(BRANCHES, w=W))
    monkeypatch.chdir(tmp_path)
    session = load(path, cache_dir="relative")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    session.run(None, {"x": X, "c": True})
    files.wait_for_writes()
    assert len(list(tmp_path.glob("relative/cpu/plans/*.plan"))) == 1
    assert not any((tmp_path / "elsewhere").iterdir())


def test_a_new_model_does_not_depend_on_the_data_file_of_the_one_it_replaced(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="old.bin")
    load(path)
    path.write_bytes(model(LAYER, w=-W))
    load(path)
    path.with_name("old.bin").unlink()
    check(session := load(path), -W)
    assert is_restored(session)


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_request_that_fails_leaves_the_stored_plan_in_use(is_bound, path):
    path.write_bytes(model("(float[n, 64] x, float[m, 1] b) => (y) { h = MatMul(x, w) y = Add(h, b) }", w=W))
    load(path)
    session = load(path)
    binding, feed = session.io_binding(), {"x": X, "b": X[:2, :1].copy()}
    for name, x in feed.items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("y")
    with pytest.raises(Fail, match="do not broadcast"):
        session.run_with_iobinding(binding) if is_bound else session.run(None, feed)
    path.write_bytes(b"")  # Nothing can be compiled from here on.
    assert_allclose(session.run(None, {"x": X, "b": X[:, :1]})[0], X @ W + X[:, :1], atol=1e-4)
    assert is_restored(session)


def test_explain_tells_which_branch_has_run_without_compiling_again(path):
    path.write_bytes(model(BRANCHES, w=W))
    reports = []
    for _ in range(2):
        session = load(path)
        session.run(None, {"x": X, "c": True})
        reports.append(str(replace(session.explain(), cache="")))
    assert reports[0] == reports[1] and reports[1].count("not compiled yet") == 3
    assert is_restored(session)


def test_a_custom_operator_keeps_only_the_models_that_use_it_from_being_stored(path):
    proto = onnx.load_from_string(model("(float[n, 64] x) => (y) { y = stored.Apply(x) }"))
    proto.opset_import.add(domain="stored", version=1)
    onnx.save(proto, custom := path.with_name("custom.onnx"))
    for kernel in (np.negative, np.abs):
        ferrule.register_operator("stored", "Apply", kernel)
        assert_array_equal(load(custom).run(None, {"x": X})[0], kernel(X))
    load(path)
    assert is_restored(load(path))
