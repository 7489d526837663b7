"""float32 sine and cosine on whole vectors."""

from __future__ import annotations

import math

from ferrule_ep_cpu.llvm.ir import IrFunction, Val

_PI = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)  # Their sum, each a float32.
# (sin(r) - r) / r^3 and (cos(r) - 1) / r^2 in r^2, for |r| <= 0.789. Minimax fits, lowest power first.
_SINE = (-0.166666543, 0.00833213844, -0.000195122073)
_COSINE = (-0.499999997, 0.041666619, -0.00138866391, 2.43795736e-05)
_LARGEST = 2.0**15  # Up to here, three terms of pi find the rest of a division by it.


def _polynomial(f: IrFunction, x: Val, coefficients: tuple[float, ...]) -> Val:
    first, *rest = coefficients
    return f.fma(_polynomial(f, x, tuple(rest)), x, first) if rest else f.const(first, "float")


def sine_or_cosine(f: IrFunction, op: str, x: Val) -> Val:
    """It needs fused multiply-adds. Lanes with a larger argument get the C library's answer."""
    size = f.intrinsic(f"fabs.{x.suffix}", x)
    is_small = size <= _LARGEST
    quarters = f.intrinsic(f"rint.{x.suffix}", f.select(is_small, size, 0) * (2 / math.pi))
    rest = size
    for part in _PI:
        rest = f.fma(quarters, -part / 2, rest)
    square = rest * rest
    sine = _polynomial(f, square, _SINE)
    cosine = _polynomial(f, square, _COSINE)
    quadrant = quarters.convert("fptosi", "i32") + (op == "cos")
    unsigned = f.select((quadrant & 1).equals(0), f.fma(square * sine, rest, rest), f.fma(square, cosine, 1))
    sign = (quadrant << 30) ^ x.convert("bitcast", "i32") if op == "sin" else quadrant << 30
    near = (unsigned.convert("bitcast", "i32") ^ (sign & -(2**31))).convert("bitcast", "float")
    with f.within(x.scope):
        result = f.variable(near)
        with f.when(~is_small.in_all_lanes()):
            kept = f.effect(f"freeze {x}", x.element, x.lanes)  # A name in this scope keeps the call in it.
            result.set(f.select(is_small, near, f.intrinsic(f"{op}.{x.suffix}", kept)))
        return result.get()
