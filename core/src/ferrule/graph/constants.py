"""Handles to constant tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ferrule.graph.types import Array, DType, TensorType

# Up to this many elements, a constant stays in memory and is folded as soon as it is seen.
SMALL = 4096


class Constant:
    """A tensor that never changes. A large one is read or computed anew each time, so it takes no memory.

    Two handles with the same `key` hold the same data. Providers use it to share a packed weight between the
    variants and subgraphs of a session.
    """

    __slots__ = ("_array", "_load", "depth", "dtype", "key", "shape")

    def __init__(
        self, dtype: DType, shape: tuple[int, ...], load: Callable[[], Array], key: Hashable = None, depth: int = 0
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self._load = load
        self.key = object() if key is None else key
        self.depth = depth  # How many other handles lie between this one and stored data.
        self._array: Array | None = None

    @staticmethod
    def of(data: Any, dtype: DType | None = None) -> Constant:
        array = np.asarray(data, None if dtype is None else dtype.numpy)
        if array.dtype.kind in "UST":
            array = array.astype(object)
        is_plain = array.size <= SMALL and array.dtype != object
        key = (array.dtype.name, array.shape, array.tobytes()) if is_plain else None
        return Constant(DType.from_numpy(array.dtype), array.shape, lambda: array, key)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def read(self) -> Array:
        """The data, which the caller must not change. It may be strided or unaligned."""
        if self._array is not None:
            return self._array
        array = self._load()
        if self.size <= SMALL:
            self._array = array
        return array
