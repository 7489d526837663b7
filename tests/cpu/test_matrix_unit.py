"""Products on Intel's matrix unit, and on its emulation."""

import ml_dtypes
import numpy as np
import pytest

from ferrule_ep_cpu.kernels import amx
from ferrule_ep_cpu.target import can_run, targets
from native import Pair, floats, model, open_session

UNIT = "amx" if can_run(targets()["amx"]) else "amx-split"
PRODUCT = "(float[m, k] x, float[k, n] w) => (y) { y = MatMul(x, w) }"
TURNS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def gemm(turns_a, turns_b):
    inputs = f"float[{'k, m' if turns_a else 'm, k'}] a, float[{'n, k' if turns_b else 'k, n'}] b"
    return model(f"({inputs}) => (float[m, n] y) {{ y = Gemm<transA={turns_a}, transB={turns_b}>(a, b) }}")


@pytest.fixture(autouse=True)
def multiplied(monkeypatch):
    """The operands that kernels were generated for. Every test must reach the unit."""
    names = set()
    multiply = amx.multiply
    monkeypatch.setattr(amx, "multiply", lambda k, x, **rest: names.add(x.name) or multiply(k, x, **rest))
    yield names
    assert names


@pytest.mark.parametrize("target", sorted({UNIT, "amx-split"}))
@pytest.mark.parametrize(("turns_a", "turns_b"), TURNS)
def test_every_tail_is_exact_on_small_integers(target, turns_a, turns_b, rng):
    pair = Pair(gemm(turns_a, turns_b), target)
    sizes = [
        (56, 0, 3),
        (57, 1, 1),
        (64, 33, 64),
        (80, 96, 0),
        (81, 127, 129),
        (230, 769, 70),
        (60, 1600, 600),
        (3, 99, 9),
        (1500, 40, 65),
        (430, 770, 130),
    ]
    for m, k, n in sizes:
        x, y = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((m, k), (k, n)))
        pair.check(a=x.T if turns_a else x, b=y.T if turns_b else y, tolerance=0)
    assert len(pair.kernels()) == 1


@pytest.mark.parametrize(("turns_a", "turns_b"), TURNS)
def test_layouts_and_threads_change_no_bit(turns_a, turns_b, rng):
    plain = open_session(model(PRODUCT), threads=1, target=UNIT)
    sessions = [open_session(gemm(turns_a, turns_b), threads=threads, target=UNIT) for threads in (1, 2, 16)]
    for m, k, n in ((260, 100, 250), (70, 900, 330), (900, 97, 100)):
        x, w = floats(rng, m, k), floats(rng, k, n)
        x[m - 1, 3] = w[k - 1, 70] = np.inf
        (expected,) = plain.run(None, {"x": x, "w": w})
        assert np.isinf(expected).sum() >= m + n - 2
        for session in sessions:
            feeds = {"a": x.T if turns_a else x, "b": w.T if turns_b else w}
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected)


def test_all_of_a_float_survives_in_its_planes(rng):
    x = floats(rng, 96, 96) * np.float32(10) ** rng.integers(-25, 38, (96, 96)).astype(np.float32) / 8
    eye = np.eye(96, dtype=np.float32)
    session = open_session(model(PRODUCT), target=UNIT)
    for feeds in ({"x": x, "w": eye}, {"x": eye, "w": x}):
        np.testing.assert_array_equal(session.run(None, feeds)[0], x)


@pytest.mark.parametrize("mean", [0, 3])
def test_the_error_is_no_larger_than_that_of_vectors(mean, rng):
    feeds = {"x": floats(rng, 64, 1000) + mean, "w": floats(rng, 1000, 128) + mean}
    exact = feeds["x"].astype(np.float64) @ feeds["w"]
    unit, vectors = (open_session(model(PRODUCT), target=x).run(None, feeds)[0] - exact for x in (UNIT, "avx512-split"))
    assert np.square(unit).mean() < np.square(vectors).mean()


@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, np.finfo(np.float32).max])
def test_numbers_with_no_planes_give_what_vectors_give(is_weight, special, rng):
    x, w = floats(rng, 70, 800) / 64, floats(rng, 800, 100) / 64
    x[40, 3] = w[790, 70] = special
    data = model("(float[m, 800] x) => (y) { y = MatMul(x, w) }", w=w) if is_weight else model(PRODUCT)
    (y,) = open_session(data, target=UNIT).run(None, {"x": x} | ({} if is_weight else {"w": w}))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, x.astype(np.float64) @ w, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("k", "n"), [(96, 96), (100, 144), (777, 160), (1537, 700)])
