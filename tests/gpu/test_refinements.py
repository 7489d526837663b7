"""Merged kernels, tensors kept in 16 bits, parallel scatters and scans, tensor cores and replayed steps."""

import os

import numpy as np
import pytest

from ferrule.errors import InvalidArgument
from gpu import models
from gpu.support import Pair, assert_close, executables, gpu_session
from native import floats, model, open_session


def launches(session):
    return sum(len(executable._frame.queued) for executable in executables(session))


def test_row_statistics_and_their_uses_are_one_kernel(provider, rng):
    text = """(float[b, s, n] x, float[b, s, n] d) => (float[] y, float[] mean, float16[] half) {
        total = ReduceSum(x, last) mean = Mul(total, tenth) centred = Sub(x, mean) both = Mul(centred, d)
        dot = ReduceSum(both, last) y = Mul(both, dot) half = Cast<to=10>(centred) }"""
    pair = Pair(model(text, last=[-1], tenth=np.float32(0.1)), provider)
    for shape in ((2, 3, 70), (1, 2, 0), (2, 1, 3)):
        pair.check(1e-3, x=floats(rng, *shape), d=floats(rng, *shape))
        assert launches(pair.gpu) == 1


def test_a_kernel_that_reads_another_elements_result_stays_apart(provider, rng):
    text = "(float[n, n] x) => (float[] y, float[] e) { e = Exp(x) t = Transpose(e) y = Add(e, t) }"
    pair = Pair(model(text), provider)
    pair.check(x=floats(rng, 40, 40))
    assert launches(pair.gpu) == 2


def test_a_float16_encoder_keeps_its_tensors_in_16_bits(provider):
    pair = Pair(models.encoder(1, 24, 2, 50, dtype=np.float16), provider)
    pair.check(4e-3, **models.tokens(2, 19, 50))
    (executable,) = executables(pair.gpu)
    assert launches(pair.gpu) == (12 if provider == "cuda" else 11)
    assert sum(x.nbytes for x in executable._frame._arena.values()) < 12 * 2 * (2 * 19 * 24)


def test_what_a_model_keeps_in_float32_stays_so(provider):
    text = """(float16[8, 8] h, float[8, 8] big) => (float[] y) {
        p = MatMul(h, h) wide = Cast<to=1>(p) sum = Add(wide, big) t = Transpose(sum) y = Add(t, sum) }"""
    (y,) = Pair(model(text), provider).check(0, h=np.ones((8, 8), "f2"), big=np.full((8, 8), 1e6, "f"))
    assert y[0, 0] == 2_000_016


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_updates_that_meet_keep_their_order_in_parallel(provider, rng, reduction):
    text = f"""(float[9, 5] x, int64[n, 1] rows, float[n, 5] new, int64[n, 5] places) => (float[] y, float[] z) {{
        y = ScatterND<reduction="{reduction}">(x, rows, new)
        z = ScatterElements<reduction="{reduction}">(x, places, new) }}"""
    pair = Pair(model(text), provider)
    for count in (3, 70):
        feed = {"x": floats(rng, 9, 5), "new": floats(rng, count, 5)}
        feed |= {"rows": rng.integers(-9, 9, (count, 1)), "places": rng.integers(-9, 9, (count, 5))}
        pair.check(0, **feed)
        assert ("scatter" in pair.kinds) == (count == 70)
    feed["rows"][66] = 9
    with pytest.raises(InvalidArgument, match="9"):
        pair.gpu.run(None, feed)


def test_running_totals_of_long_rows(provider, rng):
    text = """(float[2, n] x, int64[n, 3] i) => (float[] y, int64[] z) {
        y = CumSum(x, one) z = CumSum<exclusive=1, reverse=1>(i, zero) }"""
    pair = Pair(model(text, one=1, zero=0), provider)
    for length in (5, 256, 601):
        pair.check(x=floats(rng, 2, length), i=rng.integers(-9, 9, (length, 3)))
    assert pair.kinds == {"loop", "scan"}


