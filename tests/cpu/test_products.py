import itertools

import ml_dtypes
import numpy as np
import pytest

from ferrule_ep_cpu.target import find_target
from native import Pair, each_target, floats, model, open_session

SIZES = (0, 1, 2, 7, 17, 65)


@each_target
@pytest.mark.parametrize(("a", "b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_one_kernel_multiplies_every_size_and_layout(target, a, b, rng):
    left, right = ("m, k", "k, m")[a], ("k, n", "n, k")[b]
    text = f"(float[{left}] a, float[{right}] b) => (float[m, n] y) {{ y = Gemm<transA={a}, transB={b}>(a, b) }}"
    pair = Pair(model(text), target)
    for m, k, n in [*itertools.product(SIZES, repeat=3), (271, 9001, 67), (3, 8, 1031)]:
        x, y = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((m, k), (k, n)))
        pair.check(a=x.T if a else x, b=y.T if b else y, tolerance=0)  # Sums of small integers are exact.
    assert pair.kernels() == ["MatMul"]
    assert pair.native.compilations == 1


@each_target
@pytest.mark.parametrize(
    ("k", "n"), [(1, 5), (3, 1), (5, 64), (257, 67), (9, 96), (300, 24), (70, 160), (300, 128), (9001, 17)]
)
def test_bias_activation_and_residual_join_the_product(target, k, n, rng):
    text = f"""(float[b, s, {k}] x, float[b, s, {n}] r) => (float[b, s, {n}] y) {{
        p = MatMul(x, w) q = Add(p, bias) g = Gelu(q) y = Add(g, r) }}"""
    pair = Pair(model(text, w=floats(rng, k, n), bias=floats(rng, n)), target)
    for b, s in [(1, 1), (0, 3), (2, 1), (1, 7), (3, 47)]:
        pair.check(x=floats(rng, b, s, k), r=floats(rng, b, s, n))
    assert pair.kernels() == ["MatMul"]


@pytest.mark.parametrize(
    ("a", "b"), [((2, 1, 5, 7), (3, 7, 4)), ((5, 7), (2, 3, 7, 19)), ((7,), (2, 7, 3)), ((2, 5, 7), (7,)), ((7,), (7,))]
)
@pytest.mark.parametrize("is_weight", [False, True])
def test_batches_broadcast(a, b, is_weight, rng):
    right = {"b": floats(rng, *b)}
    inputs = f"float{list(a)} a" + ("" if is_weight else f", float{list(b)} b")
    pair = Pair(model(f"({inputs}) => (y) {{ y = MatMul(a, b) }}", **right if is_weight else {}))
    pair.check(a=floats(rng, *a), **{} if is_weight else right)
    assert pair.kernels() == ["MatMul"]


@each_target
@pytest.mark.parametrize(("left", "right"), list(itertools.product(["uint8", "int8"], repeat=2)))
@pytest.mark.parametrize("is_weight", [False, True])
def test_integer_products_are_exact_at_the_extremes(target, left, right, is_weight, rng):
    def codes(dtype, *shape):
        return np.asarray(rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 3], shape), dtype)

    others = {"b": codes(right, 37, 67), "q": codes(right, 67)}
    inputs = f"{left}[m, 37] a, {left} p" + ("" if is_weight else f", {right}[37, 67] b, {right}[67] q")
    text = f"({inputs}) => (int32[m, 67] y) {{ y = MatMulInteger(a, b, p, q) }}"
    pair = Pair(model(text, **others if is_weight else {}), target)
    for m in (0, 1, 13):
        pair.check(a=codes(left, m, 37), p=codes(left), **{} if is_weight else others)
    assert "NarrowMatMul" in pair.kernels()


@each_target
def test_integer_products_of_any_depth_are_native(target, rng):
    pair = Pair(model("(uint8[b, m, k] a, int8[b, k, 5] c, uint8 p) => (y) { y = MatMulInteger(a, c, p) }"), target)
    for k in (0, 1, 2, 7, 64):
        a, c = rng.integers(0, 256, (2, 7, k), np.uint8), rng.integers(-128, 128, (2, k, 5), np.int8)
        pair.check(a=a, c=c, p=np.array(200, np.uint8))
    assert "NarrowMatMul" in pair.kernels() and pair.native.compilations == 1


