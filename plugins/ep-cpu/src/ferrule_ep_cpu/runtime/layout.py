"""The structs and codes that a host and native code share. Every field is 64 bits wide."""

from __future__ import annotations

import ctypes
import enum
from typing import Any

WORD = 8
MAX_THREADS = 512
# About a millisecond, which bridges the Python between two runs; and just long enough to see a run start.
LONG_SPIN = 40_000
SHORT_SPIN = 1_000
# Under this many bytes and multiplications, waking a thread costs more than it saves.
PARALLEL_WORK = 200_000

# A kernel is `(frame, operand table, task, scratch) -> i64`. Given this task, it returns how many there are.
COUNT_TASKS = -1


def _words(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names]


class Tensor(ctypes.Structure):
    """An input or an output. `shape` is the address of `rank` sizes, and `dtype` is ONNX's code."""

    _fields_ = _words("data", "shape", "rank", "dtype")


class Arena(ctypes.Structure):
    """The memory that a run takes its buffers from."""

    _fields_ = _words("base", "size", "used")


class Frame(ctypes.Structure):
    """One run's state. Its registers follow it, and its fields are registers too."""

    _fields_ = _words(
        # The host sets these.
        "instructions",
        "kernels",  # The address of their addresses.
        "tensors",
        "input_count",
        "arena",
        "gap",  # Bytes to leave unused after each buffer.
        "pool",
        "threads",
        "idle_spins",  # How long workers look for more after this run.
        "stop",  # The address of a flag, or 0.
        "clock",  # A function that returns ticks.
        "pause_after",  # Ticks, or 0 for never.
        "only_prologue",
        "seed",  # For random operators.
        # Where the run goes on, or the instruction that failed.
        "position",
        "needed",  # Bytes, after `NEEDS_MEMORY`.
        "failed_check",  # A kernel's check, plus one,
        "found",  # the element that it refused,
        "limit",  # and the size that this was held against.
        "scratch",
        "scratch_capacity",
        "scratch_stride",
    )


HEADER_WORDS = ctypes.sizeof(Frame) // WORD


def register(field: Any) -> int:
    """The number of a field of `Frame`."""
    return field.offset // WORD


class Status(enum.IntEnum):
    """Why native code has returned. After the last three, the host calls it again to go on."""

    DONE = 0
    FAILED = 1  # A guard, or a kernel's check.
    STOPPED = 2
    NEEDS_MEMORY = 3
    NEEDS_HOST = 4  # For a `Call`.
    PAUSED = 5


class Op(enum.IntEnum):
    """An instruction's first word. The others are registers, unless they are in capitals."""

    FINISH = 0
    END_PROLOGUE = 1
    READ_SHAPE = 2  # TENSOR, DTYPE, RANK, first size
    READ_DATA = 3  # TENSOR, target
    WRITE_SHAPE = 4  # TENSOR, RANK, first size
    WRITE_DATA = 5  # TENSOR, source
    SUM = 6  # target, WRAPS, TERMS, then for each: FACTOR, FACTOR AS A DOUBLE, COUNT, factors
    FLOORDIV = 7  # target, a, b
    MIN = 8  # target, a, b
    MAX = 9  # target, a, b
    MOVE = 10  # target, source
    CHECK = 11  # source, RELATION
    RESET = 12  # first slot, COUNT. A slot is an address, followed by a capacity.
    ALLOC = 13  # COUNT, then for each: slot, size
    GROW = 14  # slot, size
    LAUNCH = 15  # KERNEL, SIZES, BUFFERS, then (register, OFFSET) for each size, backwards, and for each buffer
    LOAD = 16  # target, address, BITS, IS SIGNED
    STORE = 17  # BYTE OF THE FRAME, BYTES, source
    ADDRESS = 18  # target, the register to point at
    JUMP = 19  # POSITION
    JUMP_UNLESS = 20  # source, POSITION. It goes on if the source is above 0.
    HOST = 21


RELATIONS = ("==", "!=", ">=")

_CACHE_LINES = 16  # Words. Those that different threads write lie this far apart.


class Pool(ctypes.Structure):
    _fields_ = [
        *_words("generation"),  # Changes with each launch that workers may join.
        *_words("function", "frame", "operands", "first_task", "threads", "idle_spins"),
        *_words("give_way"),  # The system's function that gives up the processor.
        ("_", ctypes.c_int64 * (_CACHE_LINES - 8)),
        ("busy", ctypes.c_int64 * _CACHE_LINES),
        ("done", ctypes.c_int64 * _CACHE_LINES),
        ("ranges", ctypes.c_int64 * _CACHE_LINES * MAX_THREADS),  # For each thread, the tasks that it has yet to start.
    ]


RANGE_BYTES = _CACHE_LINES * WORD
