import numpy as np
import pytest
import scipy.special

from ferrule.errors import InvalidArgument
from native import Pair, each_target, floats, model, open_session

TAILS = (0, 1, 3, 8, 17, 33, 97)

# Each function's exact value, and the absolute error that is allowed on top of four units in the last place.
FUNCTIONS = {
    "Exp": (np.exp, 2e-45),
    "Log": (np.log, 0),
    "Log1p": (np.log1p, 2e-45),
    "Expm1": (np.expm1, 2e-45),
    "Tanh": (np.tanh, 2e-45),
    "Erf": (scipy.special.erf, 2e-45),
    "Sigmoid": (scipy.special.expit, 2e-38),
    "Gelu": (lambda x: x * scipy.special.ndtr(x), 4e-7),
    "Sin": (np.sin, 2e-45),
    "Cos": (np.cos, 0),
    "Round": (np.rint, 0),
}


@each_target
@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_are_accurate_over_all_floats(target, op, rng):
    special = [0, -0.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -87.4, -103.9, 1, -1, 0.625, 1e-42, 0.5, 2.5]
    anywhere = rng.integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    x = np.concatenate([np.float32(special), anywhere, floats(rng, 50_000) * 3, floats(rng, 5_001) * 50])
    x = np.append(x, np.float32(np.arange(0, 30_000, 7) * np.pi / 2))  # Where sines and cosines cancel.
    session = open_session(model(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}", opset=29), target=target)
    exact, floor = FUNCTIONS[op]
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=4 * 2.0**-23, atol=floor)


@each_target
@pytest.mark.parametrize(
    "call", ["Softmax(x)", "LogSoftmax(x)", "LayerNormalization(x, w, w)", "RMSNormalization(x, w)"]
)
def test_rows_are_right_at_every_tail(target, call, rng):
    pair = Pair(model(f"(float[m, n] x, float[n] w) => (y) {{ r = {call} y = Mul(r, w) }}"), target)
    for n in (*TAILS, 20_011):
        pair.check(x=floats(rng, 3, n) * 3 - 20, w=floats(rng, n))  # A tail of zeros would win the maximum.
    assert len(pair.kernels()) == 1


@each_target
@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd"])
@pytest.mark.parametrize("axes", [[0], [2], [0, 2], [0, 1, 2]])
def test_reductions(target, op, axes, rng):
    pair = Pair(model(f"(float[a, b, c] x) => (y) {{ e = Abs(x) y = {op}(e, axes) }}", axes=axes), target)
    for n in TAILS:
        x = 1 + floats(rng, n % 5, 3, n) / 100
        pair.check(x=x)
        x.flat[-1:] = np.nan
        pair.check(x=x)
    assert pair.kernels() == [op]


def test_a_long_sum_does_not_stall():
    session = open_session(model("(float[n] x) => (y) { y = ReduceSum(x) }"))
    np.testing.assert_allclose(session.run(None, {"x": np.full(20_000_000, 0.1, np.float32)})[0], 2e6, rtol=1e-7)


@each_target
@pytest.mark.parametrize("attributes", ["axis=0", "axis=1", "axis=1, select_last_index=1"])
def test_arg_max_breaks_ties_as_asked(target, attributes, rng):
    pair = Pair(model(f"(float[m, n] x) => (y) {{ y = ArgMax<{attributes}>(x) }}"), target)
    for n in TAILS[1:]:
        pair.check(x=rng.choice(np.float32([-2, -1, np.nan]), (19, n), p=[0.5, 0.48, 0.02]))


@each_target
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_integer_division_never_traps(target, dtype):
    text = f"({dtype}[n] a, {dtype}[n] b) => (q, r, t) {{ q = Div(a, b) r = Mod(a, b) t = Mod<fmod=1>(a, b) }}"
    pair, limits = Pair(model(text), target), np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, -1, 1, 7, -7, 3]).astype(dtype)
    a, b = (x.ravel() for x in np.meshgrid(edges, edges[edges != 0]))
    pair.check(a=a, b=b)
    with pytest.raises(InvalidArgument, match="divides an integer by zero"):
        pair.native.run(None, {"a": a, "b": np.where(np.arange(len(b)) == 5, 0, b).astype(dtype)})
    pair.check(a=a, b=b)


