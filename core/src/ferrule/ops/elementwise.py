"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.graph import Array, Builder, Checker, Dim, DType, TensorType, Value, dims, le, ne
from ferrule.graph.rules import composite, decomposition, type_rule, value_rule
from ferrule.ops.common import FLOATS, INDICES, INFINITY, INTEGERS, NUMBERS, bit_width, cast, reshape, widen

_BOOL = frozenset({DType.BOOL})
_ANY_FLOAT = frozenset(dtype for dtype in DType if dtype.is_float)
_COMPLEX = frozenset({DType.COMPLEX64, DType.COMPLEX128})


def _broadcast(check: Checker, dtype: DType, *inputs: Value) -> TensorType:
    return TensorType(dtype, check.broadcast(*(x.shape for x in inputs)))


def _unary(ops: str, among: frozenset[DType], result: DType | None = None) -> None:
    @type_rule(*ops.split(), elementwise=True)
    def rule(check: Checker, x: Value) -> TensorType:
        dtype = check.dtype(x, among=among)
        return TensorType(result or dtype, x.shape)


def _binary(ops: str, among: frozenset[DType] | None, result: DType | None = None) -> None:
    @type_rule(*ops.split(), elementwise=True)
    def rule(check: Checker, a: Value, b: Value) -> TensorType:
        dtype = check.dtype(a, b, among=among)
        return _broadcast(check, result or dtype, a, b)


