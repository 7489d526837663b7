"""Resize by scales that are fed or computed."""

import numpy as np
import pytest

from ferrule.errors import Fail
from native import Pair, floats, model

# Without generated code the scales become constants, so the oracle is the path for constant scales.
SCALES = [(1, 1, 2, 3), (1, 1, 0.7, 1), (1, 1, 1, 1), (2, 0.5, 1 / 3, 1.7), (1, 1, 0.01, 1.3)]


def resize(attributes, opset=19):
    inputs = 'x, "", s' if opset > 10 else "x, s"
    op = "Resize" if opset > 9 else "Upsample"
    return Pair(
        model(f"(float[n, 2, h, w] x, float[4] s) => (float[] y) {{ y = {op}<{attributes}>({inputs}) }}", opset)
    )


@pytest.mark.parametrize(
    ("attributes", "opset"),
    [
        ('mode="nearest"', 19),
        ('coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="ceil"', 11),
        ('mode="nearest"', 10),
        ('mode="linear"', 9),
        ('mode="linear", coordinate_transformation_mode="half_pixel_symmetric", antialias=1', 19),
        ('mode="cubic", coordinate_transformation_mode="align_corners", exclude_outside=1', 19),
    ],
)
def test_fed_scales_give_what_constant_ones_do_and_compile_once(attributes, opset, rng):
    pair = resize(attributes, opset)
    for scales in SCALES:
        pair.check(x=floats(rng, 1, 2, 10, 17), s=np.array(scales, "float32"))
    pair.check(x=floats(rng, 0, 2, 1, 1), s=np.array(SCALES[0], "float32"))
    assert pair.kernels()
    assert pair.native.compilations == 1


def test_lengths_round_as_for_constant_scales(rng):
    pair = Pair(model('(bool[n] x, float[1] s) => (int64[1] y) { r = Resize(x, "", s) y = Shape(r) }'))
    cases = [(10, 0.7), (3, 1 / 3), (2**23 + 1, 1.3), (2**22 + 1, 1 + 255 / 256), (2**24 + 3, 0.9)]
    cases += [(n, m / n) for n, m in rng.integers(1, 500, (20, 2))]
    for n, scale in cases:
        pair.check(x=np.zeros(n, bool), s=np.array([scale], "float32"))
    assert pair.native.compilations == 1


def test_a_nan_does_not_spread_along_an_axis_that_stays(rng):
    x = floats(rng, 2, 2, 3, 4)
    x[0, 1, 1, 2] = np.nan
    (y,) = resize('mode="linear"').check(x=x, s=np.array([1, 1, 1, 2], "float32"))
    assert np.isnan(y).any(-1).sum() == 1


def test_constant_scales_beside_computed_ones_keep_their_axes(rng):
    text = """(float[1, 3, h, w] x, float[1] side) => (float[] y) {
        size = Shape<start=2>(x) real = Cast<to=1>(size) shortest = ReduceMin(real) scale = Div(side, shortest)
        s = Concat<axis=0>(ones, scale, scale) r = Resize<mode="linear">(x, "", s) y = Conv(r, weight) }"""
    pair = Pair(model(text, ones=np.ones(2, "float32"), weight=floats(rng, 4, 3, 3, 3)))
    for h, w in ((5, 9), (31, 17), (12, 12)):
        pair.check(x=floats(rng, 1, 3, h, w), side=np.array([12], "float32"))
    assert "Conv" in pair.kernels()
    assert pair.native.compilations == 1


@pytest.mark.parametrize("attributes", ['mode="nearest"', 'mode="linear", antialias=1'])
def test_a_scale_must_be_positive_and_finite(attributes, rng):
    pair = resize(attributes)
    x = floats(rng, 1, 2, 3, 4)
    for scale in (0, -1, np.nan, np.inf):
        with pytest.raises(Fail, match=r"'y' \(Resize\): the scale of axis 2 in 's' must be positive and finite"):
            pair.native.run(None, {"x": x, "s": np.array([1, 1, scale, 1], "float32")})
    with pytest.raises(Fail, match=r"\(Resize\): lengths of .* need more memory"):
        pair.native.run(None, {"x": x, "s": np.array([1e9, 1e9, 1e9, 1e9], "float32")})
    assert pair.native.compilations == 1
