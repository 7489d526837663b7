"""Memory other than the host's, and how tensors get there and back."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.graph import Array


@dataclass(frozen=True)
class DeviceInfo:
    """What a plugin's probe found."""

    kind: str  # "gpu", "npu" or "cpu"
    name: str = ""


class Buffer:
    """A dense, row-major tensor in a device's memory. Subclasses add the handle, and DLPack's two methods."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.device = device
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.device.download(self), dtype)

    def overlaps(self, other: Buffer) -> bool:
        """Whether the two share memory. Override it if buffers can be views, or wrap the caller's memory."""
        return self is other

    def data_ptr(self) -> int:
        raise InvalidArgument(f"a tensor on {self.device} has no address")


class Exchange(abc.ABC):
    """Collectives between the workers of a training job, on flat float32 tensors.

    Every worker makes the same calls in the same order. `whole` has as many equal parts as there are workers, and
    each worker owns the part at its rank. Both calls work in place, in order with the device's other work.
    """

    @abc.abstractmethod
    def reduce_scatter(self, whole: Any) -> None:
        """This worker's part becomes the sum of that part over all workers. The other parts become undefined."""

    @abc.abstractmethod
    def all_gather(self, whole: Any) -> None:
        """Each other part becomes what its owner holds."""

    def close(self) -> None:  # noqa: B027
        """Release the connection."""


class Device(abc.ABC):
    """One memory. Two devices with the same name and index must accept each other's buffers."""

    def __init__(self, name: str, index: int = 0) -> None:
        self.name = name
        self.index = index

    def __str__(self) -> str:
        return f"{self.name}:{self.index}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and (self.name, self.index) == (other.name, other.index)

    def __hash__(self) -> int:
        return hash((self.name, self.index))

    @abc.abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer: ...

    @abc.abstractmethod
    def write(self, target: Buffer, source: Array | Buffer) -> None:
        """Copy from a C-contiguous host array, or from a buffer of this device, of the same type and shape."""

    @abc.abstractmethod
    def download(self, source: Buffer) -> Array:
        """A new host array, once all work that writes `source` is done."""

    def upload(self, source: Array | Buffer) -> Buffer:
        target = self.allocate(source.shape, source.dtype)
        self.write(target, source)
        return target

    def from_dlpack(self, tensor: Any) -> Buffer:
        """A buffer that shares the memory of another library's tensor."""
        raise InvalidArgument(f"{self} cannot take a tensor through DLPack")

    def from_pointer(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """A buffer over memory that the caller owns."""
        raise InvalidArgument(f"{self} cannot take a tensor by its address")

    def view(self, whole: Buffer, start: int, shape: tuple[int, ...]) -> Buffer | None:
        """A buffer that shares the elements of `whole` from `start` on, or None if the device has no views.

        Training keeps its state on a device only if that has views. It aligns `start` to 64 elements.
        """
        return None

    def connect(self, rank: int, workers: int, share: Callable[[bytes], bytes]) -> Exchange | None:
        """The device's own collectives, or None to go through the host. `share(data)` gives all workers rank 0's."""
        return None

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all queued work."""


def move(data: Any, device: Device | None) -> Any:
    """`data` on `device`, or on the host for None. It is copied only if it lies elsewhere."""
    if isinstance(data, Buffer):
        if data.device == device:
            return data
        data = data.device.download(data)
    return device.upload(data) if device is not None and isinstance(data, np.ndarray) else data


def duplicate(data: Any) -> Any:
    """A copy of any run-time value, in the same memory."""
    if isinstance(data, np.ndarray):
        return np.array(data, order="C")
    if isinstance(data, Buffer):
        return data.device.upload(data)
    if isinstance(data, list):
        return [duplicate(item) for item in data]
    return dict(data) if isinstance(data, dict) else data


def assign(target: Array | Buffer, source: Array | Buffer) -> None:
    if isinstance(target, Buffer):
        target.device.write(target, source if isinstance(source, np.ndarray) else move(source, target.device))
    else:
        target[...] = move(source, None)


def fill(targets: Sequence[Any] | None, results: list[Any]) -> list[Any]:
    """`results`, with each that has a target copied into it and replaced by it."""
    for position, target in enumerate(targets or ()):
        if target is not None and target is not results[position]:
            assign(target, results[position])
            results[position] = target
    return results
