"""onnxruntime's API: feeds, results, metadata and options."""

import json
import queue
from collections import UserDict

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import ferrule
from core.support import assert_agrees, floats, model, oracle, session
from ferrule import errors
from ferrule.plan import program

ADD = "(float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { [sum] t = Add(a, b) [relu] y = Relu(t) }"
ONES = np.ones((3, 2), np.float32)


@pytest.fixture(scope="module")
def add():
    return session(ADD)


@pytest.mark.parametrize(
    ("feed", "error", "words"),
    [
        ({"a": ONES}, ValueError, "lacks 'b'"),
        ({"a": ONES, "bb": ONES}, errors.InvalidArgument, "no input named 'bb'. Did you mean 'b'"),
        ({"a": ONES, "b": ONES.astype("f8")}, errors.InvalidArgument, r"'b' is float64.*tensor\(float\)"),
        ({"a": ONES, "b": ONES[0]}, errors.InvalidArgument, r"'b' has the shape \[2\].*\[n, 2\]"),
        ({"a": ONES, "b": ONES.T}, errors.InvalidArgument, "axis 1 must have the size 2, not 3"),
        ({"a": ONES, "b": ONES[:2]}, errors.Fail, r"'sum'.*\[3, 2\] and \[2, 2\]"),
        ({"a": ONES, "b": [[1, 2], [3]]}, errors.InvalidArgument, "'b' cannot be read"),
        ({"a": ONES, "b": [[1, None]]}, errors.InvalidArgument, "'b' cannot be read"),
        ({"a": ONES, "b": object()}, errors.InvalidArgument, "'b' is a object"),
        ([ONES, ONES], TypeError, "dict"),
    ],
)
def test_bad_feeds_leave_the_session_working(add, feed, error, words):
    with pytest.raises(error, match=words):
        add.run(None, feed)
    assert_array_equal(add.run(None, {"a": ONES, "b": ONES})[0], 2 * ONES)


def test_ordinary_feeds(add):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(3, 2)
    for a in (x.tolist(), x.astype(">f4"), np.asfortranarray(x), unaligned, ferrule.OrtValue.ortvalue_from_numpy(x)):
        assert_array_equal(add.run([], UserDict(a=a, b=ONES, unused=None))[0], x + 1)
    assert add.run(None, {"a": ONES[:0], "b": ONES[:0]})[0].shape == (0, 2)


def test_outputs_by_name(add):
    t, y, again = add.run(["t", "y", "y"], {"a": -3 * ONES, "b": ONES})
    assert (t.max(), y.max()) == (-2, 0)
    assert not np.shares_memory(y, again)
    with pytest.raises(errors.InvalidArgument, match="no value named 'z'"):
        add.run(["z"], {"a": ONES, "b": ONES})


def test_results_share_no_memory():
    found = session(model("(float[2] x) => (a, b, c, w) { a = Identity(x) b = Neg(x) c = Neg(x) }", w=floats(5)))
    x = floats(1, 2)
    for result in found.run(None, {"x": x}):
        assert result.any()
        result[...] = 0
    assert [y.tolist() for y in found.run(None, {"x": x})] == [[1, 2], [-1, -2], [-1, -2], [5]]


def test_sizes_never_recompile_and_broken_assumptions_do():
    found, theirs = session(ADD), oracle(model(ADD))
    for rows in (*range(2, 2 * program.MAX_REMEMBERED_SHAPES), 1, 0):
        assert_agrees(found, theirs, dict.fromkeys("ab", np.full((rows, 2), rows, np.float32)))
    assert found.compilations == 1
    for rows in range(2, 9):  # The file says that both have n rows.
        assert_agrees(found, theirs, {"a": np.ones((rows, 2), np.float32), "b": ONES[:1]})
    assert found.compilations == 2


def test_the_variant_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(program, "MAX_VARIANTS", 2)
    found = session("(float[] x) => (y) { y = Neg(x) }")
    for rank in (1, 2, 3, 3, 2, 1):
        assert found.run(None, {"x": np.ones((2,) * rank, np.float32)})[0].sum() == -(2**rank)
    assert found.compilations == 4


@pytest.mark.parametrize("op", ["Reshape", "Expand"])
def test_booleans_count_as_sizes(op):
    text = f"() => (y) <float[1] x = {{7}}, bool[2] s = {{1, 1}}> {{ y = {op}(x, s) }}"
    assert session(text).run(None, {})[0].tolist() == [[7]]


