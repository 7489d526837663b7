"""Recognises the conversions between float32 and the 16-bit floats."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import DType
from ferrule.lowering import Matrix, Scalar, scalars
from ferrule.ops import HALVES

_DEPTH = 4  # Of the operand within bfloat16's conversions, which are spelled in bits.


@dataclass(frozen=True)
class HalfMatrix(Matrix):
    dtype: DType


def dtype_of(matrix: Matrix) -> DType:
    return matrix.dtype if isinstance(matrix, HalfMatrix) else DType.FLOAT


def before_rounding(x: Scalar) -> Scalar | None:
    """The float32 number of which `x` is the 16-bit rounding."""
    return _converted(x, {DType.FLOAT}) if x.dtype in HALVES else None


def before_widening(x: Scalar) -> Scalar | None:
    """The 16-bit number that `x` is, in float32."""
    return _converted(x, HALVES) if x.dtype is DType.FLOAT else None


def _converted(result: Scalar, sources: set[DType] | frozenset[DType]) -> Scalar | None:
    x = result
    for _ in range(_DEPTH if result.op in ("cast", "bitcast") else 0):
        if not x.args:
            break
        x = x.args[0]
        if x.dtype in sources:
            return x if scalars.convert(x, result.dtype) is result else None
    return None


def rounded(x: Scalar, dtype: DType) -> Scalar:
    narrow = before_widening(x)
    return narrow if narrow is not None and narrow.dtype is dtype else scalars.convert(x, dtype)
