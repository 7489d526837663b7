"""The compiled module: its form, and what runs natively inside it."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from core.support import assert_agrees, floats, model, oracle, session
from core.test_control_flow import NESTED
from ferrule import errors
from ferrule import module as m
from ferrule.graph import dims
from ferrule.module.verifier import verify

COUNTER = """(float[2] x, int64 count) => (y, seen) { y, seen = Loop (count, , x) <body =
  b (int64 i, bool c, float[2] v) => (bool d, float[2] u, float[2] o) {
    d = Identity(c) f = Cast<to=1>(i) u = Add(v, f) o = Neg(v) }> }"""


def module_of(found):
    (variant,) = found._engine.main.program.all_variants()
    return variant.entry.module


def kinds(found):
    return {type(statement) for statement in module_of(found).statements()}


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls.count("call")


def test_nested_control_flow_is_one_module_that_calls_nothing():
    found = session(model(NESTED, w=floats(0.5)))
    assert {m.If, m.While, m.ReadSize} <= kinds(found) and m.Call not in kinds(found)
    assert [segment.provider for segment in found.explain().segments] == ["cpu"]


def test_python_does_no_more_for_many_turns_than_for_one():
    found = session(COUNTER)
    feeds = [{"x": floats(0, 1), "count": np.array(count)} for count in (3000, 1)]
    y, seen = found.run(None, feeds[0])
    assert y.tolist() == [sum(range(3000)), sum(range(3000)) + 1]
    assert seen[:, 0].tolist() == [-sum(range(turn)) for turn in range(3000)]
    many, one = (python_calls(lambda feed=feed: found.run(None, feed)) for feed in feeds)
    assert many < one + 100  # A busy machine may pause the run for Ctrl-C a few times.


@pytest.mark.parametrize("count", [-2, 0, 1, 5])
@pytest.mark.parametrize("go", [False, True])
def test_a_loop_stops_at_its_count_or_its_condition(count, go):
    text = """(float[n] x, int64 count, bool go) => (y, sizes) { y, sizes = Loop (count, go, x) <body =
      b (int64 i, bool c, float[?] v) => (bool d, float[?] u, float o) { u = Concat<axis=0>(v, v)
        o = ReduceSum<keepdims=0>(u) most = Constant<value_float=20.0>() d = Less(o, most) }> }"""
    feed = {"x": floats(1, 2), "count": np.array(count), "go": np.array(go)}
    found = session(text)
    turns = max(min(count, 3), 0) if go else 0
    y, sizes = found.run(None, feed)
    assert (y.tolist(), sizes.tolist()) == ([1, 2] * 2**turns, [6, 12, 24][:turns])
    assert m.While in kinds(found)


def test_a_loop_calls_numpy_from_inside_and_keeps_its_operands_apart():
    text = """(float[2] x, int64 count) => (y) { y = Loop (count, , x) <body =
      b (int64 i, bool c, float[2] v) => (bool d, float[2] u) { d = Identity(c) w = Add(v, v)
        s = SequenceConstruct(w, v) t = Neg(w) r = SequenceInsert(s, t) all = ConcatFromSequence<axis=0>(r)
        total = ReduceSum(all) u = Sub(x, total) }> }"""
    assert_agrees(session(text), oracle(model(text)), {"x": floats(1, 2), "count": np.array(4)})


def test_an_error_in_a_branch_counts_only_when_it_is_taken():
    found = session("""(float[n] x, float[m] z, bool c) => (y) {
      y = If (c) <then_branch = a () => (u) { [dot] u = MatMul(x, z) }, else_branch = b () => (v) {
        v = ReduceSum<keepdims=0>(x) }> }""")
    feed = {"x": floats(1, 2, 3), "z": floats(1, 2)}
    assert found.run(None, feed | {"c": False})[0] == 6
    with pytest.raises(errors.Fail, match=r"node 'dot'.*3.*2"):
        found.run(None, feed | {"c": True})
    assert found.compilations == 1 and m.If in kinds(found)


GUESSED = """(float[n] a, float[m] b) => (y) { zero = Constant<value_float=0.0>()
  p = Greater(a, zero) q = Greater(b, zero) u = Compress(a, p) v = Compress(b, q) y = Add(u, v) }"""


def test_a_wrong_guess_about_a_size_costs_one_change_of_plan():
    found = session(GUESSED)

    def run(a, b):
        return found.run(None, {"a": floats(*a), "b": floats(*b)})[0].tolist()

    assert run([1, 0, 2], [3, 4]) == [4, 6] and run([0, 0], [0]) == [] and found.compilations == 1
    assert run([1, 0, 2], [0, 5]) == [6, 7] and run([1, 2], [3, 4]) == [4, 6]
    settled = found.compilations
    assert run([1, 2, 3], [5]) == [6, 7, 8] and run([1, 2, 3], [1, 2, 3]) == [2, 4, 6]
    assert found.compilations == settled


def test_a_failed_request_does_not_cost_the_native_plan():
    found = session(GUESSED)
    (guessing,) = found._engine.main.program.variants
    with pytest.raises(errors.Fail, match="do not broadcast"):
        found.run(None, {"a": floats(1, 2, 3), "b": floats(1, 2)})
    assert found._engine.main.program.select([floats(1), floats(1)])[0] is guessing


def test_a_requirement_that_only_follows_from_a_guess_refuses_no_valid_run():
    """Were `u` as long as `a`, the product would need `a` to have three elements."""
    text = """(float[n] a, float[m] b, float[3] w) => (y) { zero = Constant<value_float=0.0>()
      q = Greater(b, zero) u = Compress(b, q) s = Add(a, u) y = MatMul(s, w) }"""
    feed = {"a": floats(1), "b": floats(1, 0, 2, 3), "w": floats(1, 1, 1)}
    assert session(text).run(None, feed)[0] == 9


@pytest.mark.parametrize("shape", [[2**32, 2**32], [2**62, 4, 3], [2**63 - 1, 2**63 - 1, 12]])
def test_sizes_whose_product_wraps_pass_no_guard(shape):
    """Each product is 0 or 12 in 64 bits."""
    found = session(f"(float[n] x, int64[{len(shape)}] s) => (y) {{ r = Reshape(x, s) y = ReduceSum<keepdims=0>(r) }}")
    for length in (0, 12):
        with pytest.raises(errors.Fail, match="cannot be reshaped"):
            found.run(None, {"x": np.ones(length, "f4"), "s": np.array(shape)})


@pytest.mark.parametrize("start", [-(2**63), -3, 0, 2, 2**63 - 1])
@pytest.mark.parametrize("end", [-(2**63), -1, 4, 2**63 - 1])
def test_a_computed_slice_takes_any_bounds(start, end):
    found = session(
        "(float[n] x, int64[1] a, int64[1] b) => (y) { s = BitwiseNot(a) e = BitwiseNot(b) y = Slice(x, s, e) }"
    )
    x = np.arange(6, dtype="f4")
    assert (
        found.run(None, {"x": x, "a": np.array([~start]), "b": np.array([~end])})[0].tolist() == x[start:end].tolist()
    )
    assert found.compilations == 1


def test_a_range_that_no_machine_could_hold_is_refused_though_it_is_never_stored():
    found = session("""(int64 limit) => (y) { zero = Constant<value_int=0>() one = Constant<value_int=1>()
      [numbers] r = Range(zero, limit, one) y = ReduceMax<keepdims=0>(r) }""")
    assert found.run(None, {"limit": np.array(1000)})[0] == 999
    with pytest.raises(errors.Fail, match=r"node 'numbers'.*memory"):
        found.run(None, {"limit": np.array(2**50)})


def test_the_verifier_finds_a_name_without_a_value():
    module = module_of(session(COUNTER))
    verify(module)
    stray = m.Let(dims.as_symbol(dims.symbol("k")), dims.symbol("ghost"))
    without_allocs = tuple(statement for statement in module.body if not isinstance(statement, m.Alloc))
    for body, problem in (((stray, *module.body), "ghost"), (without_allocs, "no value"), (module.body * 2, "again")):
        with pytest.raises(AssertionError, match=problem):
            verify(replace(module, body=body))


def test_kernels_that_differ_only_in_the_names_of_sizes_are_one():
    found = session("(float[n] a, float[m] b, float[k] c) => (x, y, z) { x = Exp(a) y = Exp(b) z = Exp(c) }")
    assert len(module_of(found).kernels) == 1
    results = found.run(None, {"a": floats(0), "b": floats(0, 0), "c": floats()})
    assert [y.tolist() for y in results] == [[1], [1, 1], []]


def test_the_steps_of_an_unrolled_loop_share_kernels():
    steps = " ".join(
        f"c{n} = Constant<value_float={n}.5>() s{n + 1} = Add(s{n}, c{n}) t{n} = Neg(s{n})" for n in range(200)
    )
    found = session(f"(float[n] s0) => (s200, {', '.join(f't{n}' for n in range(200))}) {{ {steps} }}")
    assert found.run(["s200"], {"s0": floats(0)})[0] == 200 * 200 / 2
    assert len(module_of(found).kernels) < 50


def test_a_loop_of_no_turns_is_empty_though_its_body_could_not_run():
    found = session("""(float[n] x, int64 count) => (items) { items = Loop (count, ) <body =
      b (int64 i, bool c) => (bool d, float[?] o) {
        d = Identity(c) p = Constant<value_ints=[0, -3]>() o = Pad(x, p) }> }""")
    assert found.run(None, {"x": floats(1), "count": np.array(0)})[0].shape == (0, 0)
    assert found.run(None, {"x": floats(1, 2, 3, 4), "count": np.array(2)})[0].tolist() == [[1], [1]]


def test_a_large_fixed_buffer_is_not_held_by_small_ones_that_vary():
    n, weight_bytes, layers = dims.symbol("n"), 1 << 26, 8

    def launch(*buffers):
        return m.Launch(0, tuple((buffer, 0) for buffer in buffers), (), 0, m.Work("node", "MatMul", ()))

    body = []
    for layer in range(layers):
        weight, result, kept = 3 * layer, 3 * layer + 1, 3 * layer + 2
        body += [m.Alloc(weight, weight_bytes), m.Alloc(result, 4 * n), launch(weight, result)]
        body += [m.Alloc(kept, 4 * n), launch(result, kept)]
    module = m.Module("layers", (), (), (), (*body, launch(*range(2, 3 * layers, 3))))
    (slots,) = m.assign_slots(module).sizes.values()
    sizes = [max(dims.evaluate_shape(x, dict.fromkeys(dims.symbols(n), 100))) for x in slots.values()]
    assert sum(sizes) == weight_bytes + (layers + 1) * 400
