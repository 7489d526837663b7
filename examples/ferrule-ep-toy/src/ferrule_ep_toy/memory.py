"""The device's memory. The core sees only buffers, and copies through the device."""

from typing import Any

import numpy as np

from ferrule.providers import Buffer, Device


class ToyBuffer(Buffer):
    def __init__(self, device: Device, cells: np.ndarray) -> None:
        super().__init__(device, cells.shape, cells.dtype)
        self.cells = cells  # A real buffer holds a handle from the driver.

    def __dlpack__(self, **options: Any) -> Any:
        return self.cells.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.cells.__dlpack_device__()


class ToyDevice(Device):
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> ToyBuffer:
        return ToyBuffer(self, np.empty(shape, dtype))

    def write(self, target: ToyBuffer, source: np.ndarray | ToyBuffer) -> None:
        target.cells[...] = source.cells if isinstance(source, ToyBuffer) else source

    def download(self, source: ToyBuffer) -> np.ndarray:
        return source.cells.copy()
