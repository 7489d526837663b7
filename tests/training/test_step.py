"""The parts of a step."""

import inspect
import itertools

import numpy as np
import pytest

from ferrule.formats import read_model
from ferrule.graph import DType, TensorType, Value, dims
from ferrule.module import Interpreter, assign_slots
from ferrule.runtime import Runtime
from ferrule_ep_training import Settings
from ferrule_ep_training.models.weights import find_weights
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.step import worker
from ferrule_ep_training.step.batches import Order, micro_batches, worker_share
from ferrule_ep_training.step.dropout import dropout_keys, hash_dropouts, switch_dropouts
from training import tiny


def test_micro_batches_are_the_cheapest_cut(rng):
    def cost(lengths, ends):
        sizes = [(end - start, lengths[end - 1]) for start, end in itertools.pairwise([0, *ends])]
        return sum(n * size + 10 if n * size <= 60 or n == 1 else 10**6 for n, size in sizes)

    for _ in range(20):
        lengths = np.sort(rng.integers(1, 70, 8))
        every = [(*cuts, 8) for count in range(8) for cuts in itertools.combinations(range(1, 8), count)]
        found = [piece.stop for piece in micro_batches(lengths, 60, 10)]
        assert cost(lengths, found) == min(cost(lengths, ends) for ends in every)
    many = np.sort(rng.integers(1, 9, 3000))
    assert max(len(many[piece]) * many[piece].max() for piece in micro_batches(many, 100, 10)) <= 100
    assert all(len(set(many[piece])) == 1 for piece in micro_batches(many, 10**6, 10**6, may_pad=False))


def test_an_epoch_and_its_workers_see_each_sample_once(rng):
    order, lengths = Order(np.arange(50), 16, seed=3), rng.integers(1, 30, 50)
    epochs = [[order.batch(4 * epoch + n) for n in range(1, 5)] for epoch in range(2)]
    seen = [batch[worker_share(lengths[batch], rank, 3, 60, 10)] for batch in epochs[1] for rank in range(3)]
    assert sorted(np.concatenate(seen)) == list(range(50))
    assert not np.array_equal(epochs[0][0], epochs[1][0])


def test_dropout_masks_are_independent_and_ignore_padding(tmp_path):
    body = "r = Constant<value_float=0.25>() y = Dropout(x, r) z = Dropout(x, r)"
    path = tiny.save_model(tmp_path / "m.onnx", "(float[b,n,m] x) => (float[b,n,m] y, float[b,n,m] z)", body, {})
    graph = read_model(path).extract()
    switch_dropouts(graph, None, is_training=True)
    graph.inputs.append(Value("keys", TensorType(DType.UINT32, [2, graph.inputs[0].shape[0] + 1])))

    function = Runtime().compile(graph, lambda typed: hash_dropouts(typed, typed.inputs[1]))

    def run(step, samples, *shape):
        return function([np.ones((len(samples), *shape), np.float32), dropout_keys(0, step, np.array(samples), 2)])

    (y, z), (later, _) = run(1, range(8), 200, 200), run(2, range(8), 200, 200)
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3])
    assert y.mean() == pytest.approx(1, abs=0.005)
    for other in (z, later, *(np.roll(y, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(y.ravel(), other.ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(run(1, [5, 2], 7, 9)[0], y[[5, 2], :7, :9])


def gradients(job):
    one = job.worker()
    one.backward(job.examples(), job.order().batch(1), 1)
    return one.state.gradients.data, inspect.getclosurevars(one._passes._train).nonlocals["function"]._program


def arena_bytes(program):
    """At the sizes of its last run. The scratch memory is left out, since that goes by the CPU."""
    shapes, (variant, _) = list(program._bound.items())[-1]
    module = variant.entry.module
    sizes = Interpreter(module).bind([np.empty(*kind) for kind in shapes])
    (slots,) = assign_slots(module).sizes.values()
    return sum(max(dims.evaluate_shape(candidates, sizes)) for candidates in slots.values())


def test_recomputation_needs_less_memory(tmp_path):
    model, arenas, found = tiny.transformer(tmp_path / "model", layers=9), [], []
    for name in ("kept", "again"):
        flat, program = gradients(
            prepare(str(model), tiny.labelled(), None, tmp_path / name, Settings(recompute=name == "again"))
        )
        arenas.append(arena_bytes(program))
        found.append(flat)
    assert arenas[1] < 0.6 * arenas[0]
    np.testing.assert_allclose(*found, atol=1e-6)


def test_bfloat16_products_give_nearly_the_same_gradients(tmp_path, monkeypatch):
    job = prepare(str(tiny.transformer(tmp_path / "model")), tiny.labelled(), None, tmp_path / "job", Settings())
    exact = gradients(job)[0]
    monkeypatch.setattr(worker, "open_runtime", lambda settings: (Runtime(), True))  # The CPU computes them widened.
    assert 1e-4 < np.linalg.norm(gradients(job)[0] - exact) / np.linalg.norm(exact) < 2e-2


def test_tables_masks_and_statistics_are_not_weights(tmp_path, rng):
    body = """a = MatMul(x, w) b = Add(a, mask) c = BatchNormalization(b, scale, shift, mean, variance)
        angles = Mul(x, frequencies) d = Cos(angles) e = Mul(c, d) f = Mul(e, half) y = Add(f, table)"""
    tensors = {name: rng.normal(size=4) for name in ("scale", "shift", "mean", "variance", "frequencies")}
    tensors |= {"w": rng.normal(size=(4, 4)), "table": rng.normal(size=(4, 4)), "mask": np.triu(np.full((4, 4), -1e9))}
    path = tiny.save_model(tmp_path / "m.onnx", "(float[4,4] x) => (float[4,4] y)", body, tensors | {"half": 0.5})
    assert set(find_weights(read_model(path))) == {"w", "scale", "shift", "table"}
