"""`cupy.ndarray` and DLPack, with CuPy's rule: both ways, order is kept against its current stream."""

import threading
from types import SimpleNamespace

import numpy as np


def namespace(runtime):
    current = type("Current", (threading.local,), {"ptr": 0})()

    class Stream:
        @classmethod
        def from_external(cls, obj):
            stream = cls()
            version, stream.ptr = obj.__cuda_stream__()
            assert version == 0
            return stream

        def __enter__(self):
            self._outer, current.ptr = current.ptr, self.ptr

        def __exit__(self, *_):
            current.ptr = self._outer

    class UnownedMemory:
        def __init__(self, ptr, size, owner, device_id=-1):
            self.ptr, self.owner, self.device_id = ptr, owner, device_id
            runtime.view(ptr, size)

    class MemoryPointer:
        def __init__(self, mem, offset):
            self.mem, self.ptr = mem, mem.ptr + offset

    class ndarray:
        def __init__(self, shape, dtype=float, memptr=None):
            self.shape, self.dtype, self.data = shape, np.dtype(dtype), memptr
            self.flags = SimpleNamespace(c_contiguous=True)

        def __dlpack_device__(self):
            return 2, self.data.mem.device_id

        def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
            if stream != current.ptr:
                event = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
                runtime.eventRecord(event, current.ptr)
                runtime.streamWaitEvent(stream or runtime.default_stream(), event)
            return self

    def from_dlpack(array):
        return array.__dlpack__(stream=current.ptr)

    def get_current_stream(device_id=-1):
        return SimpleNamespace(ptr=current.ptr)

    cuda = SimpleNamespace(
        get_current_stream=get_current_stream, Stream=Stream, UnownedMemory=UnownedMemory, MemoryPointer=MemoryPointer
    )
    return SimpleNamespace(cuda=cuda, ndarray=ndarray, from_dlpack=from_dlpack)
