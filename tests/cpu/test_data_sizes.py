"""Kernels whose results have a size, or an order, that data decides."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from ferrule.errors import Fail, InvalidArgument
from native import Pair, each_target, floats, model, open_session

HALVES = ["float16", ml_dtypes.bfloat16]
ORDERED = ["float32", "float64", *HALVES, "int8", "uint16", "uint32", "int64", "uint64"]
SPECIAL = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf]


def spelt(dtype):
    return onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()


def with_ties(rng, dtype, *shape):
    """Few distinct values, among them the type's extremes."""
    kind = np.dtype(dtype).kind
    if kind in "iu":
        pool = np.array([0, 0, 1, 2, np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1], dtype)
    else:
        pool = np.array([0, 1, -2, 3] if "int" in np.dtype(dtype).name else [*SPECIAL, 1, -1.5, 1e-6]).astype(dtype)
    return pool[rng.integers(len(pool), size=shape)]


def agree(pair, **feeds):
    """Bit for bit."""
    for got, expected in zip(pair.native.run(None, feeds), pair.oracle.run(None, feeds), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()


def ran_natively(pair, op):
    return op in pair.kernels() and pair.native.compilations == 1


@pytest.mark.parametrize("dtype", ["bool", "float32", "float64", *HALVES, "int64", ml_dtypes.int4])
def test_non_zero_of_each_type(dtype, rng):
    pair = Pair(model(f"({spelt(dtype)}[n] x) => (int64[1, m] y) {{ y = NonZero(x) }}"))
    for n in (0, 1, 64, 65, 200):
        agree(pair, x=with_ties(rng, dtype, n))
    assert ran_natively(pair, "NonZero")


@each_target
def test_non_zero_lists_a_transposed_tensor_in_row_major_order(target, rng):
    pair = Pair(model("(float[a, b, c] x) => (int64[3, m] y) { t = Transpose(x) y = NonZero(t) }"), target)
    for shape in ((0, 2, 2), (2, 2, 0), (1, 1, 1), (5, 1, 17), (3, 7, 9)):
        agree(pair, x=with_ties(rng, "float32", *shape))
    agree(pair, x=np.zeros((2, 3, 4), "float32"))
    assert ran_natively(pair, "NonZero")


def test_non_zero_of_a_scalar():
    pair = Pair(model("(float x) => (int64[0, m] y) { y = NonZero(x) }"))
    for x in (0, 2):
        agree(pair, x=np.array(x, "float32"))
    assert ran_natively(pair, "NonZero")


@pytest.mark.parametrize(("axis", "length"), [("", 17 * 3), ("<axis=0>", 17), ("<axis=-1>", 3)])
def test_compress_takes_a_condition_of_any_length(axis, length, rng):
    pair = Pair(model(f"(float16[a, b] x, bool[n] c) => (float16[] y) {{ t = Transpose(x) y = Compress{axis}(t, c) }}"))
    x = with_ties(rng, "float16", 3, 17)
    for n in (0, 1, length):
        agree(pair, x=x, c=rng.random(n) < 0.7)
    agree(pair, x=x, c=np.arange(length + 5) < length)
    agree(pair, x=x[:0, :0], c=np.zeros(2, bool))
    with pytest.raises(InvalidArgument, match=f"'c' holds the index {length}.* 'y' .* of size {length}"):
        pair.native.run(None, {"x": x, "c": np.ones(length + 1, bool)})
    assert ran_natively(pair, "Compress")


@pytest.mark.parametrize("dtype", ORDERED)
def test_top_k_with_a_computed_k(dtype, rng):
    name = spelt(dtype)
    text = f"""({name}[a, n] x, int64[1] j) => ({name}[a, k] y, int64[a, k] i, {name}[k, a] z) {{
        k = Abs(j) r = ReduceMax(k) y, i = TopK(x, r) t = Transpose(x) z = TopK<axis=0, largest=0>(t, r) }}"""
    pair = Pair(model(text))
    for rows, n, k in ((2, 0, 0), (0, 3, 2), (1, 1, 1), (3, 18, 1), (3, 17, 17), (2, 300, 40)):
        agree(pair, x=with_ties(rng, dtype, rows, n), j=np.array([k]))
    assert ran_natively(pair, "TopK")


def unique(dtype, shape, attributes):
    node = f"y, first, inverse, counts = Unique{attributes}(x)"
    outputs = f"{spelt(dtype)}[] y, int64[] first, int64[] inverse, int64[] counts"
    return Pair(model(f"({spelt(dtype)}{shape} x) => ({outputs}) {{ {node} }}"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint64", "bool"])
def test_unique_of_each_type(dtype, rng):
    pair = unique(dtype, "[a, b]", "")
    for shape in ((0, 2), (1, 1), (3, 17)):
        agree(pair, x=with_ties(rng, dtype, *shape))
    assert ran_natively(pair, "Unique")


@pytest.mark.parametrize("attributes", ["", "<sorted=0>", "<axis=1>", "<axis=-1, sorted=0>"])
def test_unique_with_few_and_many_groups(attributes, rng):
    pair = unique("int64", "[a, b, c]", attributes)
    for shape in ((0, 3, 2), (2, 0, 2), (1, 1, 1), (2, 17, 1), (1, 2, 700), (2, 700, 1), (1, 1, 129)):
        for spread in (2, 30, 2**62):
            agree(pair, x=rng.integers(-spread, spread, shape))
    assert ran_natively(pair, "Unique")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_range_of_floats_from_data(dtype):
    name = spelt(dtype)
    pair = Pair(model(f"({name} a, {name} b, {name} d) => ({name}[n] y) {{ y = Range(a, b, d) }}"))

    def feeds(*numbers):
        return {name: np.array(number, dtype) for name, number in zip("abd", numbers, strict=True)}

    for numbers in ((0, 0, 1), (3, 1, 1), (0, 0.5, 1), (0, 1.7, 0.1), (5, -3, -0.3), (0, 1, np.inf)):
        agree(pair, **feeds(*numbers))
    for numbers in ((0, 1, 0), (0, 0, 0), (np.nan, 1, 1), (0, np.inf, 1)):
        with pytest.raises(Fail, match=r"node 'y' \(Range\): no range goes"):
            pair.native.run(None, feeds(*numbers))
    with pytest.raises(Fail, match=rf"\(Range\): its result of shape \[{2**70}\] needs more memory"):
        pair.native.run(None, feeds(0, 2.0**70, 1))
    assert ran_natively(pair, "Range")


def suppression(dtype="float32", centred=0, settings="most, overlap, least", target=""):
    name = spelt(dtype)
    text = f"""({name}[b, n, 4] boxes, {name}[b, c, n] scores, int64 most, float overlap, float least)
        => (int64[m, 3] y) {{ y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, {settings}) }}"""
    return Pair(model(text), target)


def detections(rng, images, classes, n, dtype="float32", most=2**62, overlap=0.3, least=0.2):
    """Clusters along a diagonal, on a grid so that scores and overlaps tie."""
    corners = rng.integers(0, 8, (images, n, 4)) + 6 * rng.integers(0, 1 + n // 30, (images, n, 1))
    return {
        "boxes": corners.astype(dtype),
        "scores": (rng.integers(-2, 10, (images, classes, n)) / 10).astype(dtype),
        "most": np.array(most),
        "overlap": np.array(overlap, "float32"),
        "least": np.array(least, "float32"),
    }


@each_target
def test_suppression_at_each_size_and_setting(target, rng):
    pair = suppression(target=target)
    for shape in ((0, 2, 3), (2, 0, 3), (1, 2, 0), (1, 1, 1), (2, 3, 17), (1, 1, 900)):
        agree(pair, **detections(rng, *shape))
    for settings in ({"most": 0}, {"most": -1}, {"most": 3}, {"overlap": 0}, {"overlap": -1}, {"least": 5}):
        agree(pair, **detections(rng, 1, 2, 300, **settings))
    assert ran_natively(pair, "NonMaxSuppression")


@pytest.mark.parametrize(("dtype", "centred"), [("float32", 0), ("float64", 1), ("float16", 1), (HALVES[1], 0)])
def test_suppression_of_boxes_and_scores_that_are_not_finite(dtype, centred, rng):
    pair = suppression(dtype, centred, "most, overlap")
    for _ in range(3):
        feeds = detections(rng, 1, 2, 300, dtype)
        agree(pair, **feeds)
        for x in (feeds["boxes"], feeds["scores"]):
            x.flat[rng.integers(x.size, size=60)] = with_ties(rng, dtype, 60)
        agree(pair, **feeds)
    assert ran_natively(pair, "NonMaxSuppression")


def roi_align(attributes, dtype="float32", target=""):
    name = spelt(dtype)
    text = f"""({name}[b, c, h, w] x, {name}[n, 4] rois, int64[n] images) => ({name}[n, c, 2, 3] y)
        {{ y = RoiAlign<output_height=2, output_width=3, {attributes}>(x, rois, images) }}"""
    return Pair(model(text), target)


def check_regions(pair, rng, dtype="float32", tolerance=1e-5):
    for channels, height, n in ((3, 5, 0), (0, 5, 2), (1, 1, 1), (17, 9, 30)):
        x = floats(rng, 2, channels, height, 7).astype(dtype)
        pair.check(tolerance, x=x, rois=rng.uniform(-4, 16, (n, 4)).astype(dtype), images=rng.integers(-2, 2, n))
    assert ran_natively(pair, "RoiAlign")


@each_target
def test_roi_align_on_each_target(target, rng):
    check_regions(roi_align("spatial_scale=0.7", target=target), rng)


@pytest.mark.parametrize(
    ("attributes", "dtype"),
    [
        ('mode="max"', "float32"),
        ('mode="max", sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"', "float64"),
        ('coordinate_transformation_mode="output_half_pixel"', "float32"),
        ("sampling_ratio=3", "float16"),
    ],
)
def test_roi_align_in_each_mode(attributes, dtype, rng):
    check_regions(roi_align(attributes, dtype), rng, dtype, 2**-10 if dtype == "float16" else 1e-5)


@pytest.mark.parametrize("images", [1, 2])
def test_roi_align_refuses_what_numpy_refuses(images, rng):
    pair = roi_align("sampling_ratio=0")
    x = floats(rng, images, 3, 4, 5)
    for region, image in (([0, 0, 1, 1], 2), ([0, 0, 1e9, 1], 0), ([0, np.nan, 1, 1], 0), ([0, 0, -np.inf, 1], 0)):
        messages = []
        for session in (pair.native, pair.oracle):
            with pytest.raises(InvalidArgument, match="'y'") as caught:
                session.run(None, {"x": x, "rois": np.array([region], "float32"), "images": np.array([image])})
            messages.append(str(caught.value))
        assert messages[0] == messages[1]


def test_sizes_from_data_also_work_in_stages(rng):
    """A rank from data ends the stage, so the kernels' own sizes leave the module."""
    text = """(float[n] x) => (float[] y, int64[] z) { u = Unique(x) i = NonZero(u) y = Squeeze(u) z = Squeeze(i) }"""
    pair = Pair(model(text))
    for x in ([1, 2, 2], [3, 3], [], [0, 4]):
        agree(pair, x=np.array(x, "float32"))


def test_a_count_of_zero_breaks_no_guess(rng):
    text = """(float[n, 6] x, int64[1] j) => (float[] y, float[] z) {
        k = Neg(j) head = Slice(x, zero, k) shape = Concat<axis=0>(one, k, six) y = Reshape(head, shape)
        flat = Reshape(head, free) m = Shape<end=1>(head) rows = Concat<axis=0>(m, free) z = Reshape(flat, rows) }"""
    constants = {"zero": [0], "one": [1], "six": [6], "free": [-1]}
    session = open_session(model(text, **constants))
    x = floats(rng, 5, 6)
    for k in (3, 0, 1):
        y, z = session.run(None, {"x": x, "j": np.array([-k])})
        np.testing.assert_array_equal(y, x[None, :k], strict=True)
        np.testing.assert_array_equal(z, x[:k], strict=True)
    assert session.compilations == 1


def test_a_computed_step_may_have_either_sign():
    pair = Pair(model("(int64 a, int64 b, int64 e) => (int64[n] y) { d = Neg(e) y = Range(a, b, d) }"))
    for a, b, e in ((0, 17, -2), (9, -4, 3), (0, 5, 1), (5, 0, -1), (2, 2, 1)):
        agree(pair, a=np.array(a), b=np.array(b), e=np.array(e))
    assert ran_natively(pair, "Range")


def test_a_column_at_a_constant_index_needs_no_kernel(rng):
    text = "(float[n, 4] x) => (float[n] y) { a = Gather<axis=1>(x, i) b = Gather<axis=1>(x, j) y = Sub(a, b) }"
    pair = Pair(model(text, i=1, j=-1))
    for n in (0, 1, 17):
        agree(pair, x=floats(rng, n, 4))
    assert pair.kernels() == ["Sub"]
