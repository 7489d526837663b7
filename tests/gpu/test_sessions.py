"""What both providers do around their kernels: memory, binding, capture, profiles and fallback."""

import gc
import json
import sys

import numpy as np
import pytest

import ferrule
from ferrule.errors import FallbackWarning, InvalidArgument
from gpu import models
from gpu.support import Pair, assert_close, executables, gpu_session
from native import floats, model, open_session

SCALE = model("(float[n, 3] x) => (float[n, 3] y) { t = Add(x, x) y = CumSum(t, axis) }", axis=0)


def pool_of(session):
    return session._engine.providers[0].provider.device.pool


def graph_id(number):
    options = ferrule.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(number))
    return options


@pytest.fixture(scope="module")
def encoder():
    return models.encoder(layers=2, width=24, heads=2, vocabulary=50)


def test_new_shapes_compile_nothing_and_match_the_cpu(provider, encoder):
    pair = Pair(encoder, provider)
    for shape in ((1, 3), (3, 37), (2, 9)):
        pair.check(**models.tokens(*shape, 50))
    assert pair.gpu.compilations == 1 and len(executables(pair.gpu)) == 1


def test_captured_graphs_replay_new_values_and_report_errors(provider, encoder):
    session, cpu = gpu_session(encoder, provider, capture=True), open_session(encoder)
    for seed in range(3):
        for number, shape in ((1, (1, 3)), (2, (2, 9))):
            feed = models.tokens(*shape, 50, seed)
            assert_close(session.run(None, feed, graph_id(number)), cpu.run(None, feed))
    with pytest.raises(InvalidArgument, match=r"'input_ids' holds the index 5\d at \[\d, \d\]"):
        session.run(None, feed | {"input_ids": feed["input_ids"] % 10 + 50}, graph_id(2))
    assert_close(session.run(None, feed, graph_id(2)), cpu.run(None, feed))


def test_a_replay_follows_tensors_that_settle_and_then_move(provider, rng):
    session, cpu = gpu_session(SCALE, provider, capture=True), open_session(SCALE)
    binding, pairs = session.io_binding(), []
    for _ in range(2):
        pairs.append([ferrule.OrtValue.ortvalue_from_shape_and_type((5, 3), "f", provider) for _ in range(2)])
    for x, y in [pairs[0]] * 6 + [pairs[1], pairs[0]] + [pairs[1]] * 6 + [pairs[1][:1] * 2] * 6:
        x.update_inplace(numbers := floats(rng, 5, 3))
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
        assert_close([y.numpy()], cpu.run(None, {"x": numbers}))


def test_the_profile_times_each_kernel(provider, encoder, tmp_path):
    session = gpu_session(encoder, provider, profile=tmp_path / "profile")
    feed = models.tokens(2, 9, 50)
    assert_close(session.run(None, feed), open_session(encoder).run(None, feed))
    with open(session.end_profiling()) as file:
        text = json.dumps([event for event in json.load(file) if event["dur"] > 0])
    assert "tiled attention" in text and "LayerNormalization" in text


@pytest.mark.parametrize("capture", [False, True])
def test_memory_does_not_grow(provider, monkeypatch, capture):
    monkeypatch.setenv("FERRULE_DEBUG", "")
    session, x = gpu_session(SCALE, provider, capture=capture), np.ones((5, 3), "f")

    def after(runs):
        for _ in range(runs):
            session.run(None, {"x": x})
        gc.collect()
        return pool_of(session).reserved, sys.getallocatedblocks()

    (device, host), (device_later, host_later) = after(100), after(10_000 if provider == "opencl" else 2000)
    assert device_later == device and host_later - host < 500


def test_an_output_may_be_bound_to_an_input(provider, rng):
    update = model("""(float[4, 3] cache, int64[1, 1] at, float[1, 3] row) => (float[4, 3] y) {
        y = ScatterND(cache, at, row) }""")
    turn = model("(float[3, 3] cache) => (float[3, 3] y) { y = Transpose(cache) }")
    for data, feed in (
        (update, {"cache": floats(rng, 4, 3), "at": np.array([[2]]), "row": floats(rng, 1, 3)}),
        (turn, {"cache": floats(rng, 3, 3)}),
    ):
        session = gpu_session(data, provider)
        binding = session.io_binding()
        values = {name: ferrule.OrtValue.ortvalue_from_numpy(x, provider) for name, x in feed.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output("y", values["cache"])
        session.run_with_iobinding(binding)
        assert_close([values["cache"].numpy()], open_session(data).run(None, feed))


def test_other_operators_fall_back_with_a_warning(provider, rng):
    data = model("(float[3, 3] x) => (float y) { t = Add(x, x) d = Det(t) y = Neg(d) }")
    with pytest.warns(FallbackWarning, match="Det"):
        session = ferrule.InferenceSession(data, providers=[provider])
    x = floats(rng, 3, 3)
    assert_close(session.run(None, {"x": x}), [np.asarray(-np.linalg.det(2 * x))])


def test_a_long_sum_is_accurate_and_shared_between_groups(provider):
    session = gpu_session(model("(float[512, 1031] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"), provider)
    (y,) = session.run(None, {"x": np.full((512, 1031), 0.1, "f")})
    assert y == pytest.approx(51.2 * 1031, rel=1e-6) and len(executables(session)[0].kernels()) == 2


def test_a_tensor_that_no_allocation_holds_is_an_error(provider):
    session = gpu_session(model("(float[n, 1] a, float[1, m] b) => (float[n, m] y) { y = Add(a, b) }"), provider)
    with pytest.raises(ferrule.errors.Fail, match=r"allocates at most .* smaller batch"):
        session.run(None, {"a": np.ones((1 << 20, 1), "f"), "b": np.ones((1, 1 << 20), "f")})
    assert session.run(None, {"a": np.ones((1, 1), "f"), "b": np.ones((1, 1), "f")})[0] == 2
