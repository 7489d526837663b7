"""The process's worker threads, which all sessions share."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from pathlib import Path

from ferrule_ep_cpu.llvm import codegen, jit
from ferrule_ep_cpu.runtime.adapter import ticks_per_second
from ferrule_ep_cpu.runtime.code import runtime_code
from ferrule_ep_cpu.runtime.layout import LONG_SPIN, Pool
from ferrule_ep_cpu.runtime.memory import aligned_zeros


class WorkerPool:
    """With the native functions that start and resume a run."""

    def __init__(self, code: bytes) -> None:
        self._library = library = jit.Library(code, ["enter", "run", "ticks", "work"])
        self.enter = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(library.address("enter"))
        self.resume = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library.address("run"))
        self.clock = library.address("ticks")
        self.ticks_per_second = ticks_per_second()
        self._work = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(library.address("work"))
        self._memory = aligned_zeros(ctypes.sizeof(Pool))
        self.address = self._memory.ctypes.data
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Also after a fork, which copies no thread."""
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._memory[:] = 0
        shared = Pool.from_address(self.address)
        shared.give_way = ctypes.cast(give_way, ctypes.c_void_p).value
        shared.threads = 1
        shared.idle_spins = LONG_SPIN
        self._workers = self._wakes = self._wanted = 0
        self._asleep: dict[int, threading.Lock] = {}
        self._starting = threading.Lock()

    def wake(self, threads: int) -> None:
        """Have `threads - 1` workers look for tasks."""
        self._wanted = threads
        self._wakes += 1
        if self._workers < threads - 1:
            self._start(threads - 1)
        if self._asleep:
            for number in range(1, threads):
                if (alarm := self._asleep.pop(number, None)) is not None:
                    alarm.release()

    def _start(self, workers: int) -> None:
        # Where the system refuses another thread, the ones that exist do the work.
        with self._starting, contextlib.suppress(RuntimeError):
            while self._workers < workers:
                self._workers += 1
                threading.Thread(target=self._serve, args=[self._workers], name="ferrule-worker", daemon=True).start()

    def _serve(self, number: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            wakes = self._wakes
            self._work(self.address, number)
            self._asleep[number] = alarm
            # A run may have started while this thread waited for the interpreter, and found nobody to wake.
            is_called = self._wakes != wakes and number < self._wanted
            if not is_called or self._asleep.pop(number, None) is None:
                alarm.acquire()


_pools: list[WorkerPool] = []


def shared_pool(folder: Path | None) -> WorkerPool:
    code = runtime_code(folder)
    with codegen.lock:
        if not _pools:
            _pools.append(jit.immortal(WorkerPool(code)))
        return _pools[0]
