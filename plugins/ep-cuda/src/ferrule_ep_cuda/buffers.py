"""Tensors on a GPU, and how they pass to and from other libraries with no copy."""

from __future__ import annotations

from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_cuda.handles import Handle
from ferrule_ep_cuda.libraries import cuda
from ferrule_ep_cuda.stream_device import StreamDevice
from ferrule_simt import MemoryBlock, SimtBuffer

_DLPACK_CUDA = 2


class CudaBuffer(SimtBuffer):
    device: StreamDevice

    def data_ptr(self) -> int:
        return self.block.memory.address + self.offset

    @property
    def start(self) -> tuple[int, int]:
        return 0, self.data_ptr()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device.index

    def __dlpack__(self, **options: Any) -> Any:
        cupy = cuda.cupy
        stream = self.device.stream
        self.block.is_exported = True
        # CuPy makes the consumer's stream wait for its current one.
        with stream.held(), cupy.cuda.Stream.from_external(stream):
            memory = cupy.cuda.UnownedMemory(self.data_ptr(), self.nbytes, self, self.device.index)
            return cupy.ndarray(self.shape, self.dtype, cupy.cuda.MemoryPointer(memory, 0)).__dlpack__(**options)


def import_tensor(device: StreamDevice, tensor: Any) -> CudaBuffer:
    # The producer makes CuPy's current stream wait for its own. For a CuPy array, those two are one.
    with device.stream.held():
        array = cuda.cupy.from_dlpack(tensor)
        device.stream.follow(cuda.cupy.cuda.get_current_stream().ptr)
    if not array.flags.c_contiguous:
        raise InvalidArgument(f"a GPU tensor of shape {list(array.shape)} is not contiguous. Make it so first.")
    return wrap(device, array.data.ptr, array.shape, array.dtype, array)


def wrap(device: StreamDevice, address: int, shape: tuple[int, ...], dtype: Any, owner: object = None) -> CudaBuffer:
    buffer = CudaBuffer(device, shape, dtype, MemoryBlock(Handle(address, owner=owner), 0))
    if address % buffer.dtype.alignment:
        raise InvalidArgument(f"the address {address:#x} is not aligned for {buffer.dtype.name}")
    return buffer
