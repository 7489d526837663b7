"""A session's stream, and its copies to and from the host, which go through pinned memory."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import numpy as np

from ferrule.graph import Array
from ferrule_ep_cuda.handles import Handle, on_device
from ferrule_ep_cuda.libraries import cuda

STAGING_BYTES = 8 << 20
_NOT_READY = 600  # Of cudaError_t.


class Stream:
    def __init__(self, index: int, address: int | None) -> None:
        runtime = cuda.runtime
        self.index = index
        self._lock = threading.RLock()
        with on_device(index):
            # A blocking stream keeps in order with the default one, which PyTorch and CuPy use unless told otherwise.
            own = address is None
            address = runtime.streamCreateWithFlags(runtime.streamDefault) if address is None else address
            self._handle = Handle(address, runtime.streamDestroy if own else None)
            self._event = Handle(runtime.eventCreateWithFlags(runtime.eventDisableTiming), runtime.eventDestroy)
            self._pinned = Handle(runtime.hostAlloc(STAGING_BYTES, runtime.hostAllocPortable), runtime.freeHost)
        self.address: int = address
        self._staging = np.ctypeslib.as_array((ctypes.c_uint8 * STAGING_BYTES).from_address(self._pinned.address))
        self._staged = 0  # Queued copies may still read this much of the staging memory.

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock, on_device(self.index):
            yield

    def synchronize(self) -> None:
        with self.held():
            cuda.runtime.streamSynchronize(self.address)
            self._staged = 0

    def precede(self, other: Stream) -> None:
        """What is queued on `other` from now on waits for what is queued here now."""
        with self.held():
            cuda.runtime.eventRecord(self._event.address, self.address)
            cuda.runtime.streamWaitEvent(other.address, self._event.address)

    def follow(self, other: int) -> None:
        """What is queued here from now on waits for what is queued now on another stream of this GPU."""
        with self.held():
            cuda.runtime.eventRecord(self._event.address, other)
            cuda.runtime.streamWaitEvent(self.address, self._event.address)

    def is_idle(self) -> bool:
        with self.held():
            if cuda.runtime.streamQuery(self.address) == _NOT_READY:
                return False
            self.synchronize()  # It raises what the query only returned.
            return True

    def copy_in(self, target: int, source: Array) -> None:
        with self.held():
            for start in range(0, source.size, STAGING_BYTES):
                part = source[start : start + STAGING_BYTES]
                if self._staged + part.size > STAGING_BYTES:
                    self.synchronize()
                self._staging[self._staged : self._staged + part.size] = part
                self._copy(target + start, self._pinned.address + self._staged, part.size, "memcpyHostToDevice")
                self._staged += part.size

    def copy_across(self, target: int, source: int, nbytes: int) -> None:
        with self.held():
            self._copy(target, source, nbytes, "memcpyDeviceToDevice")

    def copy_out(self, target: Array, source: int) -> None:
        with self.held():
            for start in range(0, target.size, STAGING_BYTES):
                part = target[start : start + STAGING_BYTES]
                self._copy(self._pinned.address, source + start, part.size, "memcpyDeviceToHost")
                self.synchronize()
                part[:] = self._staging[: part.size]

    def _copy(self, target: int, source: int, nbytes: int, kind: str) -> None:
        cuda.runtime.memcpyAsync(target, source, nbytes, getattr(cuda.runtime, kind), self.address)
