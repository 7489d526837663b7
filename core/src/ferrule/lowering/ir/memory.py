"""Buffers, and the strided views that kernels read and write them through."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ferrule.graph import Array, Constant, Dim, DType, Shape, Value, dims
from ferrule.graph.dims import estimate


@dataclass(eq=False)
class LogicalBuffer:
    """`size` elements. One that is neither an input, an output nor `known` lives only during a run."""

    dtype: DType
    size: Dim
    known: Value | None = None  # A constant or symbolic constant, whose elements it holds in row-major order.
    is_external: bool = False  # The caller, or a callee, gives its memory.

    @property
    def constant(self) -> Constant | None:
        return None if self.known is None else self.known.constant


@dataclass(frozen=True)
class View:
    """Element `index` is at `offset + sum(index * strides)`. An axis of size 1 has stride 0."""

    buffer: LogicalBuffer
    shape: Shape
    strides: Shape
    offset: Dim = 0

    def __post_init__(self) -> None:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @staticmethod
    def dense(buffer: LogicalBuffer, shape: Sequence[Dim], order: Sequence[int] | None = None) -> View:
        """`order` lists the axes from the outermost in memory."""
        order = range(len(shape)) if order is None else order
        strides = dict(zip(order, dims.strides(shape[axis] for axis in order), strict=True))
        return View(buffer, tuple(shape), tuple(strides[axis] for axis in range(len(shape))))

    @staticmethod
    def new(dtype: DType, shape: Sequence[Dim], order: Sequence[int] | None = None) -> View:
        return View.dense(LogicalBuffer(dtype, dims.product(shape)), shape, order)

    @staticmethod
    def of(known: Value | Constant) -> View:
        value = Value.of(known) if isinstance(known, Constant) else known
        return View.dense(LogicalBuffer(value.dtype, value.size, value), value.shape)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the outermost in memory. One that does not move stays beside its left neighbour."""
        keys = []
        last = float("inf")
        for stride in self.strides:
            last = abs(estimate(stride)) or last
            keys.append(-last)
        return tuple(sorted(range(len(keys)), key=keys.__getitem__))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        return self.strides == View.dense(self.buffer, self.shape, order).strides

    def address(self, index: Sequence[Dim], offset: Dim | None = None) -> Dim:
        """`offset` takes the place of the view's own."""
        terms = list(dims.terms_of(self.offset if offset is None else offset))
        for position, stride in zip(index, self.strides, strict=True):
            terms += dims.terms_of(position * stride)
        return dims.from_terms(terms)

    def transpose(self, perm: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[i] for i in perm), strides=tuple(self.strides[i] for i in perm))

    def expand(self, shape: Sequence[Dim]) -> View:
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def slice(self, axis: int, first: Dim, length: Dim, step: int = 1) -> View:
        shape = list(self.shape)
        strides = list(self.strides)
        shape[axis] = length
        strides[axis] = strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + first * self.strides[axis])

    def reshape(self, shape: Sequence[Dim]) -> View | None:
        """None where that takes a copy."""
        runs: list[tuple[Dim, Dim]] = []  # (size, stride) of axes that follow each other in memory, innermost first.
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size != 1:
                runs.append((size, stride))
        runs = runs or [(1, 1)]
        strides: list[Dim] = []
        covered: Dim = 1
        for size in reversed(shape):
            if covered == runs[0][0] and len(runs) > 1:
                runs = runs[1:]
                covered = 1
            strides.append(covered * runs[0][1])
            covered = covered * size
        return View(self.buffer, tuple(shape), tuple(reversed(strides)), self.offset) if len(runs) == 1 else None

    def as_constant(self) -> Constant | None:
        """A handle that reads the viewed elements, if they are constant."""
        source = self.buffer.constant
        numbers = [n for n in (self.offset, *self.shape, *self.strides) if isinstance(n, int)]
        if source is None or len(numbers) <= 2 * len(self.shape):
            return None
        offset = numbers[0]
        shape = numbers[1 : len(self.shape) + 1]
        strides = numbers[len(self.shape) + 1 :]

        def read() -> Array:
            flat = np.ascontiguousarray(source.read()).reshape(-1)
            return np.lib.stride_tricks.as_strided(flat[offset:], shape, [s * flat.itemsize for s in strides])

        return Constant(source.dtype, tuple(shape), read, (source.key, *numbers), source.depth + 1)
