"""What the launch plan needs of a driver."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.graph import Array
from ferrule.providers import Buffer, Device
from ferrule.toolkit import debug
from ferrule_simt.calls import DeviceCall, DeviceKernel
from ferrule_simt.memory import MemoryPool, Pointer, SimtBuffer
from ferrule_simt.target import SimtTarget

_POISON = 0xFF  # As a float, NaN.


class BoundLaunch(NamedTuple):
    function: Any  # From `SimtDevice.load`.
    groups: int
    pointers: list[Pointer]
    numbers: list[int]


def program_text(target: SimtTarget, calls: Iterable[DeviceCall]) -> str:
    texts = dict.fromkeys(call.text for call in calls if isinstance(call, DeviceKernel))
    return "\n".join([target.header, *texts])


class SimtDevice(Device):
    """A device with one queue, which runs its work in order."""

    target: SimtTarget
    pool: MemoryPool
    buffer_type = SimtBuffer
    replays_repeats = False  # Whether a run that repeats is recorded without being asked for.

    @abc.abstractmethod
    def load(self, calls: Sequence[DeviceCall]) -> list[Any]:
        """Build the calls. Each result is launched by one thread at a time."""

    @abc.abstractmethod
    def launch(self, launches: Sequence[BoundLaunch]) -> None:
        """Queue the launches."""

    @abc.abstractmethod
    def record(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        """A function that queues the launches with the least work for the host. It runs nothing yet."""

    @abc.abstractmethod
    def time(self, launches: Sequence[BoundLaunch]) -> list[float]:
        """Run the launches, and give the seconds that each took on the device."""

    @abc.abstractmethod
    def copy_in(self, target: SimtBuffer, source: Array) -> None:
        """Queue a copy of bytes, which the caller may change at once."""

    @abc.abstractmethod
    def copy_across(self, target: SimtBuffer, source: SimtBuffer) -> None:
        """Queue a copy between buffers that do not overlap."""

    @abc.abstractmethod
    def copy_out(self, target: Array, source: SimtBuffer) -> None:
        """Copy bytes once the queue's work is done, and wait for that."""

    def wait_for(self, buffers: Iterable[Any]) -> None:
        """Order the queue after work on these buffers in other queues. The caller synchronises before it returns."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> SimtBuffer:
        dtype = np.dtype(dtype)
        if dtype.hasobject or dtype.kind in "SUT" or min(shape, default=0) < 0:
            raise InvalidArgument(f"{self} cannot hold a {dtype.name} tensor of shape {list(shape)}")
        buffer = self.buffer_type(self, shape, dtype, self.pool.take(math.prod(map(int, shape)) * dtype.itemsize))
        if buffer.nbytes and debug.enabled("poison"):
            self.copy_in(buffer, np.full(buffer.nbytes, _POISON, np.uint8))
        return buffer

    def write(self, target: Buffer, source: Array | Buffer) -> None:
        assert isinstance(target, SimtBuffer)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise InvalidArgument(
                f"{source.dtype.name}{list(source.shape)} cannot be copied to {target.dtype.name}{list(target.shape)}"
            )
        if not target.nbytes:
            return
        if target.device is not self:
            target.device.write(target, source)
        elif not isinstance(source, SimtBuffer):
            self.copy_in(target, np.ascontiguousarray(source).reshape(-1).view(np.uint8))
            if target.block.is_shared:
                self.synchronize()
        elif source.start != target.start:
            self.wait_for([source])
            self.copy_across(target, self._duplicate(source) if source.overlaps(target) else source)
            if source.device is not self or source.block.is_shared or target.block.is_shared:
                self.synchronize()

    def _duplicate(self, source: SimtBuffer) -> SimtBuffer:
        copy = self.allocate(source.shape, source.dtype)
        self.copy_across(copy, source)
        return copy

    def download(self, source: Buffer) -> Array:
        assert isinstance(source, SimtBuffer)
        result = np.empty(source.shape, source.dtype)
        if source.nbytes:
            self.wait_for([source])
            self.copy_out(result.reshape(-1).view(np.uint8), source)
        return result

    def view(self, whole: Buffer, start: int, shape: tuple[int, ...]) -> SimtBuffer:
        assert isinstance(whole, SimtBuffer)
        if start < 0 or start + math.prod(shape) > math.prod(whole.shape):
            raise InvalidArgument(f"a view of shape {list(shape)} from {start} on does not fit {list(whole.shape)}")
        offset = whole.offset + start * whole.dtype.itemsize
        return self.buffer_type(whole.device, shape, whole.dtype, whole.block, offset)
