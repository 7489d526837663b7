"""A compiled model's shared library, called through `ferrule.h`."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import errors
from ferrule.graph import Array, DType
from ferrule.module import Run, stopped

MAX_RANK = 16

_STOPPED = 7
_ERRORS = {2: errors.InvalidArgument, 3: errors.NoSuchFile, 4: errors.InvalidArgument, 6: errors.InvalidArgument}


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * MAX_RANK),
    ]


class _Options(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_size_t),
        ("threads", ctypes.c_size_t),
        ("cpu", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
    ]


class _RunOptions(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_size_t),
        ("stop", ctypes.c_void_p),
        ("error", ctypes.c_char_p),
        ("error_size", ctypes.c_size_t),
    ]


_TENSORS = [ctypes.POINTER(_Tensor), ctypes.c_size_t]
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "ferrule_open": (ctypes.c_int32, [ctypes.c_char_p, ctypes.POINTER(_Options), ctypes.POINTER(ctypes.c_void_p)]),
    "ferrule_close": (None, [ctypes.c_void_p]),
    "ferrule_cpu": (ctypes.c_char_p, [ctypes.c_void_p]),
    "ferrule_measure": (ctypes.c_int32, [ctypes.c_void_p, *_TENSORS, *_TENSORS]),
    "ferrule_run": (ctypes.c_int32, [ctypes.c_void_p, *_TENSORS, *_TENSORS, ctypes.POINTER(_RunOptions)]),
    "ferrule_free": (None, [ctypes.c_void_p]),
    "ferrule_last_error": (ctypes.c_char_p, []),
}

_builds: dict[Path, list[str]] = {}  # The digests of the libraries that this process has loaded from each path.


def _load(path: Path, digest: str) -> ctypes.CDLL:
    """The system knows a loaded library by its path, so one that was compiled anew there needs another spelling."""
    seen = _builds.setdefault(path, [])
    if digest not in seen:
        seen.append(digest)
    library = ctypes.CDLL(os.path.join(path.parent, *["."] * seen.index(digest), path.name))
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    return library


class LibraryProgram:
    """Runs as a `Program` does. Raises OSError if the system cannot load the library."""

    def __init__(self, path: Path, digest: str, output_count: int, threads: int, cpu: str) -> None:
        self._library = _load(path, digest)
        self._output_count = output_count
        self._model = ctypes.c_void_p()
        options = _Options(ctypes.sizeof(_Options), threads, cpu.encode(errors="replace"))
        self._check(self._library.ferrule_open(os.fsencode(path.parent), options, self._model))
        # At exit, other threads may still be running the model.
        weakref.finalize(self, self._library.ferrule_close, self._model).atexit = False
        self.cpu: str = self._library.ferrule_cpu(self._model).decode()

    def run(self, inputs: list[Any], run: Run | None = None, targets: Sequence[Any] | None = None) -> list[Any]:
        given = (_Tensor * len(inputs))()
        for tensor, x in zip(given, inputs, strict=True):
            tensor.data = x.ctypes.data
            tensor.bytes = x.nbytes
            tensor.type = DType.from_numpy(x.dtype)
            tensor.rank = x.ndim
            tensor.shape[: x.ndim] = x.shape[:MAX_RANK]
        outputs = (_Tensor * self._output_count)()
        tensors = given, len(given), outputs, len(outputs)
        self._check(self._library.ferrule_measure(self._model, *tensors))
        targets = targets or ()
        results = [_place(tensor, targets[n] if n < len(targets) else None) for n, tensor in enumerate(outputs)]
        options = None if run is None else _RunOptions(ctypes.sizeof(_RunOptions), run.stop_address)
        self._check(self._library.ferrule_run(self._model, *tensors, options))
        return [self._adopt(tensor) if x is None else x for tensor, x in zip(outputs, results, strict=True)]

    def _adopt(self, tensor: _Tensor) -> Array:
        """An output that the library allocated."""
        memory = (ctypes.c_char * tensor.bytes).from_address(tensor.data)
        weakref.finalize(memory, self._library.ferrule_free, tensor.data).atexit = False
        return np.ndarray(tensor.shape[: tensor.rank], DType(tensor.type).numpy, memory)

    def _check(self, status: int) -> None:
        if status == _STOPPED:
            raise stopped()
        if status:
            raise _ERRORS.get(status, errors.Fail)(self._library.ferrule_last_error().decode(errors="replace"))


def _place(tensor: _Tensor, target: Any) -> Array | None:
    """Give an output its memory, unless its shape depends on data."""
    if tensor.rank < 0:
        return None
    shape = tuple(tensor.shape[: tensor.rank])
    dtype = DType(tensor.type).numpy
    fits = isinstance(target, np.ndarray) and (target.shape, target.dtype) == (shape, dtype) and target.flags.carray
    result = target if fits else np.empty(shape, dtype)
    tensor.data = result.ctypes.data
    return result
