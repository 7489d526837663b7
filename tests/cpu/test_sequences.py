"""Sequences that never have to exist: those of a tensor's slices, and those that a loop appends to."""

import numpy as np
import pytest

from ferrule.errors import Fail, InvalidArgument
from native import Pair, floats, model, open_session
from ops.harness import assert_same, oracle


def check(data, *, is_native=True, **feeds):
    pair = Pair(data)
    expected = oracle(data).run(None, feeds)
    assert_same(pair.native.run(None, feeds), expected)
    assert_same(pair.oracle.run(None, feeds), expected)
    if is_native:
        pair.kernels()


def appending(item, ending, outputs="float[] y", stop="on = Identity(more)"):
    return model(f"""(int64 n, float[m, 3] x) => ({outputs}) <bool go = {{1}}, int64 two = {{2}}, int64[1] o = {{0}}> {{
        empty = SequenceEmpty()
        rows, h, sums = Loop(n, go, empty, x) <body = step (int64 i, bool more, seq(float[]) a, float[m, 3] p)
            => (bool on, seq(float[]) b, float[m, 3] q, float total) {{
            {stop}  q = Add(p, x)  total = ReduceSum <keepdims = 0> (q)  {item}
        }}>
        {ending} }}""")


APPEND = "b = SequenceInsert(a, q)"
JOIN = "y = ConcatFromSequence <axis = 0> (rows)"


@pytest.mark.parametrize("axis, new_axis", [(0, 0), (-1, 0), (0, 1), (1, 1), (-1, 1)])
@pytest.mark.parametrize("stop", ["on = Identity(more)", "on = Less(i, two)"])
def test_a_loop_that_appends_is_native(axis, new_axis, stop, rng):
    ending = f"y = ConcatFromSequence <axis = {axis}, new_axis = {new_axis}> (rows)  count = SequenceLength(rows)"
    data = appending(APPEND, ending, "float[] y, float[] h, float[] sums, int64 count", stop)
    for n, m in [(1, 2), (5, 4)]:
        check(data, n=np.array(n), x=floats(rng, m, 3))


@pytest.mark.parametrize("n", [0, 3])
def test_the_appended_sequence_may_be_an_output(n, rng):
    check(appending(APPEND, "", "seq(float[]) rows"), is_native=False, n=np.array(n), x=floats(rng, 2, 3))


def test_joining_after_no_turn_fails(rng):
    with pytest.raises(Fail, match="cannot join its 0 tensors"):
        open_session(appending(APPEND, JOIN)).run(None, {"n": np.array(0), "x": floats(rng, 2, 3)})


@pytest.mark.parametrize(
    "item",
    [
        "end = Unsqueeze(i, o)  part = Slice(q, o, end)  b = SequenceInsert(a, part)",
        "front = Squeeze(o)  b = SequenceInsert(a, q, front)",
        "size = SequenceLength(a)  f = Cast <to = 1> (size)  r = Mul(q, f)  b = SequenceInsert(a, r)",
    ],
    ids=["growing items", "prepends", "reads the sequence"],
)
def test_other_loops_keep_their_sequence(item, rng):
    check(appending(item, JOIN), is_native=False, n=np.array(4), x=floats(rng, 5, 3))


@pytest.mark.parametrize("shape", ["3, 4, 5", "a, b, c"])
@pytest.mark.parametrize("cut, keepdims", [(0, 0), (1, 1), (-1, 0)])
@pytest.mark.parametrize("axis, new_axis, erased", [(0, 0, 0), (-1, 0, -1), (1, 1, 1), (1, 0, -2)])
def test_slices_are_erased_and_joined_in_place(shape, cut, keepdims, axis, new_axis, erased, rng):
    data = model(f"""(float[{shape}] x) => (float[] y) <int64 p = {{{erased}}}> {{
        s = SplitToSequence <axis = {cut}, keepdims = {keepdims}> (x)  t = SequenceErase(s, p)
        y = ConcatFromSequence <axis = {axis}, new_axis = {new_axis}> (t) }}""")
    check(data, x=floats(rng, 3, 4, 5))


def test_erasing_past_the_end_fails(rng):
    text = "(float[n] x) => (seq(float[]) y) <int64 p = {2}> { s = SplitToSequence(x)  y = SequenceErase(s, p) }"
    session = open_session(model(text))
    assert len(session.run(None, {"x": floats(rng, 3)})[0]) == 2
    with pytest.raises(InvalidArgument, match="position 2 is outside a sequence of 2"):
        session.run(None, {"x": floats(rng, 2)})
