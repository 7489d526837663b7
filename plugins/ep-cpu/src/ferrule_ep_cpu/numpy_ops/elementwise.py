"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument, division_error
from ferrule.graph import Array, DType, Node
from ferrule.ops import bit_width, integer_range
from ferrule_ep_cpu.numpy_ops.table import is_float, kernel, wide

_UFUNCS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt,
    "Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p, "Sin": np.sin, "Cos": np.cos,
    "Tanh": np.tanh, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan,
    "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint,
    "Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor, "BitwiseNot": np.invert,
}  # fmt: skip


@kernel(*_UFUNCS)
def ufunc(node: Node, *inputs: Array) -> Array:
    return _UFUNCS[node.op](*map(wide, inputs))


@kernel("Min", "Max")
def extremum(node: Node, *inputs: Array) -> Array:
    return functools.reduce(np.minimum if node.op == "Min" else np.maximum, map(wide, inputs))


@kernel("Where")
def where(node: Node, condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


def _check_divisor(node: Node, a: Array, b: Array) -> None:
    if b.dtype.kind in "iu" and a.size and not b.all():
        raise division_error(node.name)


@kernel("Div")
def div(node: Node, a: Array, b: Array) -> Array:
    _check_divisor(node, a, b)
    return wide(a) / wide(b) if is_float(a) else (a - np.fmod(a, b)) // b


@kernel("Mod")
def mod(node: Node, a: Array, b: Array, *, fmod: int) -> Array:
    _check_divisor(node, a, b)
    return (np.fmod if fmod else np.mod)(wide(a), wide(b))


@kernel("Pow")
def power(node: Node, x: Array, exponent: Array) -> Array:
    if x.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        # A negative power truncates to 0, unless the base is 1 or -1.
        negative = exponent < 0
        result = np.power(x.astype(np.uint64), np.where(negative, exponent & 1, exponent).astype(np.uint64))
        return np.where(negative & (np.abs(x) != 1), np.uint64(0), result).astype(x.dtype)
    if x.dtype == exponent.dtype == np.float32 and exponent.size == 1 and exponent.flat[0] == 2:
        return x * x + np.zeros_like(exponent)
    x, exponent = np.broadcast_arrays(x.astype(np.float64), exponent.astype(np.float64))
    # With a scalar exponent of 0.5 NumPy takes a square root, which differs at -inf.
    return np.power(x.ravel(), exponent.flatten()).reshape(x.shape)


@kernel("BitShift")
def bit_shift(node: Node, x: Array, count: Array, *, direction: str) -> Array:
    bits = 8 * x.itemsize
    valid = (count >= 0) & (count < bits)
    count = np.where(valid, count, bits - 1).astype(x.dtype)
    if direction == "RIGHT" and x.dtype.kind == "i":
        return x >> count
    return np.where(valid, x << count if direction == "LEFT" else x >> count, 0)


_ERF_STEP = 1 / 64
_ERF_LIMIT = 6.0


@functools.cache
def _erf_series() -> Array:
    """Taylor coefficients around each multiple of the step. Derivatives of erf are Hermite polynomials."""
    centres = np.arange(0, _ERF_LIMIT + _ERF_STEP, _ERF_STEP)
    rows = [np.array([math.erf(c) for c in centres])]
    previous = np.zeros_like(centres)
    current = 2 / math.sqrt(math.pi) * np.exp(-(centres**2))
    for n in range(1, 9):
        rows.append(current / math.factorial(n))
        previous, current = current, -2 * centres * current - 2 * (n - 1) * previous
    return np.array(rows)


@kernel("Erf")
def erf(node: Node, x: Array) -> Array:
    real = x.astype(np.float64)
    size = np.minimum(np.abs(real), _ERF_LIMIT)
    nearest = np.rint(np.fmin(size, _ERF_LIMIT) / _ERF_STEP).astype(np.intp)
    offset = size - nearest * _ERF_STEP
    total = np.zeros_like(real)
    for row in _erf_series()[: 9 if x.itemsize == 8 else 5][::-1]:
        total = total * offset + row[nearest]
    return np.copysign(total, real)


@kernel("BitCast")
def bit_cast(node: Node, x: Array, *, to: int) -> Array:
    return x.view(np.uint8) != 0 if to == DType.BOOL else x.view(DType(to).numpy)


def _parse(node: Node, x: Array, target: DType) -> Array:
    def number(text: str) -> float | int:
        try:
            return int(text) if target.is_integer and text.strip().lstrip("+-").isdigit() else float(text)
        except ValueError:
            raise InvalidArgument(f"{node} cannot read {text[:80]!r} as a number") from None

    if target.is_integer:
        whole = [int(n) % 2**64 if isinstance(n, int) or math.isfinite(n) else 0 for n in map(number, x.flat)]
        return np.array(whole, np.uint64).reshape(x.shape)
    return np.array([number(text) for text in x.flat], np.float64).reshape(x.shape)


def _format(x: Array) -> Array:
    if not is_float(x):
        return (x if x.dtype.kind in "iu" else x.astype(np.int64)).astype(str).astype(object)
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    texts = wide(x).astype(str).ravel().tolist()
    return np.array([special.get(text, text.removesuffix(".0")) for text in texts], object).reshape(x.shape)


def _to_power_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    fraction, exponent = np.frexp(np.abs(x))  # The fraction is in [0.5, 1).
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    code = np.where(np.isinf(x), 255, np.where(x == 0, -1, exponent + 126 + rounds_up))
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.where(np.isnan(x), 255, code).astype(np.uint8).view(DType.FLOAT8E8M0.numpy)


@kernel("Cast")
def cast(node: Node, x: Array, *, to: int, saturate: int, round_mode: str) -> Array:
    target = DType(to)
    if x.dtype == target.numpy:
        return x
    if target is DType.STRING:
        return _format(x)
    if x.dtype.kind in "OUT":
        x = _parse(node, x, target)
    source = DType.from_numpy(x.dtype)
    if source > DType.COMPLEX128:  # ml_dtypes converts only to and from NumPy's own types.
        x = x.astype(np.float32 if source.is_float else np.int8)
    if target is DType.FLOAT8E8M0:
        return _to_power_of_two(x.astype(np.float64), saturate, round_mode)
    if target.is_float and target.itemsize == 1:
        import ml_dtypes

        x = x.astype(np.float64)
        limit = float(ml_dtypes.finfo(target.numpy).max)  # type: ignore[no-untyped-call]
        x = np.asarray(np.clip(x, -limit, limit)) if saturate else x
    elif target.is_integer and source.is_float and bit_width(target) < 8:
        low, high = integer_range(target)
        x = np.where((x > low - 1) & (x < high + 1), x, 0).astype(np.int8)  # Undefined; ONNX's own tests expect 0.
    elif target.is_integer and source.is_float and target is not DType.UINT64:
        # Out of range is undefined. This is the way that native code and other runtimes take.
        x = x.astype(np.int32 if target.itemsize < 4 or target is DType.INT32 else np.int64)
    return x.astype(target.numpy)