def test_what_follows_joins_the_product_with_any_threads(k, n, rng):
    text = f"""(float[m, {k}] x, float[m, {n}] r) => (float[m, {n}] y) {{
        p = MatMul(x, w) q = Add(p, bias) g = Gelu(q) y = Add(g, r) }}"""
    data = model(text, w=floats(rng, k, n), bias=floats(rng, n))
    pair = Pair(data, UNIT)
    others = [open_session(data, threads=threads, target=UNIT) for threads in (1, 7)]
    for m in (0, 1, 55, 56, 241):
        feeds = {"x": floats(rng, m, k), "r": floats(rng, m, n)}
        (y,) = pair.check(**feeds)
        for session in others:
            np.testing.assert_array_equal(session.run(None, feeds)[0], y)
    assert pair.kernels() == ["MatMul"]


@pytest.mark.parametrize(("channels", "window"), [(3, 7), (20, 3), (100, 3), (800, 2)])
def test_the_taps_of_a_convolution_are_one_depth(channels, window, rng):
    text = f"(float[n, {channels}, h, 19] x) => (y) {{ y = Conv<pads=[1, 2, 1, 0], strides=[2, 1]>(x, w) }}"
    pair = Pair(model(text, w=floats(rng, 100, channels, window, window)), UNIT)
    pair.check(x=floats(rng, 2, channels, 9, 19))


@pytest.mark.parametrize("target", sorted({UNIT, "amx-split"}))
@pytest.mark.parametrize(("k", "n"), [(64, 16), (70, 40), (3100, 131)])
def test_bytes_are_exact_at_the_extremes(target, k, n, multiplied, rng):
    a = rng.choice([0, 255, 3], (37, k)).astype(np.uint8)
    b = rng.choice([-128, 127, 3], (k, n)).astype(np.int8)
    text = f"(uint8[m, {k}] a) => (y) {{ y = MatMulInteger(a, b) }}"
    session = open_session(model(text, b=b), target=target)
    for m in (1, 5, 16, 17, 37):
        np.testing.assert_array_equal(session.run(None, {"a": a[:m]})[0], a[:m].astype(np.int64) @ b)
    assert multiplied == {"bytes"}


def test_a_convolution_of_bytes_is_exact(rng):
    w = rng.integers(-128, 128, (24, 12, 3, 3), np.int8)
    pair = Pair(model("(uint8[n, 12, 9, 7] x) => (y) { y = ConvInteger<pads=[1, 1, 1, 1]>(x, w) }", w=w), UNIT)
    pair.check(x=rng.integers(0, 256, (2, 12, 9, 7), np.uint8))


def test_bfloat16_precision_takes_one_product(multiplied, rng):
    x, w = floats(rng, 33, 301), floats(rng, 301, 67)
    data = model("(float[m, 301] x) => (y) { y = MatMul(x, w) }", w=w)
    (y,) = open_session(data, target=UNIT, precision="bfloat16").run(None, {"x": x})
    a, b = (factor.astype(ml_dtypes.bfloat16).astype(np.float64) for factor in (x, w))
    np.testing.assert_allclose(y, a @ b, atol=1e-4)
    assert multiplied == {"bf16"}


@pytest.mark.parametrize(("level", "operands"), [(0, "f32"), (4, "rounded")])
def test_codes_are_rounded_only_where_their_level_allows(level, operands, multiplied, rng):
    codes = rng.integers(0, 16, (100, 25, 32), np.uint8)
    scales = floats(rng, 100, 25)
    node = f"com.microsoft.MatMulNBits<K=800, N=100, bits=4, block_size=32, accuracy_level={level}>"
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    data = model(f"(float[m, 800] x) => (y) {{ y = {node}(x, w, s) }}", w=packed, s=scales)
    x = floats(rng, 70, 800)
    x[3, 5] = np.nan
    (y,) = open_session(data, target=UNIT).run(None, {"x": x})
    w = ((codes.astype(np.float32) - 8) * scales[..., None]).reshape(100, 800).T
    a, b = (factor.astype(ml_dtypes.bfloat16 if level else np.float32).astype(np.float64) for factor in (x, w))
    np.testing.assert_allclose(y, a @ b, atol=1e-3)
    assert multiplied == {operands}
