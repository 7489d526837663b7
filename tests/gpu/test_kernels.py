"""Every kernel template, at small odd sizes. oclgrind.py runs this file in the simulator."""

import ml_dtypes
import numpy as np
import pytest

from ferrule.errors import InvalidArgument
from gpu.models import convolutional
from gpu.support import Pair
from native import floats, model


def big(provider):
    return "cuBLAS" if provider == "cuda" else "tiled"


def test_products_with_an_epilogue(provider, rng):
    text = """(float[b, n, 19] x, float[b, n, 67] r) => (float[b, n, 67] y) {
        p = MatMul(x, w) q = Add(p, bias) g = Gelu(q) y = Add(g, r) }"""
    pair = Pair(model(text, w=floats(rng, 19, 67), bias=floats(rng, 67)), provider)
    for shape in ((1, 1), (1, 3), (3, 23), (0, 4)):
        pair.check(x=floats(rng, *shape, 19), r=floats(rng, *shape, 67))
    assert pair.kinds == {"matrix-vector", big(provider)} and pair.gpu.compilations == 1


def test_products_of_changing_and_transposed_factors(provider, rng):
    text = """(float[b, m, k] x, float[b, k, n] w, float[b, k, m] u, float[b, n, k] v) => (float[] y, float[] z) {
        y = MatMul(x, w) ut = Transpose<perm=[0, 2, 1]>(u) vt = Transpose<perm=[0, 2, 1]>(v) z = MatMul(ut, vt) }"""
    pair = Pair(model(text), provider)
    for b, m, k, n in ((2, 7, 17, 9), (1, 2, 35, 3), (1, 5, 0, 2)):
        shapes = {"x": (m, k), "w": (k, n), "u": (k, m), "v": (n, k)}
        pair.check(**{name: floats(rng, b, *shape) for name, shape in shapes.items()})
    assert pair.kinds == {"matrix-vector", big(provider)}


def test_products_of_strided_factors(provider, rng):
    text = """(float[2, 3, 7, 12] x, float[3, 5, 6] w, float[1, 5] row) => (float[] y, float[] z, float[] joined) {
        part = Slice(x, two, seven, last) y = MatMul(part, w)
        same = Expand(row, six_rows) z = MatMul(same, w)
        odd = Slice(x, two, end, last, two) p = MatMul(odd, m) q = MatMul(part, m) joined = Concat<axis=3>(p, q) }"""
    data = model(text, two=[2], seven=[7], last=[3], end=[12], six_rows=[6, 5], m=floats(rng, 5, 3))
    Pair(data, provider).check(x=floats(rng, 2, 3, 7, 12), w=floats(rng, 3, 5, 6), row=floats(rng, 1, 5))


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (8, True)])
def test_coded_weights_stay_coded(provider, rng, bits, has_zeros):
    weights = {"codes": rng.integers(0, 256, (19, 5, 2 * bits), np.uint8), "scales": floats(rng, 19 * 5)}
    weights |= {"zeros": rng.integers(0, 256, 19 * 5, np.uint8)} if has_zeros else {}
    text = f"""(float[n, 69] x) => (float[n, 19] y) {{
        y = com.microsoft.MatMulNBits<K=69, N=19, bits={bits}, block_size=16>(x, {", ".join(weights)}) }}"""
    pair = Pair(model(text, **weights), provider)
    for rows in (1, 7):
        pair.check(x=floats(rng, rows, 69))
    assert pair.kinds == {"matrix-vector", "tiled"}
    assert sum(x.nbytes for x in pair.gpu._engine.providers[0].provider._weights.values()) < 69 * 19 * 2


def test_products_of_other_types(provider, rng):
    text = """(uint8[7, 9] a, float16[n, 9] h, bfloat16[9, 7] b, double[3, 9] d)
        => (int32[] i, float16[] hy, bfloat16[] by, double[] dy) {
        i = MatMulInteger(a, w8, zero) hy = MatMul(h, w16) bt = Transpose(b) by = MatMul(bt, b) dy = MatMul(d, w64) }"""
    w = rng.integers(-4, 5, (9, 5))  # Small integers, so that every type is exact.
    weights = {"w8": w.astype("i1"), "zero": np.uint8(3), "w16": w.astype("f2"), "w64": w / 3}
    data = model(text, **weights)
    if provider == "webgpu":  # WGSL has no float64.
        data = model(text.replace(", double[] dy", "").replace("dy = MatMul(d, w64)", ""), **weights)
    pair, b = Pair(data, provider), rng.integers(-4, 5, (9, 7)).astype(ml_dtypes.bfloat16)
    for rows in (2, 6):
        h = rng.integers(-9, 9, (rows, 9)).astype("f2")
        pair.check(1e-12, a=rng.integers(0, 256, (7, 9), np.uint8), h=h, b=b, d=rng.normal(size=(3, 9)))


