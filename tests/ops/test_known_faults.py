"""The kinds of fault that other runtimes' bug reports show. Each test is a valid model that tempts one of them."""

import numpy as np
import pytest

from ferrule import errors
from ops.harness import BACKENDS, Fixed, agrees, assert_same, normal, one_node, oracle, parse, session

NAN, INF = float("nan"), float("inf")


def model_agrees(text, *runs):
    """With every pass on, as onnxruntime with every pass off."""
    model = parse(text)
    theirs = oracle(model)
    for backend in BACKENDS:
        ours = session(model, backend)
        for feeds in runs:
            assert_same(ours.run(None, feeds), theirs.run(None, feeds))


def fed(**shapes):
    return {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def layer_norm(mean_axis=-1, variance_axis=-1, power=2, scale="4", outputs="float[4, 4] y"):
    return f"""(float[4, 4] x, float[{scale}] w) => ({outputs})
        <int64[1] a = {{{mean_axis}}}, int64[1] b = {{{variance_axis}}}, float p = {{{power}}}, float e = {{0.001}}> {{
        mean = ReduceMean(x, a)  centred = Sub(x, mean)  square = Pow(centred, p)  variance = ReduceMean(square, b)
        padded = Add(variance, e)  root = Sqrt(padded)  unit = Div(centred, root)  y = Mul(unit, w) }}"""


def attention(perm="0, 1, 3, 2", axis=-1, mask="2, 1, 1, 4", factor=0.5, outputs="float[?, ?, ?, ?] y"):
    return f"""(float[2, 4, 4, 4] q, float[2, 4, 4, 4] k, float[2, 4, 4, 4] v, float[{mask}] m) => ({outputs})
        <float f = {{{factor}}}> {{
        t = Transpose<perm = [{perm}]>(k)  s = MatMul(q, t)  scaled = Mul(s, f)  masked = Add(scaled, m)
        p = Softmax<axis = {axis}>(masked)  y = MatMul(p, v) }}"""


QKV = dict.fromkeys("qkv", (2, 4, 4, 4))


class TestUnusualSettings:
    @pytest.mark.parametrize("change", [{}, {"mean_axis": 0}, {"variance_axis": 0}, {"power": 4}], ids=str)
    def test_what_looks_like_a_layer_norm(self, change):
        model_agrees(layer_norm(**change), fed(x=(4, 4), w=(4,)))

    @pytest.mark.parametrize("change", [{}, {"perm": "0, 2, 3, 1"}, {"perm": "0, 1, 2, 3"}, {"axis": 2}], ids=str)
    def test_what_looks_like_attention(self, change):
        model_agrees(attention(**change), fed(**QKV, m=(2, 1, 1, 4)))

    @pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
    def test_batch_norm_after_a_grouped_filter_without_bias(self, op):
        text = f"""(float[1, 4, 3] x) => (float[1, 4, 3] y) <float[4, 2, 1] w = {{1, 2, 3, 4, 5, 6, 7, 8}},
            float[4] a = {{1, -2, 3, 4}}, float[4] b = {{4, 3, 2, 1}}> {{
            c = {op}<group = 2>(x, w)  y = BatchNormalization(c, a, b, a, b) }}"""
        model_agrees(text, fed(x=(1, 4, 3)))

    @pytest.mark.parametrize("pad", ['Pad<mode = "edge">(x, p)', "Pad(x, p, one)", "Pad(x, p)"])
    @pytest.mark.parametrize(
        "op", ["Conv(t, w)", "MaxPool<kernel_shape = [2]>(t)", "AveragePool<kernel_shape = [2]>(t)"]
    )
    def test_padding_before_a_window(self, pad, op):
        text = f"""(float[1, 1, 5] x) => (float[1, 1, ?] y) <float[1, 1, 2] w = {{1, 2}}, float one = {{1}},
            int64[6] p = {{0, 0, 1, 0, 0, 1}}> {{ t = {pad}  y = {op} }}"""
        model_agrees(text, {"x": -np.abs(normal(1, 1, 5))})


class TestRolesOfOperands:
    def test_one_element_of_higher_rank_raises_the_rank(self):
        text = "(float[n] x) => (float[?, ?, ?] y) <float[1, 1, 1] one = {1}> { y = Mul(x, one) }"
        model_agrees(text, fed(x=(3,)))

    def test_a_scale_for_each_row_is_not_one_for_each_column(self):
        model_agrees(layer_norm(scale="4, 1"), fed(x=(4, 4), w=(4, 1)))

    @pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 1, 1), (2, 1, 1, 1, 1)])
    @pytest.mark.parametrize("op", ["MatMul", "Conv"])
    def test_what_looks_like_a_bias(self, op, shape):
        w = (4, 4) if op == "MatMul" else (4, 4, 1, 1)
        text = f"""(float[1, 4, 4, 4] x, float{list(w)} w, float{list(shape)} b) => (float[] y) {{
            t = {op}(x, w)  y = Add(t, b) }}"""
        model_agrees(text, fed(x=(1, 4, 4, 4), w=w, b=shape))

    def test_vectors_in_a_product(self):
        agrees("MatMul", normal(4), Fixed(normal(4, 4, 4)))
        agrees("MatMul", normal(4, 4, 4), Fixed(normal(4)))


