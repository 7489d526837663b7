"""What an engine provider needs to work in the CUDA provider's memory and on its stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

from ferrule.providers import Device
from ferrule_ep_cuda.discovery import device_names, require_device
from ferrule_ep_cuda.libraries import cuda

if TYPE_CHECKING:
    from ferrule_ep_cuda.stream_device import StreamDevice

__all__ = ["device_identity", "device_names", "stream_of"]


def device_identity(index: int) -> str:
    """The GPU's name and architecture, and the driver's version."""
    require_device(index)
    found = cuda.runtime.getDeviceProperties(index)
    return f"{found['name']!r} sm_{found['major']}{found['minor']} {cuda.runtime.driverGetVersion()}"


@contextlib.contextmanager
def stream_of(device: Device | None, buffers: Iterable[Any] = ()) -> Iterator[int]:
    """Makes the CUDA provider's `device` current, and gives the address of its stream to this thread alone.

    Work on the stream starts after that on `buffers`, and is done when the block ends.
    """
    own = cast("StreamDevice", device)
    own.wait_for(buffers)
    with own.stream.held():
        yield own.stream.address
        own.synchronize()
