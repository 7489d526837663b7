"""float32 functions as branch-free arithmetic, for devices whose own are missing or do not vectorise.

The polynomials are minimax fits, lowest power first. NaN and the infinities give what C gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ferrule.graph import DType, Table
from ferrule.lowering.ir.scalars import Scalar, apply, const, select

__all__ = ["EXPANSIONS", "fma", "tanh_gelu"]


EXPANSIONS: Table[Callable[[Scalar], Scalar]] = Table()

# (e^r - 1) / r for |r| <= ln(2) / 2
_EXPM1 = (1.0, 0.5, 0.166664257, 0.0416661325, 0.00837453216, 0.00139541251)
# 2^r for |r| <= 1/2
_EXP2 = (1.0, 0.693147213, 0.240222405, 0.0555030994, 0.00967160507, 0.00134068542)
# log2(erfc(a / sqrt(2)) / 2) for 0 <= a <= 6, weighted for the absolute error of a * 2^that
_NORMAL_TAIL = (-0.999999546, -1.15112888, -0.459013879, -0.0530706888, 0.00785414044, -0.000699301234, 2.50542261e-05)
# erf(x) / x in x^2 <= 1, and log2(erfc(a)) for 1 <= a <= 4
_ERF = (1.12837917, -0.376126271, 0.112836002, -0.0268544447, 0.00518953549, -0.000802084244, 7.88912296e-05)
_ERFC = (-0.00082290373, -1.62466558, -0.923010631, -0.14663563, 0.0304602538, -0.00398269294, 0.000240468505)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625
_TANH = (-0.33333295, 0.133317251, -0.0537598237, 0.0206969122, -0.00576320243)

# Adding this rounds to an integer, and leaves that integer, with the exponent's bias, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_MANTISSA_BITS = 23
_SIGN_BIT = -(2**31)
_SQRT_HALF_BITS = 0x3F3504F3
# In float32, e^x is 0 below the first of these and infinite above the second.
_EXP_UNDERFLOW = -104
_EXP_OVERFLOW = 89
_LEAST_WEIGHT = -69  # The logarithm of 1e-30.
_LN2_HIGH = 0.693359375  # Has few bits, so that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def fma(a: Scalar | float, b: Scalar | float, c: Scalar | float) -> Scalar:
    return apply("fma", a, b, c)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    total = const(coefficients[-1], x.dtype)
    for c in reversed(coefficients[:-1]):
        total = fma(total, x, c)
    return total


def _clamp(x: Scalar, low: float, high: float) -> Scalar:
    return apply("at_most", apply("at_least", x, low), high)


def _power_of_two(rounded: Scalar) -> Scalar:
    return (rounded.bitcast(DType.INT32) << _MANTISSA_BITS).bitcast(DType.FLOAT)


def _with_sign_of(x: Scalar, magnitude: Scalar) -> Scalar:
    return (magnitude.bitcast(DType.INT32) | (x.bitcast(DType.INT32) & _SIGN_BIT)).bitcast(DType.FLOAT)


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """`(n + _ROUNDER, e^r - 1)`, where x = n ln(2) + r."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return rounded, polynomial(r, _EXPM1) * r


def _exp2(x: Scalar) -> Scalar:
    """For |x| <= 126."""
    rounded = x + _ROUNDER
    return polynomial(x - (rounded - _ROUNDER), _EXP2) * _power_of_two(rounded)


@EXPANSIONS("exp")
def exp(x: Scalar) -> Scalar:
    # Results that underflow to 0 are common under masks, and computing them through subnormals is slow.
    is_zero = x < _EXP_UNDERFLOW
    rounded, rest = _split(apply("at_most", select(is_zero, 0, x), _EXP_OVERFLOW))
    # 2^n in two factors, since n reaches past the exponents of normal numbers at both ends.
    half = fma(rounded - _ROUNDER, 0.5, _ROUNDER)
    first = _power_of_two(half)
    return select(is_zero, 0, fma(rest, first, first) * _power_of_two(rounded - half + _ROUNDER))


@EXPANSIONS("exp_weight")
def exp_weight(x: Scalar) -> Scalar:
    """e^x for x <= 0, as a term of a sum that holds a 1. Under 1e-30 it is 0, so products of it stay normal."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    rest = fma(x, 1 / math.log(2), _ROUNDER - rounded)
    return select(
        x < _LEAST_WEIGHT, 0, polynomial(rest, _EXP2) * (_power_of_two(apply("at_least", rounded, _ROUNDER - 120)))
    )


@EXPANSIONS("expm1")
def expm1(x: Scalar) -> Scalar:
    rounded, rest = _split(_clamp(x, -20, _EXP_OVERFLOW))
    half = _power_of_two(rounded - 1)
    return select(abs(x) < 1e-20, x, fma(rest, half, half - 0.5) * 2)


@EXPANSIONS("log")
def log(x: Scalar) -> Scalar:
    is_subnormal = x < 2.0**-126
    bits = select(is_subnormal, x * 2.0**24, x).bitcast(DType.INT32)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS  # The mantissa then lies around 1.
    f = (bits - (exponent << _MANTISSA_BITS)).bitcast(DType.FLOAT) - 1
    n = exponent.cast(DType.FLOAT) - select(is_subnormal, 24, 0)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s) = f - s f + 2 s^3 / 3 + ...
    series = fma(s, fma(s * s, polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9)), -f), f)
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), fma(n, _LN2_HIGH, fma(n, _LN2_LOW, series)), special)


@EXPANSIONS("log1p")
def log1p(x: Scalar) -> Scalar:
    u = x + 1  # The quotient undoes this sum's rounding.
    return select(u.equals(1) | u.equals(math.inf), x, log(u) * (x / (u - 1)))


@EXPANSIONS("sigmoid")
def sigmoid(x: Scalar) -> Scalar:
    rounded, rest = _split(_clamp(-x, -80, 88))
    scale = _power_of_two(rounded)
    return select(x < -87, 0, 1 / (fma(rest, scale, scale) + 1))


@EXPANSIONS("tanh")
def tanh(x: Scalar) -> Scalar:
    near_zero = fma(polynomial(x * x, _TANH) * (x * x), x, x)
    far = 1 - 2 / (_exp2(apply("at_most", abs(x), 10) * (2 / math.log(2))) + 1)
    return _with_sign_of(x, select(abs(x) < 0.625, near_zero, far))


@EXPANSIONS("erf")
def erf(x: Scalar) -> Scalar:
    far = 1 - _exp2(polynomial(apply("at_most", abs(x), 4), _ERFC))
    return select(abs(x) < 1, polynomial(x * x, _ERF) * x, _with_sign_of(x, far))


@EXPANSIONS("gelu")
def gelu(x: Scalar) -> Scalar:
    tail = select(abs(x) > 6, 0, _exp2(polynomial(apply("at_most", abs(x), 6), _NORMAL_TAIL)))
    return x * select(x < 0, tail, 1 - tail)


def tanh_gelu(x: Scalar) -> Scalar:
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u).
    return x * apply("sigmoid", x * fma(x * x, slope * 0.044715, slope))
