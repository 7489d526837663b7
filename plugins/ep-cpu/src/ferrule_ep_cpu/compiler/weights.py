"""Constants in the form that kernels read them, shared by all the variants and subgraphs of a session."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np

from ferrule.graph import Array, Constant
from ferrule_ep_cpu.kernels.packing import pack_weight
from ferrule_ep_cpu.runtime.memory import Regions


class Weights:
    def __init__(self) -> None:
        self._regions = Regions()
        self._arrays: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()

    def _shared(self, key: Hashable, make: Callable[[], Array]) -> Array:
        found = self._arrays.get(key)
        if found is None:
            found = self._arrays[key] = make()
        return found

    def plain(self, constant: Constant) -> Array:
        # A view, since only an array that nothing else holds is let go with its last executable.
        return self._shared(constant.key, lambda: np.require(constant.read(), requirements="CA").view())

    def panels(self, constant: Constant, batch_rank: int, columns: int) -> Array:
        """Integers are narrowed to int8 if they all fit."""

        def pack() -> Array:
            data = constant.read()
            if data.dtype.kind == "i" and data.size and data.min() >= -128 and data.max() <= 127:
                data = data.astype(np.int8)
            return pack_weight(data, batch_rank, columns, self._regions.take)

        return self._shared((constant.key, "panels", batch_rank, columns), pack)
