"""Random tensors in generated code."""

import numpy as np
import pytest
import scipy.stats

import ferrule
from ferrule import seeds
from native import Pair, each_target, model, open_session

SIGNIFICANCE = 1e-4
LIKE = {"x": np.zeros((100, 201), "float32")}


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setattr(seeds, "_process_seed", None)
    ferrule.set_seed(5)


@pytest.mark.parametrize(("code", "name"), [(1, "float"), (11, "double")])
@pytest.mark.parametrize(
    ("op", "attributes", "distribution"),
    [
        ("RandomUniformLike", "low=-1.0, high=3.0", scipy.stats.uniform(-1, 4)),
        ("RandomNormalLike", "mean=2.0, scale=0.5", scipy.stats.norm(2, 0.5)),
    ],
)
def test_draws_follow_their_distribution_and_are_independent(code, name, op, attributes, distribution):
    call = f"{op}<dtype={code}, {attributes}>(x)"
    pair = Pair(model(f"(float[a, b] x) => ({name}[a, b] y, {name}[a, b] z) {{ y = {call} z = {call} }}"))
    y, z = (draw.ravel() for draw in pair.native.run(None, LIKE))
    later = pair.native.run(None, LIKE)[0].ravel()
    assert scipy.stats.kstest(y, distribution.cdf).pvalue > SIGNIFICANCE
    for other in (z, later, np.roll(y, 1), np.roll(y, 201)):
        assert scipy.stats.pearsonr(y, other).pvalue > SIGNIFICANCE
    assert "RandomKey" in pair.kernels()


@each_target
def test_a_draw_fuses_and_depends_only_on_the_seed_and_the_position(target):
    data = model("(float[n] x) => (float[n] y) { r = RandomUniformLike(x) y = Add(r, x) }")
    (whole,) = open_session(data, threads=1).run(None, {"x": np.zeros(20000, "float32")})
    for n in (0, 1, 17, 20000):
        pair = Pair(data, target)
        np.testing.assert_array_equal(pair.native.run(None, {"x": np.zeros(n, "float32")})[0], whole[:n])
    assert pair.kernels() == ["RandomKey", "Add"]
    ferrule.set_seed(6)
    assert open_session(data).run(None, {"x": np.zeros(1, "float32")})[0] != whole[0]


def test_each_turn_of_a_loop_draws_anew():
    turn = "(int64 i, bool c) => (bool d, float16[8] r) { d = Identity(c) r = RandomNormal<shape=[8], dtype=10>() }"
    pair = Pair(model(f'(int64 n) => (float16[n, 8] y) {{ y = Loop(n, "") <body = turn {turn}> }}'))
    (y,) = pair.native.run(None, {"n": np.array(20)})
    assert len(np.unique(y, axis=0)) == 20
    assert "RandomKey" in pair.kernels()


def test_a_node_with_its_own_seed_keeps_its_stream():
    pair = Pair(model("(float[a, b] x) => (float[a, b] y) { y = RandomNormalLike<seed=3.0>(x) }"))
    for _ in range(2):
        pair.check(0, **LIKE)