def test_convolution_and_attention_on_tensor_cores(cuda, rng):
    text = """(float[1, 5, 9, 8] x, float[1, 4, 37, 20] q, float[1, 2, 37, 20] k) => (float[] y, float[] z) {
        y = Conv<pads=[1, 1, 1, 1]>(x, w) z = Attention<is_causal=1>(q, k, k) }"""
    pair = Pair(model(text, w=floats(rng, 67, 5, 3, 3)), cuda, use_tf32=True)
    pair.check(3e-3, x=floats(rng, 1, 5, 9, 8), q=floats(rng, 1, 4, 37, 20), k=floats(rng, 1, 2, 37, 20))
    if pair.gpu._engine.providers[0].provider.device.architecture >= 80:
        assert {"tiled, on tensor cores", "tiled attention, on tensor cores"} <= pair.kinds


def test_repeated_runs_are_replayed_and_follow_their_inputs(provider, rng):
    data = model("(float[n, n] x) => (float[n, n] y) { p = MatMul(x, x) y = Relu(p) }")
    session, oracle = gpu_session(data, provider), open_session(data)
    for size in [6] * 12 + [7] + [6] * 12:
        feed = {"x": floats(rng, size, size)}
        assert_close(session.run(None, feed), oracle.run(None, feed))
    assert not all(isinstance(x, int) for x in executables(session)[0]._frame.repeats.values())


@pytest.mark.parametrize("weights", ["float16", "int4"])
def test_decoding_gives_the_cpus_scores(provider, tmp_path, weights):
    from ferrule.generation import Generator

    models.language_folder(tmp_path, layers=1, width=32, weights=weights)

    def scores(providers):
        found = []

        def force(tokens, logits):
            found.append(logits.copy())
            return np.where(np.arange(len(logits)) == 7 * len(tokens) + 1, 0, -np.inf).astype(logits.dtype)

        Generator(tmp_path, providers=providers).generate(
            [[3, 4, 5, 6, 7], [9]], max_tokens=10, process_logits=force, end_tokens=[]
        )
        return np.array(found)

    options = {"use_tf32": False} if provider == "cuda" else {}
    assert_close([scores([(provider, options)])], [scores(["cpu"])], 5e-3 if weights == "float16" else 1e-4)


def random_rows(rng):
    """Elementwise work, sums along and across rows, turns and roundings, with many results."""
    shapes = {"x": ("b", "n", "n"), "y": ("b", "n", "n")}
    lines = []
    for name in (f"v{n}" for n in range(14)):
        a, b = (str(x) for x in rng.choice(list(shapes)[-5:], 2))
        shape = shapes[a]
        kind = rng.integers(9)
        if kind < 4:
            lines.append(f"{name} = {rng.choice(['Add', 'Sub', 'Mul', 'Max'])}({a}, {b})")
            shape = tuple(q if p == 1 else p for p, q in zip(shape, shapes[b], strict=True))
        elif kind < 6:
            axis = rng.integers(1, 3)
            lines.append(f"{name} = {rng.choice(['ReduceMean', 'ReduceMax'])}({a}, axis{axis})")
            shape = (*shape[:axis], 1, *shape[axis + 1 :])
        elif kind == 6:
            lines.append(f"{name} = Transpose<perm=[0, 2, 1]>({a})")
            shape = (shape[0], shape[2], shape[1])
        elif kind == 7:
            lines.append(f"{name} = {rng.choice(['Softmax', 'Tanh'])}({a})")
        else:
            lines.append(f"{name}h = Cast<to={rng.choice([10, 16])}>({a}) {name} = Cast<to=1>({name}h)")
        shapes[name] = shape
    outputs = ", ".join(sorted({"v13", *rng.choice(list(shapes)[2:], 4)}))
    return model(f"(float[b, n, n] x, float[b, n, n] y) => ({outputs}) {{ {' '.join(lines)} }}", axis1=[1], axis2=[2])


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("FERRULE_TEST_SEEDS", "0:4").split(":"))))
def test_merged_kernels_agree_with_single_ones(opencl, seed):
    rng = np.random.default_rng(seed)
    data = random_rows(rng)
    merged, single = gpu_session(data, opencl), gpu_session(data, opencl, level=0)
    for shape in ((2, 37, 37), (3, 1, 1)):
        feed = {"x": floats(rng, *shape), "y": floats(rng, *shape)}
        for got, wanted in zip(merged.run(None, feed), single.run(None, feed), strict=True):
            # The order of a sum may tip a rounding to 16 bits, in an odd element.
            assert got.shape == wanted.shape and np.isclose(got, wanted, 1e-4, 1e-5).mean() > 0.98
