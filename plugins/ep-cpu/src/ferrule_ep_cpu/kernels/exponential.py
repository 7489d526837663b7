"""e^x in float64, for whole vectors. The C library's would be a call for each lane."""

from __future__ import annotations

import math

from ferrule_ep_cpu.llvm.ir import IrFunction, Val

# The result is 0 below the first of these and infinite above the second.
_UNDERFLOW = -746
_OVERFLOW = 710
_MANTISSA_BITS = 52
# Adding this rounds to an integer, and leaves that integer, with the exponent's bias, in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + 1023
_LN2_HIGH = math.log(2)
_LN2_LOW = 2.3190468138462996e-17  # What rounding took from it.
_DEGREE = 14  # For |r| <= ln(2) / 2, the next term of the series is under 1e-19.


def exp_double(f: IrFunction, x: Val) -> Val:
    """2^n e^r, within one unit in the last place. It needs a fused multiply-add."""
    is_zero = x < _UNDERFLOW  # Getting there through subnormals is slow.
    x = f.min(_OVERFLOW, f.select(is_zero, 0, x))
    n = f.fma(x, 1 / _LN2_HIGH, _ROUNDER) - _ROUNDER
    r = f.fma(n, -_LN2_HIGH, x)  # Exact.
    series = f.const(1 / math.factorial(_DEGREE), x.element)
    for power in range(_DEGREE - 1, 1, -1):
        series = f.fma(series, r, 1 / math.factorial(power))
    head = 1 + r
    tail = f.fma(r * r, series, 1 - head + r)  # With what the head lost to rounding.
    y = head + f.fma(head + tail, n * -_LN2_LOW, tail)
    # 2^n in two factors, since n reaches past the exponents of normal numbers at both ends.
    half = f.fma(n, 0.5, _ROUNDER)
    return f.select(is_zero, 0, y * _power_of_two(half) * _power_of_two(n - (half - _ROUNDER) + _ROUNDER))


def _power_of_two(rounded: Val) -> Val:
    return (rounded.convert("bitcast", "i64") << _MANTISSA_BITS).convert("bitcast", "double")
