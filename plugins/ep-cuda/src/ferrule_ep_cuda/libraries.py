"""CuPy and NVIDIA's libraries, each loaded when it is first needed, and what to do about one that is missing."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
import warnings
from functools import cached_property
from typing import Any

from ferrule.errors import EPFail

INSTALL = "Install ferrule-ep-cuda with the extra that matches your driver: [cuda12] or [cuda13]"
# Of cudaError_t.
_INSUFFICIENT_DRIVER = 35
_NO_DEVICE = 100


class Libraries:
    @cached_property
    def cupy(self) -> Any:
        try:
            return importlib.import_module("cupy")
        except ImportError as error:
            problem = "is not installed" if error.name == "cupy" else f"cannot be imported ({error})"
            raise EPFail(f"CuPy {problem}. {INSTALL}") from error

    @cached_property
    def has_driver(self) -> bool:
        """Much quicker than importing CuPy."""
        try:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:
            return False
        return True

    @cached_property
    def runtime(self) -> Any:
        return self.cupy.cuda.runtime

    @cached_property
    def driver(self) -> Any:
        return self.cupy.cuda.driver

    @cached_property
    def nvrtc(self) -> Any:
        try:
            self.cupy.cuda.nvrtc.getVersion()
        except (ImportError, OSError, RuntimeError) as error:
            raise EPFail(f"NVRTC cannot be loaded ({error}). {INSTALL}") from error
        return self.cupy.cuda.nvrtc

    @cached_property
    def cublas(self) -> Any:
        """The library itself, since CuPy's wrappers refuse to run while a graph is captured."""
        try:
            return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)
        except (ImportError, OSError, RuntimeError) as error:
            raise EPFail(f"cuBLAS cannot be loaded ({error}). {INSTALL}") from error

    @cached_property
    def nccl(self) -> Any:
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module("cupy.cuda.nccl")
        if not module.available:
            raise EPFail(f"NCCL cannot be loaded, and training on several GPUs needs it. {INSTALL}")
        return module


cuda = Libraries()


def device_names() -> list[str]:
    version = cuda.runtime.driverGetVersion() if cuda.has_driver else 0
    if not version:
        also = "" if importlib.util.find_spec("cupy") else f". CuPy is missing too. {INSTALL}"
        raise EPFail(f"no NVIDIA driver is installed. Install one, or give the container the GPU (--gpus all){also}")
    runtime = cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER:
            raise EPFail(
                f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, which is too old for this "
                "CuPy. Update the driver, or with one for CUDA 12, install ferrule-ep-cuda[cuda12]"
            ) from error
        if error.status != _NO_DEVICE:
            raise EPFail(f"the NVIDIA driver failed ({error}). Check that nvidia-smi works") from error
        count = 0
    if not count:
        raise EPFail("the NVIDIA driver sees no GPU. Check nvidia-smi, and CUDA_VISIBLE_DEVICES if it is set")
    return [runtime.getDeviceProperties(index)["name"].decode(errors="replace") for index in range(count)]
