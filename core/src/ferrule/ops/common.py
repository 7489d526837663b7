"""What the rules of every family share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from ferrule.graph import Builder, Dim, DType, Value

# Attributes annotated with these, or with int, float, str or Constant, are checked when a node is built.
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]

HALVES = frozenset({DType.FLOAT16, DType.BFLOAT16})
FLOATS = HALVES | {DType.FLOAT, DType.DOUBLE}
INTEGERS = frozenset(DType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS | INTEGERS
INDICES = frozenset({DType.INT32, DType.INT64})
BYTES = frozenset({DType.INT8, DType.UINT8})
INFINITY = float("inf")


def bit_width(dtype: DType) -> int:
    narrow = [bits for bits in (2, 4, 6) if dtype.name.endswith(f"INT{bits}") or f"FLOAT{bits}E" in dtype.name]
    return narrow[0] if narrow else 8 * dtype.itemsize


def integer_range(dtype: DType) -> tuple[int, int]:
    bits = bit_width(dtype)
    return (0, 2**bits - 1) if dtype.is_unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def cast(g: Builder, x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else g.Cast(x, to=dtype)


def widen(g: Builder, x: Value) -> Value:
    """16-bit floats as float32, so that a chain of operators rounds once."""
    return g.Cast(x, to=DType.FLOAT) if x.dtype in HALVES else x


def reshape(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """A Reshape in which a size of 0 means 0."""
    return x if tuple(shape) == x.shape else g.Reshape(x, list(shape), allowzero=1)


def transpose(g: Builder, x: Value, *perm: int) -> Value:
    return x if perm == tuple(range(x.rank)) else g.Transpose(x, perm=perm)


def move_axis(g: Builder, x: Value, source: int, target: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(target % x.rank, perm.pop(source))
    return transpose(g, x, *perm)


def expand(g: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    return x if tuple(shape) == x.shape else g.Expand(x, list(shape))


def full(g: Builder, shape: Sequence[Dim], fill: Any, dtype: DType) -> Value:
    return expand(g, g.constant(fill, dtype), shape)


def section(g: Builder, x: Value, axis: int, start: Dim, end: Dim) -> Value:
    return x if start == 0 and end == x.shape[axis] else g.Slice(x, [start], [end], [axis])


def along(g: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank`."""
    return reshape(g, vector, [vector.size] + [1] * (rank - 1 - axis % rank))


def positions(g: Builder, size: Dim, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, ... `size` - 1 along `axis`."""
    return along(g, g.Range(0, size, 1), axis, rank)


def with_size(shape: Sequence[Dim], axis: int, *sizes: Dim) -> tuple[Dim, ...]:
    """`shape`, with `sizes` in the place of `axis`."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
