"""The driver's objects, which are destroyed when Python drops them, and the device that is current."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ferrule.errors import EPFail, Fail
from ferrule_ep_cuda.libraries import cuda

MEMORY_ADVICE = "Use a smaller batch, free other memory on the GPU, or raise gpu_mem_limit if you set it."
_NO_MEMORY = 2  # In the runtime's errors and in the driver's.

_thread = threading.local()
# Waiting for a whole device would spoil any capture on it.
_no_capture = threading.RLock()


class Handle:
    """`owner` is kept alive with it."""

    def __init__(self, address: int, destroy: Callable[[int], Any] | None = None, owner: object = None) -> None:
        self.address = address
        self.owner = owner
        if destroy is not None:
            # At exit the driver may be gone, and it frees everything anyway.
            weakref.finalize(self, _destroy, destroy, address, getattr(_thread, "index", None)).atexit = False


def _destroy(destroy: Callable[[int], Any], address: int, index: int | None) -> None:
    """The collector's thread may have no context, and the runtime would then make one on the first GPU."""
    if (deferred := getattr(_thread, "deferred", None)) is not None:
        deferred.append((destroy, address, index))
        return
    # After a fault on the device, every call fails.
    with (
        contextlib.suppress(RuntimeError, Fail, EPFail),
        contextlib.nullcontext() if index is None else on_device(index),
    ):
        destroy(address)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The collector may run at any time, and freeing memory would spoil this thread's capture."""
    deferred: list[tuple[Callable[[int], Any], int, int | None]] = []
    _thread.deferred = deferred
    try:
        with _no_capture:
            yield
    finally:
        _thread.deferred = None
        for arguments in deferred:
            _destroy(*arguments)


def _primary_context(index: int) -> int:
    """The one that the runtime, CuPy and PyTorch use."""
    if index not in cuda.contexts:
        driver = cuda.driver_library
        device = ctypes.c_int()
        context = ctypes.c_void_p()
        status = (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        )
        if status:
            raise cuda.driver.CUDADriverError(status)
        cuda.contexts[index] = context.value or 0
    return cuda.contexts[index]


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    """The thread's own context comes back afterwards. Going back with `cudaSetDevice` would make one if it had none."""
    driver = cuda.driver
    outer = getattr(_thread, "index", None)
    try:
        previous = driver.ctxGetCurrent()
        driver.ctxSetCurrent(_primary_context(index))
        _thread.index = index
        try:
            yield
        finally:
            _thread.index = outer
            driver.ctxSetCurrent(previous)
    except (cuda.runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        if error.status == _NO_MEMORY:
            raise Fail(f"the GPU cuda:{index} is out of memory. {MEMORY_ADVICE}") from error
        raise EPFail(f"the GPU cuda:{index} failed: {error}. Restart the process if further calls fail.") from error


def settle(index: int) -> None:
    """Wait for every stream, those of other libraries too."""
    with _no_capture, on_device(index):
        cuda.runtime.deviceSynchronize()


def reserve(index: int, nbytes: int) -> Handle:
    try:
        with on_device(index):
            return Handle(cuda.runtime.malloc(nbytes), cuda.runtime.free)
    except Fail as error:
        raise MemoryError(str(error)) from error