@each_target
@pytest.mark.parametrize("op", ["Gather<axis=0>", "Gather<axis=1>", "GatherElements<axis=1>"])
@pytest.mark.parametrize("size", ["n", "1"])
def test_indices_are_checked(target, op, size, rng):
    n, shape = 1 if size == "1" else 5, f"2, {size}" if "1" in op else f"{size}, 2"
    pair = Pair(model(f"(float[{shape}] x, int64[2, k] i) => (y) {{ y = {op}(x, i) }}"), target)
    x, i = floats(rng, *((2, n) if "1" in op else (n, 2))), rng.integers(-n, n, (2, 37))
    pair.check(x=x, i=i)
    for bad in (n, -n - 1, 2**62, -(2**63)):
        i[1, 11] = bad
        with pytest.raises(InvalidArgument, match=rf"'i' holds the index {bad} at \[1, 11\].* size {n}\b"):
            pair.native.run(None, {"x": x, "i": i})


@each_target
@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatters_apply_repeated_indices_in_order(target, reduction, rng):
    text = f"""(float[5, n] x, int64[k, 1] i, int64[k, n] j, float[k, n] u) => (y, z) {{
        r = Neg(x) y = ScatterND<reduction="{reduction}">(r, i, u)
        z = ScatterElements<reduction="{reduction}">(x, j, u) }}"""
    pair = Pair(model(text), target)
    for k, n in [(0, 3), (9, 1), (23, 37)]:
        pair.check(
            x=floats(rng, 5, n), i=rng.integers(-5, 5, (k, 1)), j=rng.integers(0, 5, (k, n)), u=floats(rng, k, n)
        )


@each_target
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("dtype", ["float", "uint8"])
def test_padding(target, mode, dtype, rng):
    kind = "float32" if dtype == "float" else dtype
    text = f'({dtype}[m, n] x) => (y) {{ y = Pad<mode="{mode}">(x, pads, fill) }}'
    pair = Pair(model(text, pads=[-1, 9, 2, 3], fill=np.array(7, kind)), target)
    for n in TAILS[1:]:
        pair.check(x=rng.integers(0, 99, (4, n)).astype(kind))


@pytest.mark.parametrize("attributes", ["exclusive=0", "exclusive=1", "reverse=1", "exclusive=1, reverse=1"])
@pytest.mark.parametrize("axis", [0, 1])
def test_running_totals(attributes, axis, rng):
    pair = Pair(model(f"(float[m, n] x) => (y) {{ y = CumSum<{attributes}>(x, axis) }}", axis=axis))
    for n in TAILS:
        pair.check(x=floats(rng, 5, n))


def test_views_cost_no_kernel(rng):
    text = """(float[b, 6, n] x) => (y) {
        t = Transpose<perm=[2, 0, 1]>(x) s = Slice(t, start, end, axes, step) u = Unsqueeze(s, axes)
        e = Expand(u, shape) y = Exp(e) }"""
    pair = Pair(model(text, start=[-1], end=[-99], axes=[2], step=[-2], shape=[1, 1, 3, 1]))
    for n in TAILS:
        pair.check(x=floats(rng, 2, 6, n))
    assert pair.kernels() == ["Exp"]


@each_target
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(1, 1, 1), (5, 13, 19)])
@pytest.mark.parametrize(
    ("op", "gates"), [("LSTM<", 4), ("GRU<", 3), ("GRU<linear_before_reset=1, clip=0.9, ", 3), ("RNN<", 1)]
)
def test_recurrent_layers(target, op, gates, steps, batch, hidden, rng):
    text = f"""(float[s, b, 3] x, int32[b] lengths) => (y, h) {{
        y, h = {op}hidden_size={hidden}, direction="bidirectional">(x, w, r, bias, lengths) }}"""
    shapes = {"w": (gates * hidden, 3), "r": (gates * hidden, hidden), "bias": (2 * gates * hidden,)}
    pair = Pair(model(text, **{name: floats(rng, 2, *shape) / 3 for name, shape in shapes.items()}), target)
    pair.check(x=floats(rng, steps, batch, 3), lengths=rng.integers(1, steps + 1, batch, np.int32))
    assert f"{op.partition('<')[0]}Scan" in pair.kernels()


