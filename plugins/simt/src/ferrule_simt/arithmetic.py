"""The C for each scalar operation. Operands are names or literals; integers wrap, and NaN is never assumed away."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ferrule.graph import DType, Table
from ferrule.lowering import Scalar
from ferrule_simt.source import integer
from ferrule_simt.target import C_TYPES

# `rule(x, *operands) -> text`
RULES: Table[Callable[..., str]] = Table()

_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_PLAIN = {"div": "/", "and": "&", "or": "|", "xor": "^", "shr": ">>", "eq": "==", "lt": "<", "le": "<="}
_RENAMED = {"round": "rint"}


def literal(number: float, dtype: DType) -> str:
    if not dtype.is_float:
        return f"({C_TYPES[dtype]}){integer(int(number))}"
    if dtype.itemsize == 2:
        return f"(u16){np.array(number, dtype.numpy).view(np.uint16)}"
    if not math.isfinite(number):
        return f"({C_TYPES[dtype]})AS_FLOAT({np.float32(number).view(np.uint32):#x}u)"
    return f"({number!r}f)" if dtype is DType.FLOAT else f"({number!r})"


def _unsigned(dtype: DType) -> str:
    return "(uwide)" if dtype.itemsize == 8 else "(u32)"


@RULES(*_WRAPPING)
def wrapping(x: Scalar, a: str, b: str) -> str:
    cast = "" if x.dtype.is_float else _unsigned(x.dtype)
    return f"{cast}{a} {_WRAPPING[x.op]} {cast}{b}"


@RULES(*_PLAIN)
def plain(x: Scalar, a: str, b: str) -> str:
    return f"{a} {_PLAIN[x.op]} {b}"


@RULES("rem")
def remainder(x: Scalar, a: str, b: str) -> str:
    return f"fmod({a}, {b})" if x.dtype.is_float else f"{a} % {b}"


@RULES("min", "max", "at_most", "at_least")
def extremum(x: Scalar, a: str, b: str) -> str:
    b_wins = f"{b} < {a}" if x.op in ("min", "at_most") else f"{a} < {b}"
    if x.dtype.is_float and x.op in ("min", "max"):
        b_wins += f" || {b} != {b}"
    return f"{b_wins} ? {b} : {a}"


@RULES("neg")
def negate(x: Scalar, a: str) -> str:
    return f"-{a}" if x.dtype.is_float else f"0 - {_unsigned(x.dtype)}{a}"


@RULES("abs")
def absolute(x: Scalar, a: str) -> str:
    if x.dtype.is_float:
        return f"fabs({a})"
    return a if x.dtype.is_unsigned else f"{a} < 0 ? {negate(x, a)} : {_unsigned(x.dtype)}{a}"


@RULES("not")
def invert(x: Scalar, a: str) -> str:
    return f"!{a}" if x.dtype is DType.BOOL else f"~{a}"


@RULES("select")
def select(x: Scalar, condition: str, a: str, b: str) -> str:
    return f"{condition} ? {a} : {b}"


@RULES("after")
def after(x: Scalar, check: str, a: str) -> str:
    return a


@RULES("fma")
def multiply_add(x: Scalar, a: str, b: str, c: str) -> str:
    return f"fma({a}, {b}, {c})"


@RULES("sqrt", "floor", "ceil", "round", "pow", "exp", "expm1", "log", "log1p", "erf")
@RULES("sin", "cos", "asin", "acos", "atan", "tanh")
def function(x: Scalar, *operands: str) -> str:
    return f"{_RENAMED.get(x.op, x.op)}({', '.join(operands)})"


@RULES("bitcast")
def bitcast(x: Scalar, a: str) -> str:
    source = C_TYPES[x.args[0].dtype]
    target = C_TYPES[x.dtype]
    if target in ("float", "double"):
        return f"AS_{target.upper()}({_unsigned(x.dtype)}{a})"
    return f"{source.upper()}_BITS({a})" if source in ("float", "double") else a


@RULES("cast")
def cast(x: Scalar, a: str) -> str:
    source = x.args[0].dtype
    if DType.FLOAT16 in (source, x.dtype):
        return f"from_half({a})" if source is DType.FLOAT16 else f"to_half({a})"
    if source.is_float and not x.dtype.is_float:
        # Through a wider integer, so that a value somewhat out of range wraps, as on the CPU.
        is_narrow = x.dtype.itemsize < 4 or x.dtype is DType.INT32
        return f"TO_{'I32' if is_narrow else 'U64' if x.dtype is DType.UINT64 else 'I64'}({a})"
    return a