_unary("Neg Abs Sign Erf", NUMBERS)
_unary("Sqrt Reciprocal Exp Expm1 Log Log1p Floor Ceil Round", FLOATS)
_unary("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh", FLOATS)
_unary("Not", _BOOL)
_unary("BitwiseNot", INTEGERS)
_unary("IsNaN", _ANY_FLOAT, DType.BOOL)
_binary("Add Sub Mul Div", NUMBERS)
_binary("Equal", None, DType.BOOL)
_binary("Less LessOrEqual Greater GreaterOrEqual", NUMBERS, DType.BOOL)
_binary("And Or Xor", _BOOL)
_binary("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS)


@type_rule("Min", "Max", "Sum", "Mean", elementwise=True)
def variadic_type(check: Checker, first: Value, *others: Value) -> TensorType:
    return _broadcast(check, check.dtype(first, *others, among=NUMBERS), first, *others)


@type_rule("Pow", elementwise=True)
def pow_type(check: Checker, x: Value, exponent: Value) -> TensorType:
    check.dtype(exponent, among=NUMBERS)
    return _broadcast(check, check.dtype(x, among=NUMBERS), x, exponent)


@type_rule("Mod", elementwise=True)
def mod_type(check: Checker, a: Value, b: Value, *, fmod: int = 0) -> TensorType:
    check.choice("fmod", fmod, 0, 1)
    return _broadcast(check, check.dtype(a, b, among=NUMBERS), a, b)


@type_rule("BitShift", elementwise=True)
def bit_shift_type(check: Checker, x: Value, count: Value, *, direction: str) -> TensorType:
    check.choice("direction", direction, "LEFT", "RIGHT")
    return _broadcast(check, check.dtype(x, count, among=INTEGERS), x, count)


@type_rule("Where", elementwise=True)
def where_type(check: Checker, condition: Value, x: Value, y: Value) -> TensorType:
    check.dtype(condition, among=_BOOL)
    return _broadcast(check, check.dtype(x, y), condition, x, y)


@type_rule("IsInf", elementwise=True)
def is_inf_type(check: Checker, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> TensorType:
    check.dtype(x, among=_ANY_FLOAT)
    return TensorType(DType.BOOL, x.shape)


@type_rule("Cast", elementwise=True)
def cast_type(check: Checker, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> TensorType:
    check.choice("round_mode", round_mode, "up", "down", "nearest")
    if x.dtype != to and {x.dtype, check.element_type(to)} & _COMPLEX:
        check.fail("complex numbers cannot be cast")
    return TensorType(DType(to), x.shape)


@type_rule("BitCast", elementwise=True)
def bit_cast_type(check: Checker, x: Value, *, to: int) -> TensorType:
    target = check.element_type(to)
    if DType.STRING in (x.dtype, target) or bit_width(x.dtype) != bit_width(target):
        check.fail(f"the bits of {x.dtype} cannot be read as {target}")
    return TensorType(target, x.shape)


@composite("CastLike", inline=True)
def cast_like(g: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x if x.dtype == like.dtype else g.Cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


@type_rule("Clip")
def clip_type(check: Checker, x: Value, low: Value | None = None, high: Value | None = None) -> TensorType:
    for bound in filter(None, (low, high)):
        check.single(bound)
    return TensorType(check.dtype(x, low, high, among=NUMBERS), x.shape)


@decomposition("Clip")
def clip(g: Builder, x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else g.Max(x, reshape(g, low, []))
    return x if high is None else g.Min(x, reshape(g, high, []))


@decomposition("Greater")
def greater(g: Builder, a: Value, b: Value) -> Value:
    return g.Less(b, a)


@decomposition("GreaterOrEqual")
def greater_or_equal(g: Builder, a: Value, b: Value) -> Value:
    return g.LessOrEqual(b, a)


@decomposition("Sum")
def sum_(g: Builder, *inputs: Value) -> Value:
    return functools.reduce(operator.add, inputs)


@decomposition("Mean")
def mean(g: Builder, *inputs: Value) -> Value:
    return cast(g, sum_(g, *(widen(g, x) for x in inputs)) / len(inputs), inputs[0].dtype)


@decomposition("Reciprocal")
def reciprocal(g: Builder, x: Value) -> Value:
    return 1 / x


@decomposition("Sign")
def sign(g: Builder, x: Value) -> Value:
    # Zero and NaN stay as they are.
    return g.Where(g.Less(0, x), 1, x if x.dtype.is_unsigned else g.Where(g.Less(x, 0), -1, x))


@decomposition("IsNaN")
def is_nan(g: Builder, x: Value) -> Value:
    x = x if x.dtype in FLOATS else cast(g, x, DType.FLOAT)
    return g.Not(g.Equal(x, x))


@decomposition("IsInf")
def is_inf(g: Builder, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    x = x if x.dtype in FLOATS else cast(g, x, DType.FLOAT)
    if detect_negative and detect_positive:
        return g.Equal(g.Abs(x), INFINITY)
    return g.Equal(x, INFINITY if detect_positive else -INFINITY if detect_negative else math.nan)


def in_float32(*ops: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Enter a decomposition that sees 16-bit floats as float32."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        @decomposition(*ops)
        @functools.wraps(function)
        def widened(g: Builder, *inputs: Value, **attributes: Any) -> Value:
            return cast(g, function(g, *(widen(g, x) for x in inputs), **attributes), inputs[0].dtype)

        return function

    return register


@composite("Erfc", inline=True)
def erfc(g: Builder, x: Value) -> Value:
    """Not in ONNX, but tf2onnx leaves it in Keras's GELU. Results under the type's epsilon become 0."""
    return 1 - g.Erf(x)


@in_float32("Tan")
def tan(g: Builder, x: Value) -> Value:
    return g.Sin(x) / g.Cos(x)


@in_float32("Sinh")
def sinh(g: Builder, x: Value) -> Value:
    """2 sinh(x/2) cosh(x/2), which neither cancels near 0 nor overflows before the result does."""
    up = g.Expm1(x * 0.5)
    down = g.Expm1(x * -0.5)
    return (up - down) * ((up + down) * 0.5 + 1)


@in_float32("Cosh")
def cosh(g: Builder, x: Value) -> Value:
    root = g.Exp(g.Abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


_HUGE = 2.0**28  # Past this, x * x + 1 rounds to x * x even in float64.


@in_float32("Asinh")
def asinh(g: Builder, x: Value) -> Value:
    a = g.Abs(x)
    y = g.Where(g.Less(_HUGE, a), g.Log(a) + math.log(2), g.Log1p(a + a * a / (1 + g.Sqrt(1 + a * a))))
    return g.Where(g.Less(x, 0), -y, y)


@in_float32("Acosh")
def acosh(g: Builder, x: Value) -> Value:
    return g.Where(g.Less(_HUGE, x), g.Log(x) + math.log(2), g.Log1p(x - 1 + g.Sqrt(x - 1) * g.Sqrt(x + 1)))


@in_float32("Atanh")
def atanh(g: Builder, x: Value) -> Value:
    return (g.Log1p(x) - g.Log1p(-x)) * 0.5


def _on_sizes(op: str, function: Callable[..., Dim]) -> None:
    """Enter `function(check, *elements, **attributes)` as the value rule of an elementwise operator."""

    @value_rule(op)
    def rule(check: Checker, *inputs: Value, **attributes: Any) -> Array | None:
        contents = [check.contents(x) for x in inputs]
        # Sizes do not wrap around, as narrow and unsigned integers do.
        if any(c is None for c in contents) or any(x.dtype not in INDICES | _BOOL for x in inputs):
            return None
        if op in ("Div", "Mod") and any(divisor == 0 for divisor in np.ravel(contents[1])):  # type: ignore[arg-type]
            return None
        if op == "Cast" and attributes["to"] not in INDICES | _BOOL:
            return None
        each: Any = np.frompyfunc(functools.partial(function, check, **attributes), len(inputs), 1)
        return each(*contents)


def _truncated_quotient(check: Checker, a: Dim, b: Dim) -> Dim:
    check.require(ne(b, 0), "it divides an integer by zero")
    sign_a, sign_b = (1 if check.assume(le(0, dim)) else -1 for dim in (a, b))
    return dims.floordiv(a * sign_a, b * sign_b) * (sign_a * sign_b)


def _remainder(check: Checker, a: Dim, b: Dim, *, fmod: int) -> Dim:
    check.require(ne(b, 0), "it divides an integer by zero")
    return a - b * (_truncated_quotient(check, a, b) if fmod else dims.floordiv(a, b))


def _cast_size(_: Checker, a: Dim, *, to: int, **__: object) -> Dim:
    if to == DType.INT32 and isinstance(a, int):
        return (a + 2**31) % 2**32 - 2**31
    return 1 - dims.equal(a, 0) if to == DType.BOOL else a


_on_sizes("Add", lambda _, a, b: a + b)
_on_sizes("Sub", lambda _, a, b: a - b)
_on_sizes("Mul", lambda _, a, b: a * b)
_on_sizes("Div", _truncated_quotient)
_on_sizes("Mod", _remainder)
_on_sizes("Neg", lambda _, a: -a)
_on_sizes("Abs", lambda _, a: dims.maximum(a, -a))
_on_sizes("Min", lambda _, *sizes: functools.reduce(dims.minimum, sizes))
_on_sizes("Max", lambda _, *sizes: functools.reduce(dims.maximum, sizes))
_on_sizes("Equal", lambda _, a, b: dims.equal(a, b))
_on_sizes("Less", lambda _, a, b: dims.less(a, b))
_on_sizes("LessOrEqual", lambda _, a, b: 1 - dims.less(b, a))
_on_sizes("Not", lambda _, a: 1 - a)
_on_sizes("And", lambda _, a, b: dims.minimum(a, b))
_on_sizes("Or", lambda _, a, b: dims.maximum(a, b))
_on_sizes("Xor", lambda _, a, b: a + b - 2 * a * b)
_on_sizes("Where", lambda _, condition, a, b: dims.select(condition, a, b))
_on_sizes("Cast", _cast_size)
