"""The optimizer steps of the `ai.onnx.preview.training` domain."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule.graph import Builder, Value
from ferrule.graph.rules import composite
from ferrule.ops.common import FLOATS, cast, reshape


def _each(
    g: Builder, rate: Value, count: Value, tensors: Sequence[Value], kinds: int, step: Callable[..., Sequence[Value]]
) -> list[Value]:
    """Inputs and results list every tensor of one kind, then every tensor of the next."""
    n = len(tensors) // kinds
    if n == 0 or len(tensors) % kinds:
        g.check.fail(f"it needs {kinds} inputs for each tensor that it optimizes, but has {len(tensors)}")
    dtype = g.check.dtype(*tensors, among=FLOATS)
    scalars = [reshape(g, cast(g, value, dtype), []) for value in (rate, count)]
    return [value for kind in zip(*(step(*scalars, *tensors[i::n]) for i in range(n)), strict=True) for value in kind]


@composite("ai.onnx.preview.training.Adagrad")
def adagrad(
    g: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def step(r: Value, t: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        gradient = x * norm_coefficient + gradient
        squares = squares + gradient * gradient
        return [x - r / (1 + t * decay_factor) * gradient / (g.Sqrt(squares) + epsilon), squares]

    return _each(g, rate, count, tensors, 3, step)


@composite("ai.onnx.preview.training.Momentum")
def momentum(
    g: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    g.check.choice("mode", mode, "standard", "nesterov")

    def step(r: Value, t: Value, x: Value, gradient: Value, velocity: Value) -> list[Value]:
        gradient = x * norm_coefficient + gradient
        velocity = velocity * alpha + g.Where(g.Less(0, t), gradient * beta, gradient)
        return [x - r * (gradient + velocity * alpha if mode == "nesterov" else velocity), velocity]

    return _each(g, rate, count, tensors, 3, step)


@composite("ai.onnx.preview.training.Adam")
def adam(
    g: Builder,
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def step(r: Value, t: Value, x: Value, gradient: Value, mean: Value, squares: Value) -> list[Value]:
        gradient = x * norm_coefficient + gradient
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        r = g.Where(g.Less(0, t), r * g.Sqrt(1 - g.Pow(beta, t)) / (1 - g.Pow(alpha, t)), r)
        return [(x - r * mean / (g.Sqrt(squares) + epsilon)) * (1 - norm_coefficient_post), mean, squares]

    return _each(g, rate, count, tensors, 4, step)