class TestSignsAndLayouts:
    @pytest.mark.parametrize("mask", [(4, 1), (4, 4), (4, 1, 4), (2, 4, 4, 4)])
    def test_any_mask_and_a_negative_scale(self, mask):
        model_agrees(attention(mask=str(list(mask))[1:-1], factor=-3), fed(**QKV, m=mask))

    def test_a_negative_factor_does_not_pass_through_a_maximum(self):
        text = """(float[1, 2, 6] x) => (float[1, 2, ?] y) <float f = {-2}> {
            r = Relu(x)  s = Mul(r, f)  y = MaxPool<kernel_shape = [2]>(s) }"""
        model_agrees(text, fed(x=(1, 2, 6)))

    def test_crossed_bounds_of_clip(self):
        agrees("Clip", normal(9), Fixed(1.0), Fixed(-1.0), expected=[np.full(9, -1, np.float32)])


class TestWhatTheCallerSees:
    def test_fused_intermediates_are_outputs_too(self):
        model_agrees(layer_norm(outputs="float[] y, float[] unit, float[] centred"), fed(x=(4, 4), w=(4,)))
        model_agrees(attention(outputs="float[] y, float[] p, float[] s"), fed(**QKV, m=(2, 1, 1, 4)))

    def test_an_initializer_that_may_be_fed_is_not_folded(self):
        text = """(float[2] x, float[2] w = {1, 1}) => (float[2] y) { square = Mul(w, w)  y = Mul(x, square) }"""
        model_agrees(text, fed(x=(2,)), fed(x=(2,), w=(2,)), fed(x=(2,)))


class TestPrecision:
    @pytest.mark.parametrize("code, dtype", [(10, np.float16), (6, np.int32), (9, bool)])
    def test_a_lossy_cast_stays(self, code, dtype):
        model, x = (
            parse(f"(float[n] x) => (float[n] y) {{ t = Cast<to = {code}>(x)  y = Cast<to = 1>(t) }}"),
            normal(40),
        )
        for backend in BACKENDS:
            assert_same(session(model, backend).run(None, {"x": x * 9}), [(x * 9).astype(dtype).astype(x.dtype)], 0)

    def test_decompositions_do_not_overflow(self):
        x = [-200.0, 200.0]
        agrees("Softplus", x, expected=[[0.0, 200.0]])
        agrees("Mish", x, expected=[[0.0, 200.0]])
        agrees("Sigmoid", x, expected=[[0.0, 1.0]])
        agrees("LogSoftmax", x, expected=[[-400.0, 0.0]])
        agrees("ReduceLogSumExp", x, expected=[[200.0]])
        agrees("RMSNormalization", np.float16([-300, 300]), np.float16([1, 1]), expected=[np.float16([-1, 1])])

    def test_a_variance_does_not_cancel(self):
        x = np.float32([-1, 1] * 32)
        agrees("LayerNormalization", x + 10000, Fixed(np.ones_like(x)), epsilon=0.0, expected=[x])

    @pytest.mark.parametrize("shape, axis", [((2, 2**21), 1), ((2**21, 2), 0)])
    def test_a_long_sum_keeps_its_digits(self, shape, axis):
        x = np.full(shape, 0.1, np.float32)
        agrees("ReduceSum", x, Fixed([axis]), keepdims=0, expected=[np.full(2, 0.1 * 2**21, np.float32)])

    @pytest.mark.parametrize("position", [0, 17, 36])
    def test_a_maximum_keeps_nan(self, position):
        x = np.ones(37, np.float32)
        x[position] = NAN
        for op in ("ReduceMax", "ReduceMin"):
            agrees(op, x, expected=[[NAN]])
        for op, inputs in (("Max", (x, 0.0)), ("Min", (2.0, x)), ("Relu", (x,)), ("Clip", (x, Fixed(0.0), Fixed(2.0)))):
            agrees(op, *inputs, expected=[x])
        agrees("MaxPool", x[None, None], kernel_shape=[37], expected=[[[[NAN]]]])


