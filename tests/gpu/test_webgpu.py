"""What WGSL lacks, and what WebGPU refuses. The kernels' own tests run on this provider too."""

import itertools

import numpy as np
import pytest
import scipy.special

import ferrule
from ferrule.errors import EPFail, FallbackWarning
from gpu.support import Pair, gpu_session
from native import floats, model

pytestmark = pytest.mark.usefixtures("webgpu")

DOUBLE = model("(float[n] x) => (float[n] y) { y = Add(x, x) }")


def each_of(signature, lines):
    outputs = ", ".join(f"y{n}" for n in range(len(lines)))
    return model(f"({signature}) => ({outputs}) {{ {' '.join(f'y{n} = {line}' for n, line in enumerate(lines))} }}")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_of_every_width(dtype, rng):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min + 1, limits.max, limits.max // 2 + 1, 1, 3], dtype)
    drawn = rng.integers(limits.min + 1, limits.max, 40, dtype) >> rng.integers(0, limits.bits, 40, dtype)
    numbers = np.concatenate([edges, drawn[drawn != 0]])
    a, b = np.array(list(itertools.product(numbers, numbers)), dtype).T[:, 1:]
    lines = [f"{op}(a, b)" for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Less", "Equal", "BitwiseXor")]
    lines += ["Abs(a)", "ReduceSum(a)", *(f"Cast<to = {code}>(a)" for code in (1, 3, 7, 9, 12))]
    if limits.min == 0:
        lines += [f'BitShift<direction = "{side}">(a, places)' for side in ("LEFT", "RIGHT")]
    pair = Pair(each_of(f"{dtype}[n] a, {dtype}[n] b, {dtype}[n] places", lines), "webgpu")
    pair.check(0, a=a.copy(), b=b.copy(), places=b % limits.bits)


def test_sizes_that_become_elements_have_64_bits():
    text = """(float[n] x) => (y, z) {
        s = Shape(x) y = Mul(s, big) n = Squeeze(y) r = Range(zero, n, big) z = Cast<to = 1>(r) }"""
    Pair(model(text, big=10**9, zero=0), "webgpu").check(0, x=np.ones(9, "f"))


def test_casts_of_floats_are_exact():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.sort(every[np.isfinite(every)]).astype("f")
    x = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, np.float32([65520, -1e9, 3e18, -3e18])])
    data = each_of("float[n] x, float16[m] h", ["Cast<to = 10>(x)", "Cast<to = 7>(x)", "Cast<to = 1>(h)"])
    with np.errstate(all="ignore"):
        Pair(data, "webgpu").check(0, x=x, h=every)


def test_functions_keep_their_relative_error(rng):
    oracles = {
        "Sin": np.sin, "Cos": np.cos, "Log": np.log, "Tanh": np.tanh, "Erf": scipy.special.erf, "Atan": np.arctan,
        "Asin": np.arcsin, "Acos": np.arccos,
    }  # fmt: skip
    x = rng.choice([-1, 1], 6000) * 10 ** np.concatenate([rng.uniform(-30, 38, 3000), rng.uniform(-2, 1, 3000)])
    x = np.float32([*x, 0, 1, -1, np.pi, np.inf, -np.inf, np.nan])
    lines = [*(f"{op}(x)" for op in oracles), "Mod<fmod = 1>(x, y)"]
    y = rng.permutation(x)
    *results, rest = gpu_session(each_of("float[n] x, float[n] y", lines), "webgpu").run(None, {"x": x, "y": y})
    with np.errstate(all="ignore"):
        for (op, oracle), result in zip(oracles.items(), results, strict=True):
            np.testing.assert_allclose(result, oracle(x.astype("d")), rtol=1e-6, err_msg=op)
        np.testing.assert_array_equal(rest, np.fmod(x, y))


def test_copies_of_parts_of_words_leave_their_neighbours():
    device = gpu_session(DOUBLE, "webgpu")._engine.providers[0].provider.device
    whole = device.upload(np.arange(11, dtype=np.uint8))
    device.write(device.view(whole, 1, (2,)), np.uint8([70, 80]))
    device.write(device.view(whole, 7, (3,)), device.view(whole, 2, (3,)))
    assert device.download(whole).tolist() == [0, 70, 80, 3, 4, 5, 6, 80, 3, 4, 10]
    assert device.download(device.view(whole, 7, (2,))).tolist() == [80, 3]


def test_more_groups_than_a_dispatch_has_in_a_row(monkeypatch, rng):
    pair = Pair(DOUBLE, "webgpu")
    monkeypatch.setattr(pair.gpu._engine.providers[0].provider.device.context, "most_groups", 3)
    pair.check(0, x=floats(rng, 256 * 6 + 1))


def test_fusion_gives_way_to_the_limit_on_buffers(rng):
    names = [f"x{n}" for n in range(45)]
    nodes = " ".join(f"m{n} = Max({', '.join(names[9 * n : 9 * n + 9])})" for n in range(5))
    text = f"({', '.join(f'float[3] {x}' for x in names)}) => (float[3] y) {{ {nodes} y = Sum(m0, m1, m2, m3, m4) }}"
    Pair(model(text), "webgpu").check(**{name: floats(rng, 3) for name in names})


def test_float64_and_tensors_that_no_buffer_holds_fall_back(monkeypatch):
    from ferrule_ep_webgpu.discovery import choose

    monkeypatch.setattr(choose(0, ""), "largest_buffer", 1000)
    for declared, reason in (("double[3]", "no float64"), ("float[300]", "largest buffer")):
        with pytest.warns(FallbackWarning, match=reason):
            ferrule.InferenceSession(model(f"({declared} x) => (y) {{ y = Neg(x) }}"), providers=["webgpu"])


def test_a_long_loop_is_right_or_refused():
    """Mesa's software drivers end a work-item's loops after 65,535 turns."""
    session = gpu_session(model("(int32[n] x) => (int32[n] y) { y = CumSum(x, axis) }", axis=0), "webgpu")
    try:
        assert session.run(None, {"x": np.ones(70_000, np.int32)})[0][-1] == 70_000
    except EPFail as error:
        assert "ended a loop early" in str(error)
    assert session.run(None, {"x": np.ones(60_000, np.int32)})[0][-1] == 60_000


def test_an_adapter_is_chosen_by_name_or_index():
    with pytest.raises(EPFail, match=r"no WebGPU adapter has the index 99\. The adapters are 0: "):
        gpu_session(DOUBLE, "webgpu", device_id=99)
    with pytest.warns(FallbackWarning, match="a name with 'abacus'"):
        ferrule.InferenceSession(DOUBLE, providers=[("webgpu", {"device": "abacus"})])
