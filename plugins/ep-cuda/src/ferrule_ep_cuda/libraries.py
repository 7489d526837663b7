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
_IS_WINDOWS = sys.platform == "win32"


def _system_library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


class Libraries:
    @cached_property
    def cupy(self) -> Any:
        try:
            return importlib.import_module("cupy")
        except ImportError as error:
            problem = "is not installed" if error.name == "cupy" else f"cannot be imported ({error})"
            raise EPFail(f"CuPy {problem}. {INSTALL}") from error

    @cached_property
    def has_cupy(self) -> bool:
        return importlib.util.find_spec("cupy") is not None

    @cached_property
    def has_driver(self) -> bool:
        return self.driver_library is not None

    @cached_property
    def driver_library(self) -> Any:
        """For the calls that CuPy lacks."""
        return _system_library("nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1")

    @cached_property
    def nvml(self) -> Any:
        return _system_library("nvml.dll" if _IS_WINDOWS else "libnvidia-ml.so.1")

    @cached_property
    def contexts(self) -> dict[int, int]:
        """The primary context of each GPU in use."""
        return {}

    @cached_property
    def verdicts(self) -> dict[Any, bool]:
        """Of the checks on first use."""
        return {}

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
        """cuBLASLt, which CuPy does not wrap."""
        try:
            return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublasLt").abs_path)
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
