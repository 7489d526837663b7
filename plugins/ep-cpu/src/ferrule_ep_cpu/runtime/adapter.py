"""The native side of Python as a host. Only this knows how CPython and NumPy lay out their objects."""

from __future__ import annotations

import ctypes
import sys
import time

from ferrule_ep_cpu.llvm.ir import IrFunction
from ferrule_ep_cpu.runtime.layout import WORD, Frame, Tensor
from ferrule_ep_cpu.runtime.workers import field

_TUPLE_LENGTH = object.__basicsize__
_TUPLE_ITEMS = tuple.__basicsize__
_ARRAY_DATA = object.__basicsize__
_ARRAY_RANK = _ARRAY_DATA + WORD
_ARRAY_SHAPE = _ARRAY_RANK + WORD


def _enter() -> IrFunction:
    """`(frame, tuple of the input arrays and then the given outputs)` starts a run. Python would take 1 µs an array."""
    f = IrFunction("enter", ["ptr", "ptr"])
    frame, arrays = f.parameters
    tensors = f.load(field(frame, Frame.tensors), "ptr")
    inputs = f.load(field(frame, Frame.input_count), "i64")
    with f.loop(0, f.load(arrays.at(_TUPLE_LENGTH), "i64")) as n:
        array = f.load(arrays.at(_TUPLE_ITEMS + WORD * n), "ptr")
        tensor = tensors.at(n * ctypes.sizeof(Tensor))
        f.store(field(tensor, Tensor.data), f.load(array.at(_ARRAY_DATA), "ptr"))
        with f.when(n < inputs):
            f.store(field(tensor, Tensor.shape), f.load(array.at(_ARRAY_SHAPE), "ptr"))
            f.store(field(tensor, Tensor.rank), f.load(array.at(_ARRAY_RANK), "i32").convert("sext", "i64"))
    f.store(field(frame, Frame.position), 0)
    f.leave(f.call("run", frame))
    return f


def _clock() -> IrFunction:
    f = IrFunction("ticks", [])
    now = f.variable(f.const(0, "i64", 2))
    if sys.platform == "win32":
        f.call("QueryPerformanceCounter", now.address, result="i32")
        f.leave(now.get().lane(0))
    else:
        f.call("clock_gettime", f.const(time.CLOCK_MONOTONIC, "i32"), now.address, result="i32")
        f.leave(now.get().lane(0) * 10**9 + now.get().lane(1))
    return f


def ticks_per_second() -> int:
    return round(1 / time.get_clock_info("perf_counter").resolution) if sys.platform == "win32" else 10**9


def adapter_functions() -> list[IrFunction]:
    return [_enter(), _clock()]
