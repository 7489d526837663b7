"""Statically quantized convolutions and products are computed in integers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ferrule_ep_cpu.kernels.dots import byte_operand
from ferrule_ep_cpu.target import find_target
from native import Pair, each_target, floats, model

BYTE_TARGET = "" if byte_operand(find_target()) else "avx512-split"
FILTERS = {
    "padded": ((19, 20, 3, 3), "pads=[1, 0, 2, 1]"),
    "few channels": ((8, 3, 5, 5), "pads=[2, 2, 2, 2], strides=[2, 3]"),
    "pointwise": ((65, 24, 1, 1), "strides=[2, 2]"),
    "dilated": ((5, 33, 2, 3), "dilations=[3, 2], pads=[2, 2, 2, 2]"),
    "same": ((16, 16, 4, 3), 'auto_pad="SAME_LOWER", strides=[2, 2]'),
    "1-D": ((7, 20, 9), "pads=[4, 4]"),
}


def codes(rng, dtype, *shape):
    return np.asarray(rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 3, 77], shape), dtype)


@each_target
@pytest.mark.parametrize("case", FILTERS)
@pytest.mark.parametrize(
    ("left", "right", "q"), [("uint8", "int8", 0), ("int8", "uint8", 128), ("uint8", "uint8", None)]
)
def test_integer_convolution_is_exact_and_stores_no_patches(target, case, left, right, q, rng):
    shape, attributes = FILTERS[case]
    q = codes(rng, right, shape[0]) if q is None else np.array(q, right)
    sizes = ", ".join("hw"[: len(shape) - 2])
    text = f"({left}[n, {shape[1]}, {sizes}] x, {left} p) => (y) {{ y = ConvInteger<{attributes}>(x, f, p, q) }}"
    pair = Pair(model(text, f=codes(rng, right, *shape), q=q), target)
    for n, *sizes in [(1, 2, 2), (0, 5, 5), (2, 13, 17)]:
        pair.check(x=codes(rng, left, n, shape[1], *sizes[: len(shape) - 2]), p=codes(rng, left))
    assert "NarrowConv" in pair.kernels() and "Gather" not in pair.kernels()


def powers_of_two(rng, *shape):
    """Scales that leave the float32 oracle exact too."""
    return np.asarray(2.0 ** rng.integers(-9, -6, shape), np.float32)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("channels", [(), (24,)])
def test_a_qdq_block_with_a_residual_is_one_integer_kernel(dtype, channels, rng):
    text = f"""({dtype}[n, 24, 5, 7] x) => (y) {{
        a = DequantizeLinear(x, s, p) f = DequantizeLinear<axis=0>(w, t, q) c = Conv<pads=[1, 1, 1, 1]>(a, f, b)
        d = QuantizeLinear(c, u, p) e = DequantizeLinear(d, u, p) r = Add(e, a) z = QuantizeLinear(r, u, p)
        y = Transpose<perm=[0, 2, 3, 1]>(z) }}"""  # Channels first would add a kernel that only turns the result.
    weights = {"w": codes(rng, "int8", 24, 24, 3, 3), "t": powers_of_two(rng, *channels), "q": np.zeros(channels, "i1")}
    weights |= {"s": np.float32(0.25), "u": np.float32(4), "p": np.array(9, dtype), "b": floats(rng, 24).round()}
    pair = Pair(model(text, **weights), BYTE_TARGET)
    (y,) = pair.check(x=codes(rng, dtype, 2, 24, 5, 7))
    assert len(np.unique(y)) > 50
    assert set(pair.kernels()) <= {"NarrowConv", "Pad", "BitCast"} and "NarrowConv" in pair.kernels()


@pytest.mark.parametrize(
    ("product", "shape", "axis", "kernel"),
    [
        ("MatMul", (70, 70), 1, "NarrowMatMul"),
        ("Gemm<transB=1>", (70, 70), 0, "NarrowMatMul"),
        ("MatMul", (70, 70), 0, "MatMul"),  # Scales along the depth cannot be taken out of the sum.
        ("Gemm<transB=1>", (70, 70), 1, "MatMul"),
    ],
)
def test_a_qdq_product_is_in_integers_where_its_scales_allow(product, shape, axis, kernel, rng):
    text = f"""(uint8[m, 70] x) => (y, a) {{
        a = DequantizeLinear(x, s, p) f = DequantizeLinear<axis={axis}>(w, t, q) y = {product}(a, f) }}"""
    weights = {"w": codes(rng, "int8", *shape), "t": powers_of_two(rng, 70), "q": codes(rng, "int8", 70)}
    pair, x = Pair(model(text, s=np.float32(0.25), p=np.uint8(9), **weights), BYTE_TARGET), codes(rng, "uint8", 9, 70)
    assert_array_equal(pair.check(x=x)[1], (x - 9.0) / 4)
    assert kernel in pair.kernels()