def test_convolutions_and_pooling(provider, rng):
    pair = Pair(convolutional(rng), provider)
    pair.check(x=floats(rng, 2, 3, 7, 9))
    pair.check(x=floats(rng, 1, 3, 3, 5))
    assert "tiled" in pair.kinds and pair.gpu.compilations == 1


def test_grouped_and_transposed_convolutions(provider, rng):
    text = """(float[n, 6, 5, 7] x) => (float[] y, float[] z, float[] p) {
        y = Conv<group=2, dilations=[2, 1], pads=[2, 0, 1, 1]>(x, w) z = ConvTranspose<strides=[2, 1]>(x, t)
        p = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2], ceil_mode=1>(x) }"""
    Pair(model(text, w=floats(rng, 10, 3, 3, 2), t=floats(rng, 6, 3, 3, 1)), provider).check(x=floats(rng, 1, 6, 5, 7))


def test_causal_attention_with_a_cache(provider, rng):
    text = """(float[b, 2, s, 5] q, float[b, 1, t, 5] k, float[b, 1, t, 35] v, int64[b] n) => (float[] y) {
        y = Attention<is_causal=1>(q, k, v, , , , n) }"""
    pair = Pair(model(text, 24), provider)
    for rows, keys, used in ((1, 71, 67), (35, 39, 37), (6, 6, 2)):
        q, k, v = floats(rng, 1, 2, rows, 5), floats(rng, 1, 1, keys, 5), floats(rng, 1, 1, keys, 35)
        pair.check(q=3 * q, k=k, v=v, n=np.array([used]))
    assert {"attention by row", "tiled attention"} <= pair.kinds


def test_attention_keeps_softmax_s_nans(provider, rng):
    text = """(float[s, d] q, float[d, t] k, float[t, e] v, float[s, t] mask) => (float[] y) {
        p = MatMul(q, k) m = Add(p, mask) w = Softmax(m) y = MatMul(w, v) }"""
    pair = Pair(model(text), provider)
    for rows, keys, width in ((3, 35, 3), (5, 35, 67), (5, 0, 3)):
        mask = floats(rng, rows, keys) - 200
        mask[0], mask[1, :33], mask[2, 34:] = -np.inf, -np.inf, np.nan
        pair.check(1e-4, q=floats(rng, rows, 3), k=floats(rng, 3, keys), v=floats(rng, keys, width), mask=mask)
    assert pair.kinds == {"attention by row", "tiled attention"}


def test_rows_and_reductions(provider, rng):
    text = """(float[r, n] x, float[n] w)
        => (float[] a, float[] b, float[] c, float[] d, int64[] e, float[] f, bool[] g) {
        a = Softmax(x) b = LayerNormalization(x, w, w) c = ReduceSum(x, first) d = ReduceMax(x, last)
        e = ArgMax<axis=1>(x) f = ReduceSum(x) big = Greater(x, w) g = ReduceMin(big, first) }"""
    pair = Pair(model(text, first=[0], last=[1]), provider)
    for rows, length in ((3, 1), (2, 131), (19, 3)):
        x = floats(rng, rows, length) - 20
        x[0, -1] = np.nan if rows == 19 else x[0, -1]
        pair.check(1e-4, x=x, w=floats(rng, length))


