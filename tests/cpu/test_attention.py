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
