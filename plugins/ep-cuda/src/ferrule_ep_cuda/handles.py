"""The driver's objects, which are destroyed when Python drops them, and the device that is current."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ferrule.errors import EPFail, Fail
from ferrule_ep_cuda.libraries import cuda

MEMORY_ADVICE = "Use a smaller batch, free other memory on the GPU, or raise gpu_mem_limit if you set it."
_NO_MEMORY = 2  # In the runtime's errors and in the driver's.

_thread = threading.local()


class Handle:
    """`owner` is kept alive with it."""

    def __init__(self, address: int, destroy: Callable[[int], Any] | None = None, owner: object = None) -> None:
        self.address = address
        self.owner = owner
        if destroy is not None:
            # At exit the driver may be gone, and it frees everything anyway.
            weakref.finalize(self, _destroy, destroy, address).atexit = False


def _destroy(destroy: Callable[[int], Any], address: int) -> None:
    if (deferred := getattr(_thread, "deferred", None)) is not None:
        deferred.append((destroy, address))
        return
    with contextlib.suppress(RuntimeError):  # After a fault on the device, every call fails.
        destroy(address)


@contextlib.contextmanager
def destroying_nothing() -> Iterator[None]:
    """The collector may run at any time, and freeing memory would spoil this thread's capture."""
    deferred: list[tuple[Callable[[int], Any], int]] = []
    _thread.deferred = deferred
    try:
        yield
    finally:
        _thread.deferred = None
        for destroy, address in deferred:
            _destroy(destroy, address)


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    """Setting the device also gives a new thread the context that launches need. The caller's choice comes back."""
    runtime = cuda.runtime
    try:
        previous = runtime.getDevice()
        runtime.setDevice(index)
        try:
            yield
        finally:
            if previous != index:
                runtime.setDevice(previous)
    except (runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
        if error.status == _NO_MEMORY:
            raise Fail(f"the GPU cuda:{index} is out of memory. {MEMORY_ADVICE}") from error
        raise EPFail(f"the GPU cuda:{index} failed: {error}. Restart the process if further calls fail.") from error


def reserve(index: int, nbytes: int) -> Handle:
    try:
        with on_device(index):
            return Handle(cuda.runtime.malloc(nbytes), cuda.runtime.free)
    except Fail as error:
        raise MemoryError(str(error)) from error
