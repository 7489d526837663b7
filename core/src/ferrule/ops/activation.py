"""Activation functions."""

from __future__ import annotations

import math

from ferrule.graph import Builder, Checker, DType, TensorType, Value
from ferrule.graph.rules import composite, decomposition, type_rule
from ferrule.ops.common import FLOATS, NUMBERS
from ferrule.ops.elementwise import in_float32


def _same(check: Checker, x: Value) -> TensorType:
    return TensorType(check.dtype(x, among=FLOATS), x.shape)


type_rule("Sigmoid", "Softplus", "Softsign", "HardSwish", "Mish", elementwise=True)(_same)


@type_rule("Relu", elementwise=True)
def relu_type(check: Checker, x: Value) -> TensorType:
    return TensorType(check.dtype(x, among=NUMBERS), x.shape)


@decomposition("Relu")
def relu(g: Builder, x: Value) -> Value:
    return g.Max(x, 0)


@type_rule("Elu", "Celu", "ThresholdedRelu", "Swish", elementwise=True)
def alpha_type(check: Checker, x: Value, *, alpha: float = 1.0) -> TensorType:
    return _same(check, x)


@in_float32("Elu")
def elu(g: Builder, x: Value, *, alpha: float) -> Value:
    return g.Where(g.Less(x, 0), g.Expm1(g.Min(x, 0)) * alpha, x)


@in_float32("Celu")
def celu(g: Builder, x: Value, *, alpha: float) -> Value:
    return g.Where(g.Less(x, 0), g.Expm1(g.Min(x, 0) / alpha) * alpha, x)


@in_float32("ThresholdedRelu")
def thresholded_relu(g: Builder, x: Value, *, alpha: float) -> Value:
    return g.Where(g.Less(alpha, x), x, 0)


@in_float32("Swish")
def swish(g: Builder, x: Value, *, alpha: float) -> Value:
    return x * g.Sigmoid(x if alpha == 1 else x * alpha)


@type_rule("LeakyRelu", elementwise=True)
def leaky_relu_type(check: Checker, x: Value, *, alpha: float = 0.01) -> TensorType:
    return _same(check, x)


@in_float32("LeakyRelu")
def leaky_relu(g: Builder, x: Value, *, alpha: float) -> Value:
    return g.Where(g.Less(x, 0), x * alpha, x)


@type_rule("PRelu", elementwise=True)
def prelu_type(check: Checker, x: Value, slope: Value) -> TensorType:
    return TensorType(check.dtype(x, slope, among=NUMBERS), check.broadcast(x.shape, slope.shape))


@decomposition("PRelu")
def prelu(g: Builder, x: Value, slope: Value) -> Value:
    return g.Where(g.Less(x, 0), x * slope, x)


@type_rule("Selu", elementwise=True)
def selu_type(
    check: Checker, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> TensorType:
    return _same(check, x)


@in_float32("Selu")
def selu(g: Builder, x: Value, *, alpha: float, gamma: float) -> Value:
    return g.Elu(x, alpha=alpha) * gamma


@in_float32("Sigmoid")
def sigmoid(g: Builder, x: Value) -> Value:
    return 1 / (1 + g.Exp(-x))


@type_rule("HardSigmoid", elementwise=True)
def hard_sigmoid_type(check: Checker, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> TensorType:
    return _same(check, x)


@in_float32("HardSigmoid")
def hard_sigmoid(g: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return g.Min(g.Max(x * alpha + beta, 0), 1)


@in_float32("HardSwish")
def hard_swish(g: Builder, x: Value) -> Value:
    return x * g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@in_float32("Softplus")
def softplus(g: Builder, x: Value) -> Value:
    return g.Max(x, 0) + g.Log1p(g.Exp(-g.Abs(x)))


@in_float32("Softsign")
def softsign(g: Builder, x: Value) -> Value:
    return x / (1 + g.Abs(x))


@in_float32("Mish")
def mish(g: Builder, x: Value) -> Value:
    return x * g.Tanh(g.Softplus(x))


@type_rule("Gelu", elementwise=True)
def gelu_type(check: Checker, x: Value, *, approximate: str = "none") -> TensorType:
    check.choice("approximate", approximate, "none", "tanh")
    return _same(check, x)


@in_float32("Gelu")
def gelu(g: Builder, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        return x * 0.5 * (1 + g.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + g.Erf(x * math.sqrt(0.5)))


@type_rule("SwiGLU")
def swiglu_type(check: Checker, gate: Value, x: Value, *, alpha: float = 1.0) -> TensorType:
    check.shape(x, *gate.shape)
    return TensorType(check.dtype(gate, x, among=FLOATS), x.shape)


@in_float32("SwiGLU")
def swiglu(g: Builder, gate: Value, x: Value, *, alpha: float) -> Value:
    return g.Swish(gate, alpha=alpha) * x


@type_rule("GeGLU")
def geglu_type(check: Checker, gate: Value, x: Value, *, approximate: str = "none") -> TensorType:
    check.choice("approximate", approximate, "none", "tanh")
    return swiglu_type(check, gate, x)


@in_float32("GeGLU")
def geglu(g: Builder, gate: Value, x: Value, *, approximate: str) -> Value:
    return g.Gelu(gate, approximate=approximate) * x


@composite("Shrink")
def shrink(g: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if x.dtype in FLOATS else g.Cast(x, to=DType.DOUBLE)
    y = g.Where(g.Less(real, -lambd), real + bias, g.Where(g.Less(lambd, real), real - bias, 0))
    return g.CastLike(y, x)