@pytest.mark.parametrize("bias", ["bias", '""'])
@pytest.mark.parametrize(
    ("node", "gates", "is_product"),
    [
        ("y, h, c = LSTM<{}>({}, c0)", 4, True),
        ("y, h, c = LSTM<input_forget=1, {}>({}, c0)", 4, False),
        ("y, h = GRU<linear_before_reset=1, {}>({}) c = Identity(c0)", 3, True),
        ("y, h = GRU<{}>({}) c = Identity(c0)", 3, False),
    ],
)
def test_one_recurrent_step_is_a_plain_product(node, gates, is_product, bias, rng):
    node = node.format('hidden_size=19, direction="bidirectional"', f'x, w, r, {bias}, "", h0')
    text = f"(float[1, b, 3] x, float[2, b, 19] h0, float[2, b, 19] c0) => (y, h, c) {{ {node} }}"
    shapes = {"w": (gates * 19, 3), "r": (gates * 19, 19), "bias": (2 * gates * 19,)}
    pair = Pair(model(text, **{name: floats(rng, 2, *shape) / 3 for name, shape in shapes.items()}))
    for batch in (1, 7, 0):
        pair.check(x=floats(rng, 1, batch, 3), h0=floats(rng, 2, batch, 19), c0=floats(rng, 2, batch, 19))
    assert any(op.endswith("Scan") for op in pair.kernels()) != is_product


@each_target
@pytest.mark.parametrize("attributes", ["axis=0", "axis=1", "axis=1, largest=0"])
def test_top_k_breaks_ties_by_position(target, attributes, rng):
    pair = Pair(model(f"(float[m, n] x, int64[1] k) => (y, i) {{ y, i = TopK<{attributes}>(x, k) }}"), target)
    for n, k in [(0, 0), (1, 1), (9, 0), (17, 17), (97, 8)]:
        pair.check(x=rng.choice(np.float32([-np.inf, -1, -0.0, 0, 2, np.nan]), (n, n)), k=np.array([k]))
    assert pair.kernels() == ["TopK"]


@each_target
def test_transposed_copies_at_every_edge(target, rng):
    pair = Pair(model("(int32[a, 2, b] x) => (y) { y = Transpose(x) }"), target)
    for a, b in [(0, 3), (1, 1), (8, 8), (7, 17), (129, 137), (263, 24)]:
        pair.check(x=rng.integers(0, 2**31, (a, 2, b), np.int32))


def test_a_transposed_left_factor_with_long_rows(rng):
    pair = Pair(model("(float[k, 131] a, float[k, 129] b) => (y) { y = Gemm<transA=1>(a, b) }"), "avx512-split")
    pair.check(a=floats(rng, 43, 131), b=floats(rng, 43, 129))
    assert pair.kernels() == ["MatMul", "MatMul"]  # The first turns the factor.


def test_a_short_stft_of_a_flat_signal_has_a_phase_in_every_bin():
    """Vocoders compute Atan(imaginary / real), and one 0 / 0 makes all of their audio NaN."""
    window = np.float32(np.hanning(21)[:20])
    signal = np.repeat(np.linspace(0.01, 0.1, 200, dtype="f4"), 20)
    pair = Pair(model("(float[1, n] x) => (y) { y = STFT(x, step, w) }", step=np.int64(20), w=window))
    (y,) = pair.check(x=signal[None])
    expected = np.fft.rfft(signal.reshape(-1, 20).astype("f8") * window)
    np.testing.assert_allclose(y[0, ..., 0] + 1j * y[0, ..., 1], expected, rtol=1e-5, atol=1e-15)
    assert y.any(-1).all() and pair.kernels()