def test_shapes_from_content_and_from_data():
    text = "(float[n] x, int64[2] s) => (y, z) { y = Reshape(x, s) i = NonZero(x) t = Gather(x, i) z = Mul(t, t) }"
    found, theirs = session(text), oracle(model(text))
    for rows in (1, 2, 3, 4, 6, 12):
        assert_agrees(found, theirs, {"x": np.arange(12, dtype="f4") % rows, "s": np.array([rows, 12 // rows])})
    assert found.compilations == 1
    with pytest.raises(errors.Fail, match=r"\[12\] cannot be reshaped to \[5, 5\]"):
        found.run(None, {"x": np.ones(12, "f4"), "s": np.array([5, 5])})


def test_too_large_an_allocation():
    found = session("(float[1] x, int64[1] s) => (y) { y = Expand(x, s) }")
    for size in (2**45, 2**62):
        with pytest.raises(errors.Fail, match="memory"):
            found.run(None, {"x": floats(1), "s": [size]})


def test_overridable_initializer():
    found = session(model("(float[1] x, float[1] w) => (y) { t = Neg(w) y = Mul(x, t) }", w=floats(2)))
    assert [[a.name for a in listed] for listed in (found.get_inputs(), found.get_overridable_initializers())] == [
        ["x"],
        ["w"],
    ]
    assert [found.run(None, {"x": [3], **extra})[0] for extra in ({}, {"w": [5]}, {})] == [-6, -15, -6]


def test_metadata_is_onnxruntimes():
    source = model("""(float[n, ?, 3] x, seq(float[2]) s, optional(int64[2]) o, string t, float[k, 2] p)
        => (float[a, b, c] y, z, seq(map(int64, float)) m) {
        y = Relu(x) z = Neg(x) m = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5]> (p) }""")
    helper.set_model_props(source, {"labels": "é"})
    ours, theirs = session(source), oracle(source)
    for get in ("get_inputs", "get_outputs"):
        described = [[(a.name, a.type, a.shape) for a in getattr(found, get)()] for found in (ours, theirs)]
        assert described[0] == described[1]
    for field in ("custom_metadata_map", "graph_name", "producer_name", "version"):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)
    feed = {"x": np.ones((1, 1, 3), "f4"), "s": [], "t": np.array("a"), "p": [[1.0, 2.0]]}
    assert ours.run(["m"], feed) == [[{4: 1.0, 5: 2.0}]]


def test_options_that_change_the_model():
    options = ferrule.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_initializer("w", ferrule.OrtValue.ortvalue_from_numpy(floats(10)))
    found = ferrule.InferenceSession(model("(float[n] x) => (float[n] y) { y = Mul(x, w) }", w=floats(2)), options)
    assert found.get_inputs()[0].shape == found.get_outputs()[0].shape == [2]
    assert found.run(None, {"x": [1, 2]})[0].tolist() == [10, 20]
    with pytest.raises(errors.InvalidArgument, match="size 2, not 1"):
        found.run(None, {"x": [1]})
    with pytest.raises(errors.NotImplemented, match="register_operator"):
        options.register_custom_ops_library("ops.so")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


@pytest.mark.parametrize("level", ferrule.GraphOptimizationLevel)
def test_each_level(level):
    assert_agrees(session(ADD, graph_optimization_level=level), oracle(model(ADD)), {"a": ONES, "b": ONES})


def test_run_async(add):
    answers = queue.Queue()
    add.run_async(None, {"a": ONES, "b": ONES}, lambda *answer: answers.put(answer), "mine")
    results, data, error = answers.get(timeout=60)
    assert (results[0].max(), data, error) == (2, "mine", "")
    add.run_async(None, {"a": ONES}, lambda *answer: answers.put(answer), None)
    assert "lacks 'b'" in answers.get(timeout=60)[2]


def test_profile_has_the_users_names(tmp_path):
    found = session(ADD, enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    found.run(None, {"a": ONES, "b": ONES})
    with open(found.end_profiling()) as file:
        entries = json.load(file)
    assert all(entry["ph"] == "X" and entry["dur"] >= 0 for entry in entries)
    assert {name for entry in entries if entry["cat"] == "Node" for name in entry["args"]["nodes"]} == {"sum", "relu"}
    assert found.end_profiling() == ""


def test_backend():
    assert ferrule.backend.supports_device("CPU") and not ferrule.backend.supports_device("ABACUS")
    assert ferrule.backend.prepare(model(ADD)).run([ONES, ONES])["y"].max() == 2
    assert ferrule.backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [floats(1)])[0] == -1


@pytest.mark.parametrize(
    "body",
    [
        "t = Squeeze(x) y = Transpose <perm = [0]> (t)",
        "t = Mul(x, w) a = Constant <value_ints = [0]> () y = Squeeze(x, a)",
    ],
)
def test_a_wrong_guess_at_load_is_no_error(body):
    found = session(model(f"(float[n, 2] x) => (y) {{ {body} }}", w=ONES))
    assert found.run(None, {"x": [[4, 5]]})[0].tolist() == [4, 5]
