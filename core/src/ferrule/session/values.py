"""`OrtValue`: a tensor that may stay on a device between runs."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.model import describe
from ferrule.graph import Array, DType
from ferrule.graph.types import type_of
from ferrule.providers.devices import Buffer, Device, assign, move
from ferrule.providers.selection import open_provider, require_provider
from ferrule.session.absent import with_advice

# DLPack's device codes, and the providers that own such memory. Pinned memory is the host's.
_DLPACK_DEVICES = {1: "cpu", 3: "cpu", 2: "cuda", 13: "cuda", 4: "opencl", 10: "rocm"}
_NVIDIA = 0x10DE  # Its PCI vendor id.


@functools.cache
def find_device(name: str, index: int = 0) -> Device | None:
    """The memory of the provider of this name. None is the host's."""
    return None if name == "cpu" else open_provider(require_provider(name), {"device_id": index}).provider.device


def _device(device_type: str, device_id: int, vendor_id: int) -> Device | None:
    if vendor_id == _NVIDIA and device_type in ("gpu", "cuda"):
        return find_device("cuda", device_id)
    if vendor_id > 0:
        raise Unsupported(
            f"Ferrule finds no device by the vendor_id {vendor_id:#x}. "
            "Give its provider's name, such as 'opencl', as device_type."
        )
    return find_device(device_type, device_id)


def numpy_type(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or ONNX's code for one."""
    try:
        return (
            DType(element_type) if isinstance(element_type, int) else DType.from_numpy(np.dtype(element_type))
        ).numpy
    except (TypeError, ValueError):
        raise InvalidArgument(f"{element_type!r} is not an element type") from None


def at_address(address: int, shape: Sequence[int], dtype: np.dtype[Any], device: Device | None) -> Array | Buffer:
    """A tensor over memory that the caller owns."""
    shape = tuple(map(int, shape))
    count = math.prod(shape)
    if min(shape, default=0) < 0 or dtype.kind == "O" or (count and not address):
        raise InvalidArgument(f"no {dtype.name} tensor of shape {list(shape)} can lie at the address {address}")
    if device is not None:
        return device.from_pointer(address, shape, dtype)
    if count == 0:
        return np.empty(shape, dtype)
    memory: Any = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


@with_advice
class OrtValue:
    """`data` is a NumPy array, a device's buffer, a list, a dict or None."""

    def __init__(self, data: Any) -> None:
        self.data = data

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU, the value shares the memory of a contiguous array."""
        array = np.asarray(numpy_obj)
        return cls(
            move(np.require(array, numpy_type(array.dtype), ["C", "A"]), _device(device_type, device_id, vendor_id))
        )

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        dtype = numpy_type(onnx_element_type)
        if dtype.itemsize != data.itemsize or "O" in (dtype.kind, data.dtype.kind):
            raise InvalidArgument(f"the elements of a {data.dtype.name} array cannot be read as {dtype.name}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: None = None,
    ) -> OrtValue:
        if memory_info is not None:
            raise Unsupported("Ferrule takes no memory_info. Name the device by device_type and device_id.")
        dtype = numpy_type(element_type)
        device = _device(device_type, device_id, vendor_id)
        return cls(np.zeros(shape, dtype) if device is None else device.allocate(tuple(shape), dtype))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        """Share the memory of any tensor that has `__dlpack__`."""
        if not hasattr(data, "__dlpack_device__"):
            raise InvalidArgument(f"a {type(data).__name__} has no __dlpack__. Pass the tensor itself, not a capsule.")
        code, index = data.__dlpack_device__()
        if code not in _DLPACK_DEVICES:
            raise InvalidArgument(f"no provider owns memory of DLPack's device type {int(code)}")
        device = find_device(_DLPACK_DEVICES[code], index)
        return cls(np.from_dlpack(data) if device is None else device.from_dlpack(data))

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    @property
    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise InvalidArgument(f"this OrtValue is {self.data_type()}, not a tensor")
        return self.data

    def numpy(self) -> Array:
        return move(self._tensor, None)

    def update_inplace(self, np_arr: Array | OrtValue | None = None, *, data: Array | OrtValue | None = None) -> None:
        """`data` is onnxruntime's newer name for `np_arr`."""
        if (np_arr is None) == (data is None):
            raise TypeError("update_inplace takes exactly one array or OrtValue")
        given = np_arr if data is None else data
        source = given._tensor if isinstance(given, OrtValue) else np.asarray(given, order="C")
        if (source.shape, source.dtype) != (self._tensor.shape, self._tensor.dtype):
            raise InvalidArgument(f"an OrtValue of {type_of(self.data)} cannot be updated from {type_of(source)}")
        assign(self.data, source)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return describe(type_of(self.data))

    def element_type(self) -> int:
        return int(DType.from_numpy(self._tensor.dtype))

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._tensor.dtype.itemsize

    def data_ptr(self) -> int:
        return self.data.data_ptr() if isinstance(self.data, Buffer) else self._tensor.ctypes.data

    def device_name(self) -> str:
        return self.data.device.name if isinstance(self.data, Buffer) else "cpu"

    def has_value(self) -> bool:
        return self.data is not None

    def is_tensor(self) -> bool:
        return isinstance(self.data, np.ndarray | Buffer)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.data, list)

    def is_sparse_tensor(self) -> bool:
        return False


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copy each value into its counterpart, on any device."""
    if stream is not None:
        raise Unsupported("Ferrule copies on each provider's own stream. Leave `stream` out.")
    if len(src) != len(dst):
        raise InvalidArgument(f"there are {len(src)} values to copy, and {len(dst)} to copy into")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)
