"""Which GPUs there are. Listing them does not start CUDA, since a process that has started it cannot fork."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator

from ferrule.errors import EPFail
from ferrule_ep_cuda.libraries import INSTALL, cuda

# Of cudaError_t.
_INSUFFICIENT_DRIVER = 35
_NO_DEVICE = 100
_LONGEST_TEXT = 96  # Of a name or a UUID in NVML.
_NO_GPU = "the NVIDIA driver sees no GPU. Check nvidia-smi, and CUDA_VISIBLE_DEVICES if it is set"


def device_names() -> list[str]:
    if not cuda.has_driver:
        also = "" if cuda.has_cupy else f". CuPy is missing too. {INSTALL}"
        raise EPFail(f"no NVIDIA driver is installed. Install one, or give the container the GPU (--gpus all){also}")
    if not cuda.has_cupy:
        raise EPFail(f"CuPy is not installed. {INSTALL}")
    found = _managed_devices()
    if found is None:  # A container may be given CUDA without the management library.
        return [cuda.runtime.getDeviceProperties(n)["name"].decode(errors="replace") for n in range(_device_count())]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name for _, name in found] if chosen is None else list(_visible(found, chosen))
    if not names:
        raise EPFail(_NO_GPU)
    return names


def _managed_devices() -> list[tuple[str, str]] | None:
    """The UUID and the name of each, from NVML."""
    nvml = cuda.nvml
    if nvml is None or nvml.nvmlInit_v2():
        return None
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(nvml.nvmlShutdown)
        found = []
        for index in itertools.count():
            device = ctypes.c_void_p()
            if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)):
                break
            uuid, name = (ctypes.create_string_buffer(_LONGEST_TEXT) for _ in range(2))
            nvml.nvmlDeviceGetUUID(device, uuid, _LONGEST_TEXT)
            nvml.nvmlDeviceGetName(device, name, _LONGEST_TEXT)
            found.append((uuid.value.decode(errors="replace"), name.value.decode(errors="replace")))
    return found or None


def _visible(devices: list[tuple[str, str]], chosen: str) -> Iterator[str]:
    """As CUDA reads the list: numbers or the starts of UUIDs, up to the first that names nothing."""
    for entry in map(str.strip, chosen.split(",")):
        if entry.startswith("MIG-"):
            yield "a MIG instance"
            continue
        names = [
            name for n, (uuid, name) in enumerate(devices) if entry == str(n) or (entry and uuid.startswith(entry))
        ]
        if len(names) != 1:
            return
        yield from names


def _device_count() -> int:
    runtime = cuda.runtime
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER:
            version = runtime.driverGetVersion()
            raise EPFail(
                f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, which is too old for this "
                "CuPy. Update the driver, or with one for CUDA 12, install ferrule-ep-cuda[cuda12]"
            ) from error
        if error.status != _NO_DEVICE:
            raise EPFail(
                f"the NVIDIA driver failed ({error}). Check that nvidia-smi works, and that this process was not "
                "forked from one that had used CUDA"
            ) from error
        count = 0
    if not count:
        raise EPFail(_NO_GPU)
    return count


def require_device(index: int) -> None:
    """This starts CUDA."""
    if not 0 <= index < (count := _device_count()):
        raise EPFail(f"device_id is {index}, but the GPUs are numbered 0 to {count - 1}")
