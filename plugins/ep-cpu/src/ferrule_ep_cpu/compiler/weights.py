"""Constants in the form that kernels read them, shared by all the variants and subgraphs of a session."""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np

from ferrule.graph import Array, Constant
from ferrule_ep_cpu.kernels.packing import CodePanels, Panels, pack_weight
from ferrule_ep_cpu.kernels.quantized_panels import pack_codes
from ferrule_ep_cpu.runtime.memory import Regions

_INT8 = np.iinfo(np.int8)


class Weights:
    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._regions = Regions()
        self._arrays: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()

    def get(self, constant: Constant) -> Array:
        found = self._arrays.get(constant.key)
        if found is None:
            # A view, since only an array that nothing else holds is let go with its last executable.
            found = self._arrays[constant.key] = self._make(constant).view()
        return found

    def _make(self, constant: Constant) -> Array:
        if isinstance(constant, CodePanels):
            return pack_codes(constant.matrix, self._columns, self._regions.take)
        data = constant.read()
        if not isinstance(constant, Panels):
            return np.require(data, requirements=["C", "A"])
        if data.dtype == np.int16 and data.size and data.min() >= _INT8.min and data.max() <= _INT8.max:
            data = data.astype(np.int8)
        columns = constant.columns or self._columns
        return pack_weight(data, constant.batch_rank, 4 // constant.dtype.itemsize, columns, self._regions.take)
