import numpy as np
import pytest

from native import Pair, each_target, floats, model

LENGTHS = [(1, 1), (1, 33), (2, 70), (3, 0), (0, 3), (7, 17), (67, 131)]


@each_target
@pytest.mark.parametrize(("depth", "width"), [(64, 64), (5, 19)])
@pytest.mark.parametrize("guard", ["w = Identity(p)", "bad = IsNaN(p) w = Where(bad, zero, p)"])
def test_spelled_out_attention_is_one_kernel(target, depth, width, guard, rng):
    text = f"""(float[2, 3, s, {depth}] q, float[2, 3, t, {depth}] k, float[2, 3, t, {width}] v, float[2, 1, s, t] m)
    => (y) {{ kt = Transpose<perm=[0, 1, 3, 2]>(k) a = Mul(q, c) b = Mul(kt, c) r = MatMul(a, b) x = Add(r, m)
        p = Softmax(x) {guard} y = MatMul(w, v) }}"""
    pair = Pair(model(text, c=np.float32(0.35), zero=np.float32(0)), target)
    for s, t in LENGTHS:
        mask = np.where(rng.random((2, 1, s, t)) < 0.3, -np.inf, -50).astype(np.float32)
        mask[0, 0, :1] = -np.inf
        q, k, v = floats(rng, 2, 3, s, depth), floats(rng, 2, 3, t, depth), floats(rng, 2, 3, t, width)
        pair.check(q=q, k=k, v=v, m=mask)
    assert pair.kernels() == ["SoftmaxMatMul"]


@each_target
@pytest.mark.parametrize("attributes", ["is_causal=1", "softcap=2.0, scale=0.4"])
def test_grouped_attention_with_a_cache(target, attributes, rng):
    text = f"""(float[b, 6, s, 64] q, float[b, 2, s, 64] k, float[b, 2, s, 64] v, bool[b, 1, s, 1] m,
        float[b, 2, p, 64] pk, float[b, 2, p, 64] pv) => (y, k2, v2) {{
        y, k2, v2 = Attention<{attributes}>(q, k, v, m, pk, pv) }}"""
    pair = Pair(model(text), target)
    for s, past in [*LENGTHS, (300, 2)]:
        lengths = {"k": s, "v": s, "pk": past, "pv": past}
        feeds = {name: floats(rng, 2, 2, n, 64) for name, n in lengths.items()}
        pair.check(q=floats(rng, 2, 6, s, 64), m=rng.random((2, 1, s, 1)) < 0.8, **feeds)
    assert pair.kernels().count("SoftmaxMatMul") == 1


def test_scores_that_the_caller_wants_are_stored(rng):
    text = (
        "(float[s, 8] q, float[8, t] k, float[t, 3] v) => (y, r) { r = MatMul(q, k) p = Softmax(r) y = MatMul(p, v) }"
    )
    pair = Pair(model(text))
    q = floats(rng, 9, 8)
    q[2, 1] = np.nan
    pair.check(q=q, k=floats(rng, 8, 21), v=floats(rng, 21, 3))
    assert pair.kernels() == ["MatMul", "SoftmaxMatMul"]


LOWEST = np.finfo(np.float32).min
TWO_MASKS = """(float[2, n, 16] q, float[2, 16, m] k, float[2, m, 16] v, float[2, n, m] by_row, float[2, 1, m] padding)
    => (y) { s = MatMul(q, k) a = Add(s, by_row) b = Add(a, padding) w = Softmax(b) y = MatMul(w, v) }"""


@each_target
@pytest.mark.parametrize("rows", [1, 13, 60])
def test_keys_that_masks_hide_are_skipped_only_where_they_have_no_weight(target, rows, rng):
    pair = Pair(model(TWO_MASKS), target)
    feeds = {"q": floats(rng, 2, rows, 16), "k": floats(rng, 2, 16, 70), "v": floats(rng, 2, 70, 16)}
    padding = np.where(np.arange(70) < np.array([3, 40]).reshape(2, 1, 1), 0, LOWEST).astype(np.float32)
    causal = np.triu(np.full((2, rows, 70), LOWEST, np.float32), 5)
    for by_row in (causal, np.where(padding == 0, -np.inf, causal * 0).astype(np.float32), causal * 0 + 1):
        pair.check(**feeds, by_row=by_row, padding=padding)
    pair.check(**feeds, by_row=causal * 0, padding=np.full_like(padding, LOWEST))

    (clean,) = pair.check(**feeds, by_row=causal, padding=padding)
    feeds["v"][:, 60:] = np.nan  # It would spread if it were read.
    np.testing.assert_array_equal(pair.native.run(None, feeds | {"by_row": causal, "padding": padding})[0], clean)


@each_target
@pytest.mark.parametrize(("new", "past"), [(1, 0), (1, 37), (3, 8), (50, 9)])
def test_heads_that_share_keys_are_rows_of_one_task(target, new, past, rng):
    text = """(float[b, 6, n, 32] q, float[b, 2, n, 32] k, float[b, 2, n, 32] v, float[b, 6, n, t] bias,
        float[b, 2, p, 32] past_k, float[b, 2, p, 32] past_v) => (y, keys, values) {
        y, keys, values = Attention<is_causal=1>(q, k, v, bias, past_k, past_v) }"""
    feeds = {name: floats(rng, 2, 2, new, 32) for name in "kv"}
    feeds |= {name: floats(rng, 2, 2, past, 32) for name in ("past_k", "past_v")}
    Pair(model(text), target).check(q=floats(rng, 2, 6, new, 32), bias=floats(rng, 2, 6, new, new + past), **feeds)