class TestTiesAndPadding:
    def test_ties_round_to_even(self):
        x = [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5]
        agrees("Round", x, expected=[[-2.0, -2.0, -0.0, 0.0, 2.0, 2.0]])
        agrees("QuantizeLinear", x, Fixed(1.0), Fixed(np.int8(1)), expected=[np.int8([-1, -1, 1, 1, 3, 3])])

    def test_equal_values_go_to_the_first_index(self):
        x = np.float32([1, 3] * 20)
        agrees("ArgMax", x, expected=[[1]])
        agrees("TopK", x, Fixed([3]), outputs=2, expected=[[3.0] * 3, [1, 3, 5]])

    @pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
    def test_odd_padding(self, side):
        x, w = normal(1, 2, 7, 6), Fixed(normal(2, 2, 4, 3))
        for op in ("Conv", "ConvTranspose"):
            agrees(op, x, w, auto_pad=side, strides=[1, 2])
        agrees("MaxPool", x, kernel_shape=[4, 3], auto_pad=side, strides=[1, 2])

    @pytest.mark.parametrize("include", [0, 1])
    @pytest.mark.parametrize("ceil_mode", [0, 1])
    def test_padding_in_an_average(self, include, ceil_mode):
        options = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": ceil_mode}
        agrees("AveragePool", normal(1, 2, 6, 6), count_include_pad=include, **options)


class TestEmptyAndUnnamedSizes:
    def test_an_empty_sum_is_zero(self):
        empty, zeros = normal(3, 0), np.zeros((3, 1), np.float32)
        agrees("ReduceSum", empty, Fixed([1]), expected=[zeros])
        agrees("ReduceMax", empty, Fixed([1]), expected=[zeros - INF])
        agrees("MatMul", empty, normal(0, 1), expected=[zeros])
        agrees("Gemm", empty, normal(0, 1), [2.0], expected=[zeros + 2])

    def test_an_empty_slice_of_a_single_row(self):
        text = """(float[n, 1, 3] x, float[3, 2] w) => (float[n, 0, 2] y) <int64[1] one = {1}> {
            t = MatMul(x, w)  y = Slice(t, one, one, one) }"""
        model_agrees(text, fed(x=(4, 1, 3), w=(3, 2)))

    def test_a_real_zero_is_not_a_copy(self):
        text = """(float[n, m] x) => (float[?, ?, ?] y) <int64[1] a = {0}> { t = Transpose(x)  y = Unsqueeze(t, a) }"""
        model_agrees(text, fed(x=(3, 2)), fed(x=(3, 0)), fed(x=(0, 3)))
        agrees("Reshape", normal(0, 4), [4, 0], allowzero=1, expected=[normal(4, 0)])

    @pytest.mark.parametrize("size", ["?", "n"])
    def test_sizes_that_only_look_equal(self, size):
        text = f"(float[{size}] a, float[{size}] b) => (float[?] y) {{ y = Add(a, b) }}"
        model_agrees(text, *(fed(a=(a,), b=(b,)) for a, b in [(3, 3), (1, 3), (3, 1), (0, 1)]))


class TestControlFlow:
    def test_loop_outputs_do_not_share_a_buffer(self):
        text = """(int64 n, float[2] a, float[2] b) => (float[2] c, float[2] d, float[?, 2] all) {
            c, d, all = Loop(n, , a, b) <body = body (int64 i, bool go, float[2] p, float[2] q)
                => (bool on, float[2] r, float[2] s, float[2] t) {
                on = Identity(go)  r = Identity(q)  s = Add(p, q)  t = Identity(s) }> }"""
        model_agrees(text, *({"n": np.array(n)} | fed(a=(2,), b=(2,)) for n in (5, 1)))

    @pytest.mark.parametrize("condition", [0, 1])
    def test_branches_keep_their_own_constants(self, condition):
        branch = "g () => (float[2] out) <float[2] k = {{{0}, 7}}> {{ t = Mul(x, k)  out = Add(t, k) }}".format
        text = f"""(float[2] x) => (float[2] y) <bool c = {{{condition}}}> {{
            a = If(c) <then_branch = {branch(2)}, else_branch = {branch(3)}>
            b = If(c) <then_branch = {branch(4)}, else_branch = {branch(5)}>  y = Sub(a, b) }}"""
        model_agrees(text, fed(x=(2,)))


class TestIntegersAndMemory:
    @pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
    def test_the_lowest_integer_over_minus_one_wraps(self, dtype):
        a, b = dtype([np.iinfo(dtype).min, -7, 7]), dtype([-1, 2, -2])
        agrees("Div", a, b, expected=[dtype([a[0], -3, -3])])
        agrees("Mod", a, b, expected=[dtype([0, 1, -1])])
        agrees("Mod", a, b, fmod=1, expected=[dtype([0, -1, 1])])

    @pytest.mark.parametrize("backend", BACKENDS)
    @pytest.mark.parametrize("op", ["Div", "Mod"])
    def test_division_by_zero_is_an_error(self, op, backend):
        model, feeds = one_node(op, [4, 5], [2, 0])
        with pytest.raises(errors.InvalidArgument, match="'it' divides an integer by zero"):
            session(model, backend).run(None, feeds)

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_swapped_unaligned_and_strided_feeds(self, backend):
        x = normal(5, 7)
        ours = session(one_node("Neg", x)[0], backend)
        unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
        for feed in (x.astype(x.dtype.newbyteorder()), unaligned, np.asfortranarray(x), x[::-1].copy()[::-1]):
            assert_same(ours.run(None, {"x0": feed}), [-x], 0)