def test_gathers_scatters_and_scans(provider, rng):
    text = """(float[5, 7] x, int64[n] i, float[n, 7] u, int32[3, 7] j)
        => (float[] g, float[] s, float[] e, float[] c, float[] p, float[] best, int64[] where) {
        g = Gather(x, i) at = Unsqueeze(i, one) s = ScatterND<reduction="add">(x, at, u) e = GatherElements(x, j)
        c = CumSum<reverse=1>(x, axis) p = Pad<mode="reflect">(x, pads) best, where = TopK(x, three) }"""
    pair = Pair(model(text, one=[1], axis=1, pads=[1, 2, 0, 3], three=[3]), provider)
    feeds = {"x": floats(rng, 5, 7).round(), "u": floats(rng, 4, 7), "j": rng.integers(-5, 5, (3, 7), np.int32)}
    pair.check(i=np.array([4, -1, 0, 4]), **feeds)
    with pytest.raises(InvalidArgument, match=r"holds the index 1099511627776.* of size 5"):
        pair.gpu.run(None, {"i": np.array([1, 2**40, 0, 1]), **feeds})
    pair.check(i=np.array([1, 2, 3, -5]), **feeds)


def test_top_k_of_long_rows_keeps_ties_in_order(provider, rng):
    text = "(float[2, n] x) => (float[] best, int64[] where) { best, where = TopK<largest=0>(x, three) }"
    Pair(model(text, three=[3]), provider).check(x=floats(rng, 2, 259).round())


def test_an_index_is_checked_where_the_address_does_not_need_it(provider):
    pair = Pair(model("(float[1, 9] x, int64[2] i) => (float[2, 9] y) { y = Gather(x, i) }"), provider)
    x = np.arange(9, dtype="f")[None]
    pair.check(x=x, i=np.array([0, -1]))
    with pytest.raises(InvalidArgument, match=r"'i' holds the index 1 at \[1\]"):
        pair.gpu.run(None, {"x": x, "i": np.array([0, 1])})


def test_an_index_into_an_empty_axis_reads_nothing(provider):
    pair = Pair(model("(float[n, 99] x, int64[2] i) => (float[] y) { y = Gather(x, i) }"), provider)
    with pytest.raises(InvalidArgument, match=r"'i' holds the index 0 at \[0\]"):
        pair.gpu.run(None, {"x": np.zeros((0, 99), "f"), "i": np.zeros(2, np.int64)})


def test_scalar_maths_at_the_edges(provider):
    unary = ["Exp", "Log", "Tanh", "Erf", "Sigmoid", "Sqrt", "Round", "Relu", "Atan", "Sin"]
    lines = " ".join(f"y{op} = {op}(x)" for op in unary)
    outputs = ", ".join(f"float[] y{op}" for op in unary)
    text = f"""(float[n] x, int32[m] a, int32[m] b)
        => ({outputs}, float16[] h, bfloat16[] t, float[] back, int32[] q, int32[] r, int32[] p, float16[] ah) {{
        {lines} h = Cast<to=10>(x) t = Cast<to=16>(x) back = Cast<to=1>(h) q = Div(a, b) r = Mod(a, b) p = Mul(a, a)
        ah = Cast<to=10>(b) }}"""
    pair = Pair(model(text), provider)
    feeds = {"x": np.array([0, -0.0, 0.5, 1.5, 2.5, -3, 1e-6, 70000, -200, np.inf, -np.inf, np.nan], "f")}
    feeds |= {"a": np.array([-(2**31), 7, -7, 2**31 - 1], np.int32), "b": np.array([-1, -2, 2, 3], np.int32)}
    with np.errstate(all="ignore"):
        for got, expected in zip(pair.gpu.run(None, feeds), pair.oracle.run(None, feeds), strict=True):
            np.testing.assert_allclose(got.astype("d"), expected.astype("d"), rtol=2e-6 * (got.dtype == "f"))
    with pytest.raises(InvalidArgument, match="divides an integer by zero"):
        pair.gpu.run(None, feeds | {"b": feeds["b"] * 0})


@pytest.mark.parametrize("size", [16, 64])
def test_small_work_groups(opencl, rng, size):
    text = """(float[n, 9] x) => (float[] y) {
        q = MatMul(x, w) k = Transpose(q) s = MatMul(q, k) p = Softmax(s) a = MatMul(p, q) y = LogSoftmax(a) }"""
    pair = Pair(model(text, w=floats(rng, 9, 37) / 4), opencl, max_group_size=size)
    for rows in (2, 19):
        pair.check(x=floats(rng, rows, 9))
    assert {"tiled", "matrix-vector", "tiled attention", "attention by row"} <= pair.kinds
