"""Element types, and the types of values."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ferrule.graph.dims import Dim, Expr, Shape, product
from ferrule.locks import cached_property, no_fork

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class DType(enum.IntEnum):
    """ONNX's element types, with its names and codes. In memory, a type under 8 bits takes a byte."""

    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    def __str__(self) -> str:
        return self.name.lower()

    __repr__ = __str__

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self in _NUMPY_NAMES:
            return np.dtype(_NUMPY_NAMES[self])
        with no_fork:
            import ml_dtypes  # Slow to import, and most models never need it.

        return np.dtype(getattr(ml_dtypes, _ML_DTYPES_NAMES[self]))

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize if self in _NUMPY_NAMES else 2 if self is DType.BFLOAT16 else 1

    @cached_property
    def is_float(self) -> bool:
        return "FLOAT" in self.name or self is DType.DOUBLE

    @cached_property
    def is_integer(self) -> bool:
        return "INT" in self.name

    @cached_property
    def is_unsigned(self) -> bool:
        return self.name.startswith("UINT")

    @staticmethod
    @functools.lru_cache(256)
    def from_numpy(dtype: np.dtype[Any]) -> DType:
        """Raises TypeError for a type that ONNX lacks. Byte order is not looked at."""
        if dtype.kind in "OUST":
            return DType.STRING
        for member, name in (_NUMPY_NAMES | _ML_DTYPES_NAMES).items():
            if name == dtype.name:
                return member
        raise TypeError(f"ONNX has no element type for NumPy's {dtype}")


_NUMPY_NAMES = {
    DType.FLOAT: "float32",
    DType.DOUBLE: "float64",
    DType.STRING: "object",
    **{member: member.name.lower() for member in DType if member <= 15 and member not in (1, 8, 11)},
}
_ML_DTYPES_NAMES = {
    DType.FLOAT8E4M3FN: "float8_e4m3fn",
    DType.FLOAT8E4M3FNUZ: "float8_e4m3fnuz",
    DType.FLOAT8E5M2: "float8_e5m2",
    DType.FLOAT8E5M2FNUZ: "float8_e5m2fnuz",
    DType.FLOAT8E8M0: "float8_e8m0fnu",
    DType.FLOAT6E2M3: "float6_e2m3fn",
    DType.FLOAT6E3M2: "float6_e3m2fn",
    DType.FLOAT4E2M1: "float4_e2m1fn",
    **{member: member.name.lower() for member in (DType.BFLOAT16, DType.UINT4, DType.INT4, DType.UINT2, DType.INT2)},
}


@dataclass(frozen=True, slots=True, init=False)
class TensorType:
    """A tensor of known rank."""

    dtype: DType
    shape: Shape

    def __init__(self, dtype: DType, shape: Iterable[Dim]) -> None:
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "shape", tuple([d if isinstance(d, Expr) else int(d) for d in shape]))

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class UnknownType:
    """Known only once the value exists. With a `dtype`, it is a tensor of unknown rank."""

    dtype: DType | None = None

    def __str__(self) -> str:
        return "?" if self.dtype is None else f"{self.dtype}[...]"


@dataclass(frozen=True, slots=True)
class SequenceType:
    """A `list` at run time. Its elements may differ in shape, so a tensor element is an `UnknownType`."""

    element: Type

    def __str__(self) -> str:
        return f"seq({self.element})"


@dataclass(frozen=True, slots=True)
class MapType:
    """A `dict` at run time."""

    key: DType
    element: Type

    def __str__(self) -> str:
        return f"map({self.key}, {self.element})"


@dataclass(frozen=True, slots=True)
class OptionalType:
    """None, or the element itself, at run time."""

    element: Type

    def __str__(self) -> str:
        return f"optional({self.element})"


Type: TypeAlias = TensorType | UnknownType | SequenceType | MapType | OptionalType
UNKNOWN = UnknownType()


def type_of(data: Any) -> Type:
    """The type of a run-time value. A tensor is anything with a `shape` and a NumPy `dtype`."""
    if data is None:
        return OptionalType(UNKNOWN)
    if isinstance(data, list):
        element = type_of(data[0]) if data else UNKNOWN
        return SequenceType(UnknownType(element.dtype) if isinstance(element, TensorType) else element)
    if isinstance(data, dict):
        return MapType(DType.STRING if any(isinstance(key, str) for key in data) else DType.INT64, UNKNOWN)
    return TensorType(DType.from_numpy(data.dtype), data.shape)
