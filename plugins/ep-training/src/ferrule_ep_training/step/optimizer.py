"""Optimizers as graphs over a shard of the flat state, and the schedule of their learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ferrule.graph import Builder, DType, Graph, TensorType, Value, dims
from ferrule.ops import full
from ferrule.providers import move
from ferrule.runtime import Function, Runtime
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.state import ROW, Bucket, TrainingState

BETAS = (0.9, 0.999)
EPSILON = 1e-8
MOMENTUM = 0.9
_TINY = 1e-30  # A moment that only decays would reach the subnormal numbers, on which CPUs are slow.


def learning_rate(peak: float, step: int, steps: int, warmup: float, schedule: str) -> float:
    """For `step`, which counts from 1. No step has a rate of zero."""
    rising = math.ceil(warmup * steps)
    if step <= rising:
        return peak * step / rising
    done = (step - rising - 1) / (steps - rising)
    return peak * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[schedule]


def _flushed(g: Builder, x: Value) -> Value:
    return g.Where(g.Less(g.Abs(x), _TINY), 0, x)


def _adamw(g: Builder, gradient: Value, state: Sequence[Value], numbers: Sequence[Value]) -> list[Value]:
    weight, mean, square = state
    scale, keep, rate, root_correction = numbers
    mean = _flushed(g, mean * BETAS[0] + gradient * (scale * (1 - BETAS[0])))
    square = _flushed(g, square * BETAS[1] + gradient * gradient * (scale * scale * (1 - BETAS[1])))
    return [weight * keep - rate * mean / (g.Sqrt(square) * root_correction + EPSILON), mean, square]


def _sgd(g: Builder, gradient: Value, state: Sequence[Value], numbers: Sequence[Value]) -> list[Value]:
    weight, velocity = state
    scale, keep, rate, _ = numbers
    velocity = _flushed(g, velocity * MOMENTUM + gradient * scale)
    return [weight * keep - rate * velocity, velocity]


# The update, and how many moments it keeps for each parameter.
OPTIMIZERS = {"adamw": (_adamw, 2), "sgd": (_sgd, 1)}


def _compile(runtime: Runtime, types: Sequence[TensorType], build: Callable[..., list[Value]]) -> Function:
    graph = Graph("optimizer", [Value(f"x{n}", found) for n, found in enumerate(types)])
    with Builder(graph) as g:
        graph.set_outputs(build(g, *graph.inputs))
    graph.nodes = g.nodes
    return runtime.compile(graph)


def _runs(bucket: Bucket, rank: int, settings: Settings, head: Collection[str]) -> list[tuple[int, int, float, float]]:
    """The stretches of this worker's part that have one weight decay, and one factor on the learning rate."""
    factor = 1.0
    if settings.head_learning_rate is not None and settings.learning_rate:
        factor = settings.head_learning_rate / settings.learning_rate
    changes: list[tuple[int, tuple[float, float]]] = []
    for name, start in bucket.layout.starts.items():
        kind = (settings.weight_decay if name in bucket.layout.decayed else 0, factor if name in head else 1)
        if not changes or changes[-1][1] != kind:
            changes.append((min(max(start - rank * bucket.part, 0), bucket.part), kind))
    ends = [*(start for start, _ in changes[1:]), bucket.part]
    return [(start, end, *kind) for (start, kind), end in zip(changes, ends, strict=True) if start < end]


class Optimizer:
    """Weight decay is decoupled in both: it shrinks the weights, and does not enter the moments.

    A head with a rate of its own still shrinks at the body's.
    """

    def __init__(self, runtime: Runtime, state: TrainingState, settings: Settings, head: Collection[str]) -> None:
        self._state = state
        self._name = settings.optimizer
        self._runs = {x: _runs(x, state.parameters.rank, settings, head) for x in state.parameters.buckets.all}
        update, moments = OPTIMIZERS[settings.optimizer]
        vector = TensorType(DType.FLOAT, [dims.symbol("n")])
        scalar = TensorType(DType.FLOAT, [])
        rows = TensorType(DType.FLOAT, [dims.symbol("n"), ROW])
        self._update = _compile(
            runtime, [vector] * (2 + moments) + [scalar] * 4, lambda g, dw, *x: update(g, dw, x[:-4], x[-4:])
        )
        self._squares = _compile(runtime, [rows], lambda g, x: [g.ReduceSum(x * x, [1])])
        self._zeros = _compile(runtime, [vector], lambda g, x: [full(g, x.shape, 0, DType.FLOAT)])
        self._sum = _compile(runtime, [vector] * 2, lambda g, a, b: [a + b])

    def clear(self, flat: Any) -> None:
        if isinstance(flat, np.ndarray):
            flat.fill(0)
        else:
            self._zeros([flat], [flat])

    def add(self, total: Any, part: Any) -> None:
        """In place. In host memory, another thread than the one that computes may call it."""
        if isinstance(total, np.ndarray):
            total += part
        else:
            self._sum([total, part], [total])

    def squared_norm(self) -> float:
        """Of this worker's parts of the gradients."""
        store = self._state.gradients
        sums = [self._squares([store.part(x, 0, (x.part // ROW, ROW))])[0] for x in store.buckets.all]
        return sum(float(move(rows, None).sum(dtype=np.float64)) for rows in sums)

    def update(self, bucket: Bucket, step: int, rate: float, scale: float) -> None:
        """Move this worker's part of a bucket of parameters along `scale` times its gradients."""
        state = self._state
        corrected = rate / (1 - BETAS[0] ** step) if self._name == "adamw" else rate
        for start, end, decay, factor in self._runs[bucket]:
            stores = (state.gradients, state.parameters, *state.moments)
            gradient, *kept = (store.part(bucket, start, (end - start,)) for store in stores)
            numbers = (scale, 1 - rate * decay, corrected * factor, (1 - BETAS[1] ** step) ** -0.5)
            self._update([gradient, *kept, *(np.array(n, np.float32) for n in numbers)], kept)
