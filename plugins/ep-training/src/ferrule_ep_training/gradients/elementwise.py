"""Arithmetic and activations. At a kink, the choice of gradient is PyTorch's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from ferrule.graph import Builder, DType, TensorType, Value
from ferrule.ops import cast, reshape
from ferrule_ep_training.gradients.rules import Gradient, gradient, sum_to


def _slope(op: str, slope: Callable[[Builder, Value, Value], Value]) -> None:
    """`slope(g, x, y)` is dy/dx."""
    gradient(op)(lambda g, dy, y, x: dy * slope(g, x, y))


_slope("Abs", lambda g, x, y: g.Sign(x))
_slope("Sqrt", lambda g, x, y: 0.5 / y)
_slope("Reciprocal", lambda g, x, y: -y * y)
_slope("Exp", lambda g, x, y: y)
_slope("Expm1", lambda g, x, y: y + 1)
_slope("Log", lambda g, x, y: 1 / x)
_slope("Log1p", lambda g, x, y: 1 / (x + 1))
_slope("Sin", lambda g, x, y: g.Cos(x))
_slope("Cos", lambda g, x, y: -g.Sin(x))
_slope("Asin", lambda g, x, y: 1 / g.Sqrt(1 - x * x))
_slope("Acos", lambda g, x, y: -1 / g.Sqrt(1 - x * x))
_slope("Atan", lambda g, x, y: 1 / (1 + x * x))
_slope("Asinh", lambda g, x, y: 1 / g.Sqrt(x * x + 1))
_slope("Acosh", lambda g, x, y: 1 / g.Sqrt(x * x - 1))
_slope("Cosh", lambda g, x, y: g.Sinh(x))
_slope("Tanh", lambda g, x, y: 1 - y * y)
_slope("Erf", lambda g, x, y: g.Exp(-x * x) * (2 / math.sqrt(math.pi)))
_slope("Sigmoid", lambda g, x, y: y * (1 - y))
_slope("Softplus", lambda g, x, y: g.Sigmoid(x))


@gradient("Floor", "Ceil", "Round", "Sign", "Hardmax", "BitCast", "RandomUniformLike", "RandomNormalLike")
def flat(g: Builder, *_: Value, **__: object) -> None:
    return None


@gradient("Cast")
def unchanged(g: Builder, dy: Value, *_: Value, **__: object) -> Value:
    return dy


@gradient("Neg")
def neg(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    return -dy


@gradient("Add", "Sum")
def add(g: Builder, dy: Value, y: Value, *inputs: Value) -> list[Value]:
    return [dy] * len(inputs)


@gradient("Sub")
def sub(g: Builder, dy: Value, y: Value, a: Value, b: Value) -> list[Value]:
    return [dy, -dy]


@gradient("Mul")
def mul(g: Builder, dy: Value, y: Value, a: Value, b: Value) -> list[Value]:
    return [dy * b, dy * a]


@gradient("Div")
def div(g: Builder, dy: Value, y: Value, a: Value, b: Value) -> list[Value]:
    return [dy / b, -dy * y / b]


@gradient("Mod")
def mod(g: Builder, dy: Value, y: Value, a: Value, b: Value, **_: object) -> list[Value]:
    return [dy, -dy * g.Round((a - y) / b)]


@gradient("Pow")
def power(g: Builder, dy: Value, y: Value, x: Value, exponent: Value) -> list[Gradient]:
    n = cast(g, exponent, x.dtype)
    by_exponent = dy * g.Where(g.Equal(x, 0), 0, y * g.Log(x))
    if exponent.scalar() == 2:
        return [dy * x * 2, by_exponent]
    return [dy * g.Where(g.Equal(n, 0), 0, n * g.Pow(x, n - 1)), by_exponent]


@gradient("Min", "Max")
def extremum(g: Builder, dy: Value, y: Value, *inputs: Value) -> list[Value]:
    wins = [cast(g, g.Equal(x, y), y.dtype) for x in inputs]
    share = dy / functools.reduce(operator.add, wins)
    return [share * win for win in wins]


@gradient("Clip")
def clip(g: Builder, dy: Value, y: Value, x: Value, low: Value | None, high: Value | None) -> list[Gradient]:
    clipped = g.Where(g.Equal(x, y), 0, dy)
    at_high = g.constant(False) if high is None else g.Equal(y, reshape(g, high, []))
    by_low = g.Where(at_high, 0, clipped)
    by_high = g.Where(at_high, clipped, 0)
    return [g.Where(g.Equal(x, y), dy, 0), sum_to(g, by_low, []), sum_to(g, by_high, [])]


@gradient("Where")
def where(g: Builder, dy: Value, y: Value, condition: Value, a: Value, b: Value) -> list[Gradient]:
    return [None, g.Where(condition, dy, 0), g.Where(condition, 0, dy)]


@gradient("Relu")
def relu(g: Builder, dy: Value, y: Value, x: Value) -> Value:
    return g.Where(g.Less(0, y), dy, 0)


@gradient("Gelu")
def gelu(g: Builder, dy: Value, y: Value, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        square = x * x
        t = g.Tanh(x * (square * (0.044715 * scale) + scale))
        return dy * ((1 + t) * 0.5 * (1 + x * (1 - t) * (square * (3 * 0.044715 * scale) + scale)))
    density = g.Exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return dy * (g.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density)


@gradient("Swish")
def swish(g: Builder, dy: Value, y: Value, x: Value, *, alpha: float) -> Value:
    gate = g.Sigmoid(x * alpha)
    return dy * (gate * (1 + x * alpha * (1 - gate)))


@gradient("Dropout")
def dropout(g: Builder, dy: Value, y: Value, x: Value, ratio: Value | None, training: Value, **_: object) -> Value:
    node = y.producer
    assert node is not None
    if len(node.outputs) == 1:  # Drawing again would give another mask.
        node.outputs.append(Value(f"{y.name}.mask", TensorType(DType.BOOL, y.shape), node))
    share = g.constant(0.5, x.dtype) if ratio is None else reshape(g, cast(g, ratio, x.dtype), [])
    return g.Where(node.outputs[1], dy / (1 - g.Where(reshape(g, training, []), share, 0)), 0)
