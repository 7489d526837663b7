"""Standard operators against onnxruntime, on settings that ONNX's own tests leave out."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from ferrule import errors
from ops.harness import Fixed, agrees, assert_same, integers, normal, one_node, oracle, parse, run, session

IMAGE = normal(2, 3, 7, 10)
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_resize(mode, transform):
    options = {"mode": mode, "coordinate_transformation_mode": transform}
    agrees("Resize", IMAGE, None, Fixed([1, 1, 2, 0.7]), **options)
    agrees("Resize", IMAGE, None, None, [2, 3, 3, 23], **options)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric"])
def test_resize_rounds_ties(rounding, transform):
    options = {"nearest_mode": rounding, "coordinate_transformation_mode": transform}
    agrees("Resize", IMAGE, None, Fixed([1, 1, 2, 0.5]), **options)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_with_antialiasing(mode):
    agrees("Resize", IMAGE, None, None, [2, 3, 3, 4], mode=mode, antialias=1, exclude_outside=1)


def test_resize_by_a_scale_serves_every_size():
    model, _ = one_node("Resize", IMAGE, None, Fixed([1, 1, 1.5, 0.6]), mode="linear", dynamic=True)
    ours, theirs = session(model), oracle(model)
    for height, width in [(2, 5), (5, 10), (9, 3)]:
        feeds = {"x0": normal(1, 2, height, width)}
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))


@pytest.mark.parametrize(
    "size, scale, length", [(706, 224 / 706, 223), (11, 13 / 11, 12), (10, 0.7, 7), (49, 1 / 49, 1)]
)
def test_resize_has_one_length_at_fixed_and_free_sizes(size, scale, length):
    ones = np.ones((1, size), np.float32)
    agrees("Resize", ones, None, Fixed([1, scale]), expected=[np.ones((1, length), np.float32)])


@pytest.mark.parametrize("scale", [0.7, 0.9, 1 / 3, 13 / 11, 224 / 706, 2.1, 1.5])
def test_resize_rounds_its_length_in_float32_at_every_size(scale):
    text = f'(float[n] x) => (y) <float[1] s = {{{scale!r}}}> {{ r = Resize(x, "", s) y = Shape(r) }}'
    ours = session(parse(text))
    for size in (*range(1, 300), *range(706, 100_000, 706), *range(770, 100_000, 770)):
        assert ours.run(None, {"x": np.zeros(size, np.float32)})[0] == int(np.float32(size) * np.float32(scale))
    assert ours.compilations == 1


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding, align_corners):
    options = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
    agrees("GridSample", IMAGE, normal(2, 4, 5, 2), **options)


@pytest.mark.parametrize("op, gates", [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers_stop_at_each_length(op, gates, direction):
    ways, states = 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
    weights = [Fixed(normal(ways, *shape)) for shape in [(gates * 4, 6), (gates * 4, 4), (gates * 8,)]]
    start = [normal(ways, 3, 4, seed=i) for i in range(states)] + [Fixed(normal(ways, 12))] * (op == "LSTM")
    inputs = normal(5, 3, 6), *weights, np.int32([5, 2, 1]), *start
    agrees(op, *inputs, hidden_size=4, direction=direction, outputs=1 + states)


@pytest.mark.parametrize(
    "op, gates, options",
    [
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {"clip": 0.5}),
        ("LSTM", 4, {"input_forget": 1}),
        ("LSTM", 4, {"clip": 0.5}),
        ("GRU", 3, {"activations": ["HardSigmoid", "Elu"], "activation_alpha": [0.3, 0.7], "activation_beta": [0.4]}),
    ],
)
def test_recurrent_options(op, gates, options):
    weights = [Fixed(normal(1, *shape)) for shape in [(gates * 4, 6), (gates * 4, 4), (gates * 8,)]]
    agrees(op, normal(5, 3, 6), *weights, hidden_size=4, outputs=2, **options)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align(mode, ratio):
    rois = np.float32([[1, 1, 8, 5.5], [-4, -3, 30, 20], [2, 2, 2.5, 2.2]])
    options = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3}
    agrees("RoiAlign", IMAGE, rois, [1, 0, 1], opset=16, **options)


def test_max_roi_pool():
    rois = np.float32([[1, 1, 1, 15, 11], [0, 14, 9, 40, 30], [0, 3, 3, 3, 3]])
    agrees("MaxRoiPool", IMAGE, rois, pooled_shape=[2, 3], spatial_scale=0.5, opset=17)


def test_non_max_suppression():
    agrees("NonMaxSuppression", normal(2, 60, 4), normal(2, 3, 60), [20], [0.3], [-0.5])


@pytest.mark.parametrize("length", [16, 2048])
def test_stft(length):
    signal, window = normal(2, 2100, 1), normal(length)
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], length, 1)[:, ::50]
    spectra = np.fft.rfft(frames.astype(np.float64) * window)
    agrees("STFT", signal, 50, Fixed(window), expected=[np.float32(np.stack([spectra.real, spectra.imag], -1))])


def test_conv_integer_is_exact_past_the_integers_of_float32():
    x, w = np.full((1, 301, 1, 1), 255, np.uint8), np.full((1, 301, 1, 1), 255, np.uint8)
    agrees("ConvInteger", x, Fixed(w), expected=[np.int32([[[[301 * 255 * 255]]]])])


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("geometry", [{"pads": [1, 0, 2, 1], "dilations": [1, 2]}, {"strides": [2, 3]}], ids=str)
def test_conv_integer_pads_with_its_zero_point(group, geometry):
    x, w = integers(0, 256, 2, 4, 6, 7, dtype=np.uint8), integers(0, 256, 6, 4 // group, 3, 2, dtype=np.uint8)
    agrees("ConvInteger", x, Fixed(w), np.uint8(110), Fixed(np.uint8(131)), group=group, **geometry)


def test_qlinear_conv_with_a_scale_for_each_channel():
    x = integers(0, 256, 2, 4, 6, 5, dtype=np.uint8), Fixed(0.02), Fixed(np.uint8(110))
    w = Fixed(integers(-64, 64, 6, 2, 3, 3, dtype=np.int8)), Fixed(np.abs(normal(6)) / 50), Fixed(np.zeros(6, np.int8))
    rest = Fixed(0.1), Fixed(np.uint8(128)), Fixed(integers(-999, 999, 6, dtype=np.int32))
    agrees("QLinearConv", *x, *w, *rest, group=2, pads=[1, 0, 2, 1], tolerance=1)


def test_dynamic_quantization_of_zeros():
    agrees("DynamicQuantizeLinear", np.zeros((2, 3), np.float32), outputs=3)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tf_idf(mode):
    pool = {
        "pool_int64s": [0, 1, 2, 0, 1, 1, 1, 2, 0, 1],
        "ngram_counts": [0, 3, 7],
        "ngram_indexes": [4, 0, 2, 1, 5, 3],
    }
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    agrees("TfIdfVectorizer", integers(0, 4, 3, 20), mode=mode, weights=normal(6).tolist(), **pool, **lengths)


def test_random_tensors_have_their_distribution_and_move_on():
    model, _ = one_node("RandomNormal", shape=[100, 200], mean=3.0, scale=2.0, seed=1.0)
    ours = session(model)
    (first,), (second,) = ours.run(None, {}), ours.run(None, {})
    assert (first.mean(), first.std()) == pytest.approx((3, 2), abs=0.05)
    assert not np.array_equal(first, second)
    assert_same(session(model).run(None, {}), [first])
    (draws,) = run("Multinomial", np.log(np.float32([[0.2, 0.8]])), sample_size=9000, seed=1.0)
    (flips,) = run("Bernoulli", np.full(9000, 0.3, np.float32), seed=1.0)
    assert (draws.mean(), flips.mean()) == pytest.approx((0.8, 0.3), abs=0.02)


def test_dropout_in_training_scales_what_it_keeps():
    y, mask = run("Dropout", np.ones(9000, np.float32), 0.75, True, outputs=2, seed=1)
    assert mask.mean() == pytest.approx(0.25, abs=0.02)
    assert_same(y, mask * np.float32(4))


def test_equal_random_nodes_are_not_merged():
    model = parse("""() => (float[9] y) {
        a = RandomUniform<shape = [9]>()  b = RandomUniform<shape = [9]>()  y = Sub(a, b) }""")
    assert session(model).run(None, {})[0].all()


@pytest.mark.parametrize("length", [4, 5, 7])
def test_pieces_of_a_split_sequence(length):
    model = parse("""(float[2, n] x) => (float[2, ?] a, float[2] b, float[2, ?] c)
        <int64 three = {3}, int64 one = {1}, int64 last = {-1}> {
        s = SplitToSequence<axis = -1>(x, three)  a = SequenceAt(s, one)  c = SequenceAt(s, last)
        t = SplitToSequence<axis = 1, keepdims = 0>(x)  b = SequenceAt(t, three) }""")
    feeds = {"x": normal(2, length)}
    assert_same(session(model).run(None, feeds), oracle(model).run(None, feeds))


def test_a_position_outside_a_sequence_is_named():
    model = parse("""(float[n] x) => (float[?] y) <int64 i = {5}> { s = SplitToSequence(x)  y = SequenceAt(s, i) }""")
    with pytest.raises(errors.InvalidArgument, match="position 5 is outside a sequence of 3"):
        session(model).run(None, {"x": normal(3)})


GGUF_BLOCKS = {
    "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "q8_1": (32, 36),
    "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210),
    "iq4_nl": (32, 18), "mxfp4": (32, 17),
}  # fmt: skip


@pytest.mark.parametrize("name", GGUF_BLOCKS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_dequantize_packed_against_the_reference(name):
    elements, size = GGUF_BLOCKS[name]
    data = integers(0, 256, 6 * size, dtype=np.uint8)
    options = {"format": f"gguf:{name}", "shape": [3, 2 * elements], "opset": 29}
    model, feeds = one_node("DequantizePacked", data, **options)
    agrees("DequantizePacked", data, expected=ReferenceEvaluator(model).run(None, feeds), **options)
