"""If, Loop and Scan."""

import _thread
import threading

import numpy as np
import pytest

import ferrule
from core.support import assert_agrees, floats, model, oracle, session
from ferrule import errors

NESTED = """(float[n] x, int64 count) => (float[n] y, float[k, n] steps) {
  scale = Constant <value = float {1.5}> ()
  shifted = Add(x, w)
  y, steps = Loop (count, , x) <body = step (int64 i, bool go, float[n] v) => (bool more, float[n] next, float[n] seen) {
    more = Identity(go)
    total = ReduceSum <keepdims = 0> (v)
    big = Greater(total, scale)
    next = If (big) <
      then_branch = a () => (float[n] less) { less = Sub(v, shifted) },
      else_branch = b () => (float[n] much) { t = Mul(v, scale) much = Add(t, w) }>
    seen = Identity(v)
  }>
}"""  # noqa: E501
FOREVER = """(float[1] x) => (y) { yes = Constant <value = bool {1}> ()
  y = Loop (, yes, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] u) { d = Identity(c) u = Neg(v) }> }"""  # noqa: E501


def test_nested_bodies_read_outer_values():
    source = model(NESTED, w=floats(0.5))
    ours, theirs = session(source), oracle(source)
    for size in (3, 1, 8):
        assert_agrees(ours, theirs, {"x": np.linspace(0, 1, size, dtype="f4"), "count": np.array(6)})
    before = ours.compilations
    assert_agrees(ours, theirs, {"x": np.linspace(0, 1, 5, dtype="f4"), "count": np.array(9)})
    assert ours.compilations == before


def test_no_iteration():
    x = floats(1, 2)
    y, steps = session(model(NESTED, w=floats(0.5))).run(None, {"x": x, "count": np.array(0)})
    assert y.tolist() == [1, 2] and not np.shares_memory(x, y)
    assert (len(steps), steps.dtype) == (0, np.float32)


def test_carried_value_grows():
    text = """(float[1] x, int64 count) => (y) { y = Loop (count, , x) <body =
      b (int64 i, bool c, float[k] v) => (bool d, float[m] u) { d = Identity(c) u = Concat <axis = 0> (v, x) }> }"""
    found = session(text)
    assert found.run(None, {"x": floats(2), "count": np.array(40)})[0].tolist() == [2] * 41
    assert found.compilations <= 4


def test_branches_of_different_rank_and_an_untaken_error():
    found = session("""(float[n] x, bool c) => (y) {
      t = If (c) <then_branch = a () => (u) { s = Constant <value_ints = [2, 2]> () [square] u = Reshape(x, s) },
                  else_branch = b () => (v) { v = Identity(x) }>
      y = Neg(t) }""")
    assert found.run(None, {"x": floats(1, 2, 3), "c": False})[0].tolist() == [-1, -2, -3]
    assert found.run(None, {"x": floats(1, 2, 3, 4), "c": True})[0].tolist() == [[-1, -2], [-3, -4]]
    with pytest.raises(errors.Fail, match="'square'"):
        found.run(None, {"x": floats(1, 2, 3), "c": True})


def test_a_branch_that_sizes_decide_is_inlined():
    text = """(float[n] x) => (float[n] y) { n = Size(x) two = Constant <value_int = 2> () c = Greater(n, two)
      y = If (c) <then_branch = a () => (float[n] u) { u = Neg(x) }, else_branch = b () => (float[n] v) { v = Exp(x) }>}"""  # noqa: E501
    ours, theirs = session(text), oracle(model(text))
    for size in (1, 5, 2, 3):
        assert_agrees(ours, theirs, {"x": np.ones(size, "f4")})
    assert ours.compilations == 2
    assert [segment.provider for segment in ours.explain().segments] == ["cpu"]


def test_scan_axes_and_directions(rng):
    text = """(float[3] s, float[3, t] x) => (float[3] last, float[3, t] sums) {
      last, sums = Scan <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
        scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[3] a, float[3] v) => (float[3] n, float[3] o) { n = Add(a, v) o = Mul(n, s) }> (s, x) }"""
    assert_agrees(session(text), oracle(model(text)), {"s": floats(1, 2, 3), "x": rng.random((3, 5), "f4")})


def test_terminate_stops_a_loop():
    found, options = session(FOREVER), ferrule.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(errors.Fail, match="terminate"):
        found.run(None, {"x": floats(1)}, options)


def test_ctrl_c_stops_a_loop():
    found = session(FOREVER)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        found.run(None, {"x": floats(1)})


def test_nesting_limit(monkeypatch):
    monkeypatch.setattr("ferrule.formats.importer.MAX_NESTING", 1)
    with pytest.raises(errors.InvalidGraph, match="nest more than 1 deep"):
        session(model(NESTED, w=floats(0.5)))
