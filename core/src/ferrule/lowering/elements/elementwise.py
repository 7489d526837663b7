"""The elements of elementwise operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from ferrule.graph import DType, Node
from ferrule.lowering.elements.body import Body, Index, element_rule
from ferrule.lowering.ir.maths import tanh_gelu
from ferrule.lowering.ir.scalars import Scalar, apply, const, convert, select

_DIRECT = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Neg": "neg", "Abs": "abs", "Sqrt": "sqrt", "Exp": "exp", "Log": "log",
    "Expm1": "expm1", "Log1p": "log1p", "Sin": "sin", "Cos": "cos", "Tanh": "tanh", "Erf": "erf", "Sigmoid": "sigmoid",
    "Floor": "floor", "Ceil": "ceil", "Round": "round", "Equal": "eq", "Less": "lt", "LessOrEqual": "le",
    "And": "and", "Or": "or", "Xor": "xor", "Not": "not",
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "BitwiseNot": "not",
}  # fmt: skip


def _scalar_rule(*ops: str) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    """Enter `function(body, node, *elements)`."""

    def register(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
        @element_rule(*ops)
        def rule(body: Body, node: Node, index: Index) -> Scalar:
            return function(body, node, *[body.at(x, index) for x in node.operands])

        return function

    return register


@_scalar_rule(*_DIRECT)
def direct(body: Body, node: Node, *args: Scalar) -> Scalar:
    return apply(_DIRECT[node.op], *args)


@_scalar_rule("Min", "Max")
def extremum(body: Body, node: Node, *args: Scalar) -> Scalar:
    def pick(a: Scalar, b: Scalar) -> Scalar:
        a, b = (b, a) if a.op == "const" else (a, b)
        if b.op == "const" and not math.isnan(b.detail):
            return apply("at_least" if node.op == "Max" else "at_most", a, b)
        return apply(node.op.lower(), a, b)

    return functools.reduce(pick, args)


@_scalar_rule("Where")
def where(body: Body, node: Node, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return select(condition, a, b)


@_scalar_rule("IsNaN")
def is_nan(body: Body, node: Node, x: Scalar) -> Scalar:
    return ~x.equals(x)


def _divide(body: Body, node: Node, op: str, a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.is_float or (b.op == "const" and b.detail > 0):
        return apply(op, a, b)
    b = body.checked(node, "division", b, ~b.equals(0))
    if a.dtype.is_unsigned:
        return apply(op, a, b)
    # The lowest integer over -1 traps.
    result = apply(op, a, select(b.equals(-1), 1, b))
    return select(b.equals(-1), -result, result)


@_scalar_rule("Div")
def divide(body: Body, node: Node, a: Scalar, b: Scalar) -> Scalar:
    return _divide(body, node, "div", a, b)


@_scalar_rule("Mod")
def modulo(body: Body, node: Node, a: Scalar, b: Scalar) -> Scalar:
    rest = _divide(body, node, "rem", a, b)
    if node.attributes["fmod"] or a.dtype.is_unsigned:
        return rest
    zero = select(b < 0, const(-0.0, a.dtype), 0)
    return select(rest.equals(0), zero, select((rest < 0) ^ (b < 0), rest + b, rest))


@_scalar_rule("Pow")
def power(body: Body, node: Node, x: Scalar, exponent: Scalar) -> Scalar:
    if exponent.op == "const" and exponent.detail in (1, 2, 3, 4):
        return functools.reduce(Scalar.__mul__, [x] * int(exponent.detail))
    if exponent.op == "const" and exponent.detail in (0.5, -0.5):
        root = select(x.equals(-math.inf), math.inf, abs(apply("sqrt", x)))
        return root if exponent.detail > 0 else 1 / root
    return apply("pow", x, exponent.cast(x.dtype))


@_scalar_rule("BitShift")
def bit_shift(body: Body, node: Node, x: Scalar, count: Scalar) -> Scalar:
    bits = 8 * x.dtype.itemsize
    is_valid = (count >= 0) & (count < bits)
    count = select(is_valid, count, bits - 1)
    if node.attributes["direction"] == "LEFT":
        return select(is_valid, x << count, 0)
    return select(is_valid, x >> count, 0) if x.dtype.is_unsigned else x >> count


@_scalar_rule("Cast")
def cast(body: Body, node: Node, x: Scalar) -> Scalar:
    to = node.output.dtype
    if x.dtype is to:
        return x
    if x.dtype in (DType.INT4, DType.UINT4):  # The low half of a byte.
        x = (x.bitcast(DType.UINT8 if x.dtype.is_unsigned else DType.INT8) << 4) >> 4
    return convert(x, to)


@_scalar_rule("BitCast")
def bit_cast(body: Body, node: Node, x: Scalar) -> Scalar:
    return x.bitcast(node.output.dtype)


@_scalar_rule("Gelu")
def gelu(body: Body, node: Node, x: Scalar) -> Scalar:
    if node.attributes["approximate"] == "none":
        return apply("gelu", x)
    return tanh_gelu(x)
