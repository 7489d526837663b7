"""The words that Python and native code share. Each is an int64."""

from __future__ import annotations

import enum


class Frame(enum.IntEnum):
    """One run's state. After these come the addresses of inputs and outputs, then other addresses and sizes."""

    FAILED_CHECK = 0  # Its number plus one.
    FOUND = 1
    LIMIT = 2
    THREADS = 3
    SCRATCH = 4
    SCRATCH_STRIDE = 5
    STEPS = 6  # The address of (function, operand table) pairs.
    FIRST_STEP = 7
    LAST_STEP = 8  # One past it.
    EXTERNALS = 9
    POOL = 10
    IDLE_SPINS = 11  # How long workers look for more after this run.
    HEADER = 12


class Pool(enum.IntEnum):
    """Words that different threads write lie in different cache lines."""

    GENERATION = 0  # Changes with each step that workers may join.
    FUNCTION = 1
    FRAME = 2
    OPERANDS = 3
    FIRST_TASK = 4
    THREADS = 5
    YIELD = 6  # The system's function that gives up the processor.
    IDLE_SPINS = 7
    BUSY = 16
    DONE = 32
    RANGES = 48  # One for each thread, `RANGE_STRIDE` apart: the tasks that it has yet to start.


RANGE_STRIDE = 16
MAX_THREADS = 512
# About a millisecond, which bridges the Python between two runs; and just long enough to see a run start.
LONG_SPIN, SHORT_SPIN = 40_000, 1_000

# A kernel is `(frame, operand table, task, scratch) -> i64`. Given this task, it returns how many there are.
COUNT_TASKS = -1