def n_bits(rng, bits, block, k, n, *, zeros=False, level=0):
    blocks = -(-k // block)
    weights = {"w": rng.integers(0, 256, (n, blocks, block * bits // 8), np.uint8), "s": floats(rng, n, blocks)}
    weights |= {"z": rng.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)} if zeros else {}
    node = f"com.microsoft.MatMulNBits<K={k}, N={n}, bits={bits}, block_size={block}, accuracy_level={level}>"
    return model(f"(float[m, {k}] x) => (float[m, {n}] y) {{ y = {node}(x, {', '.join(weights)}) }}", **weights)


@each_target
@pytest.mark.parametrize(
    ("bits", "block", "k", "zeros"), [(4, 32, 100, False), (8, 16, 48, True), (2, 128, 2500, True)]
)
def test_coded_weights_for_one_row_and_for_many(target, bits, block, k, zeros, rng):
    pair = Pair(n_bits(rng, bits, block, k, 67, zeros=zeros), target)
    for m in (0, 1, 3, 4, 29):
        pair.check(x=floats(rng, m, k))
    assert pair.kernels() == ["MatMul"]


@each_target
@pytest.mark.parametrize(
    ("block", "k", "n", "zeros"), [(16, 256, 19, True), (128, 256, 19, True), (32, 100, 200, False)]
)
@pytest.mark.parametrize("rows", [2, 4, 77])
def test_int8_accuracy_is_exact_on_rows_that_int8_holds(target, block, k, n, zeros, rows, rng):
    pair = Pair(n_bits(rng, 4, block, k, n, zeros=zeros, level=4), target)
    x = rng.choice([-127, 127, 5], (rows, k)).astype(np.float32)
    x[:, ::16] = 127
    pair.check(x=x / 8 * rng.integers(1, 5, (rows, 1)).astype(np.float32))
    pair.check(x=0 * x)
    x[0, 3] = np.nan
    pair.check(x=x)


@pytest.mark.parametrize(
    ("dtype", "scales", "attributes"),
    [(np.int8, (19,), ""), (np.uint8, (), ""), (ml_dtypes.int4, (3, 19), "<axis=0, block_size=16>")],
)
def test_a_dequantized_weight_stays_in_codes(dtype, scales, attributes, rng):
    w, z = (np.asarray(rng.integers(-8, 8, shape)).astype(dtype) for shape in ((43, 19), scales))
    text = f"(float[m, 43] x) => (float[m, 19] y) {{ d = DequantizeLinear{attributes}(w, s, z) y = MatMul(x, d) }}"
    pair = Pair(model(text, w=w, s=floats(rng, *scales), z=z))
    for m in (1, 9):
        pair.check(x=floats(rng, m, 43), tolerance=2e-5)
    assert pair.kernels() == ["MatMul"]


def test_threads_do_not_change_a_single_bit(rng):
    text = "(float[m, 300] x) => (y, z) { p = MatMul(x, w) y = Softmax(p) z = ReduceSum(p) }"
    data, feeds = model(text, w=floats(rng, 300, 500)), {"x": floats(rng, 401, 300)}
    alone = open_session(data, threads=1).run(None, feeds)
    for threads in (2, 7):
        for got, expected in zip(open_session(data, threads=threads).run(None, feeds), alone, strict=True):
            np.testing.assert_array_equal(got, expected)


def test_bfloat16_precision_rounds_the_factors_and_sums_in_float32(rng):
    x, w = floats(rng, 13, 301), floats(rng, 301, 67)
    data = model("(float[m, 301] x) => (y) { y = MatMul(x, w) }", w=w)
    target = "" if find_target().has_bfloat16_dot else "avx512-split"
    (y,) = open_session(data, target=target, precision="bfloat16").run(None, {"x": x})
    a, b = (factor.astype(ml_dtypes.bfloat16).astype(np.float64) for factor in (x, w))
    np.testing.assert_allclose(y, a @ b, atol=1e-4)
    with pytest.warns(UserWarning, match="stay float32"):
        (y,) = open_session(data, target="generic", precision="bfloat16").run(None, {"x": x})
    np.testing.assert_allclose(y, x @ w, atol=1e-4)