@each_target
def test_exp_of_doubles_is_accurate(target, rng):
    special = [0, -0.0, np.inf, -np.inf, np.nan, 709.78, 709.79, -708.4, -745.1, -745.2, 1e308, -1e308, 1e-310]
    x = np.concatenate([special, rng.uniform(-750, 715, 50_000), rng.standard_normal(50_000)])
    (y,) = open_session(model("(double[n] x) => (double[n] y) { y = Exp(x) }"), target=target).run(None, {"x": x})
    with np.errstate(all="ignore"):
        expected = np.exp(x.astype(np.longdouble)).astype(np.float64)
    np.testing.assert_allclose(y, expected, rtol=2.0**-52, atol=5e-324)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("exponent", [0, 1, 3, 10, 77, [[2], [2]]], ids=str)
def test_fixed_powers_of_integers_wrap_around(dtype, exponent, rng):
    pair = Pair(model(f"({dtype}[n] x) => (y) {{ y = Pow(x, e) }}", e=exponent))
    for n in TAILS:
        pair.check(x=rng.integers(-50, 50, n, dtype))
    pair.kernels()


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("shape", ["9, 20, 17", "n, a, b"])
@pytest.mark.parametrize("perms", [("0, 2, 1", "0, 1, 2"), ("2, 1, 0", "0, 2, 1"), ("0, 1, 2", "2, 1, 0")], ids=str)
def test_rows_are_scattered_between_any_layouts(reduction, shape, perms, rng):
    text = f"""(float[?, ?, ?] x, float[?, ?, ?] u, int64[?, 1] i, float[{shape}] like) => (y, z) {{
        updates = Transpose <perm = [{perms[0]}]> (u)  data = Transpose <perm = [{perms[1]}]> (x)
        size = Shape(like)  column = Unsqueeze(i, one)  spread = Expand(column, size)
        a = ScatterElements <reduction = "{reduction}"> (data, spread, updates)  y = Neg(a)
        b = ScatterND <reduction = "{reduction}"> (data, i, updates)  z = Neg(b) }}"""
    like = floats(rng, 9, 20, 17)
    u, x = (v.transpose(np.int64(perm.split(","))).copy() for v, perm in zip((like, like[:5] * 3), perms, strict=True))
    pair = Pair(model(text, one=[1]))
    pair.check(x=x, u=u, i=rng.integers(-5, 5, (9, 1)), like=like)
    with pytest.raises(InvalidArgument, match="index 5"):
        pair.native.run(None, {"x": x, "u": u, "i": np.full((9, 1), 5), "like": like})


def test_gathers_on_two_axes_are_one_pass_that_checks_both(rng):
    pair = Pair(
        model("(float[5, 6, n] x, int64[a] i, int64[b] j) => (y) { r = Gather(x, i) y = Gather<axis=1>(r, j) }")
    )
    x = floats(rng, 5, 6, 19)
    pair.check(x=x, i=np.array([4, -1, 0]), j=np.array([2, -6]))
    assert pair.kernels() == ["Gather"]
    with pytest.raises(InvalidArgument, match="'i' holds the index 5"):
        pair.native.run(None, {"x": x, "i": np.array([0, 5]), "j": np.array([1])})


@each_target
@pytest.mark.parametrize(("kind", "dtype"), [("uint8", np.uint8), ("int16", np.int16)])
def test_narrow_numbers_are_padded_with_the_fed_value(target, kind, dtype, rng):
    text = f"({kind}[a, b] x, {kind} fill) => (y) {{ y = Pad(x, pads, fill) }}"
    pair = Pair(model(text, pads=np.array([1, 2, 0, 3])), target)
    for shape in [(0, 0), (1, 1), (3, 70)]:
        pair.check(x=rng.integers(0, 100, shape).astype(dtype), fill=np.array(7, dtype))
