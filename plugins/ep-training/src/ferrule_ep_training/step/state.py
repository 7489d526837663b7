"""Parameters, gradients and the optimizer's moments, as flat buffers on the provider's device."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ferrule.graph import Array
from ferrule.providers import Device, assign, move

ALIGNMENT = 64  # Elements; devices want views at round addresses.
ROW = 4096  # A shard is a whole number of these, so that its norm can be summed row by row.


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Layout:
    """Where each parameter lies. Those that decay come first. The number of workers changes nothing here."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], decayed: Collection[str]) -> None:
        self.shapes = dict(shapes)
        self.starts: dict[str, int] = {}
        self.size = 0
        self.decayed_size = 0
        for name in sorted(shapes, key=lambda name: name not in decayed):
            self.starts[name] = self.size
            self.size += _round_up(math.prod(shapes[name]), ALIGNMENT)
            if name in decayed:
                self.decayed_size = self.size

    def unflatten(self, flat: Array) -> dict[str, Array]:
        return {name: flat[self.starts[name] :][: math.prod(s)].reshape(s) for name, s in self.shapes.items()}


class TrainingState:
    """Every worker holds all parameters and gradients, and the moments of its own shard only."""

    def __init__(self, layout: Layout, moments: int, device: Device | None, rank: int, workers: int) -> None:
        if device is not None and device.view(device.allocate((ROW,), np.dtype(np.float32)), 0, (1,)) is None:
            device = None
        self.layout = layout
        self.device = device
        self.shard_size = _round_up(layout.size, ROW * workers) // workers
        self.shard_start = rank * self.shard_size
        self.parameters = self._zeros(self.shard_size * workers)
        self.gradients = self._zeros(self.shard_size * workers)
        self.moments = [self._zeros(self.shard_size) for _ in range(moments)]
        self.parameter_views = self._views(self.parameters)
        self.gradient_views = self._views(self.gradients)

    def _views(self, whole: Any) -> dict[str, Any]:
        return {name: self.view(whole, self.layout.starts[name], shape) for name, shape in self.layout.shapes.items()}

    def _zeros(self, size: int) -> Any:
        spare = np.zeros(size + ALIGNMENT, np.float32)  # A vector that spans two cache lines is slow.
        return move(spare[-spare.ctypes.data % ALIGNMENT // 4 :][:size], self.device)

    def view(self, whole: Any, start: int, shape: tuple[int, ...]) -> Any:
        if self.device is None:
            return whole[start : start + math.prod(shape)].reshape(shape)
        return self.device.view(whole, start, shape)

    def shard(self) -> list[Any]:
        """This worker's parameters, and then their moments."""
        return [self.view(self.parameters, self.shard_start, (self.shard_size,)), *self.moments]

    def write(self, name: str, data: Array) -> None:
        assign(self.parameter_views[name], np.require(data, np.float32, ["C", "A"]))
