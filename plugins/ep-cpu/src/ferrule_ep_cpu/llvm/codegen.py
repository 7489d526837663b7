"""Turns IR into object code, on several cores at once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ferrule.toolkit import debug, hold_during_fork, usable_cores
from ferrule_ep_cpu.llvm.relaxed import with_exact_extrema
from ferrule_ep_cpu.target import Target

MAX_THREADS = 8

# A thread generates code while it holds a seat, with that seat's target machine.
_seats = [threading.RLock() for _ in range(MAX_THREADS)]
# llvmlite's own lock, around each of its calls. Whoever holds it must not wait for a seat.
lock = ffi.lib._lock._lock
for _held in (*_seats, lock):  # A fork must not copy LLVM in the middle of a call.
    hold_during_fork(_held)


@contextlib.contextmanager
def _seat() -> Iterator[int]:
    number = next((n for n, seat in enumerate(_seats) if seat.acquire(blocking=False)), None)
    if number is None:
        number = threading.get_native_id() % MAX_THREADS
        _seats[number].acquire()
    try:
        yield number
    finally:
        _seats[number].release()


@functools.cache
def _register_targets() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def code_model(target: Target) -> str:
    """On Windows, the linker in this process puts code, constants and the C library any distance apart."""
    return "large" if sys.platform == "win32" and not target.triple else "small"


@functools.cache
def _machine(target: Target, seat: int) -> tuple[Any, str]:
    """With the lines that tie a module to it."""
    triple = target.triple or llvm.get_process_triple()
    if not triple.replace("arm64", "aarch64").startswith(target.architecture):
        triple = f"{target.architecture}-unknown-linux-gnu"
    with lock:
        _register_targets()
    features = ",".join(f"+{name}" for name in sorted(target.features))
    relocation = "static" if target.architecture == "wasm32" else "pic"
    machine = llvm.Target.from_triple(triple).create_target_machine(
        target.cpu, features, 2, relocation, code_model(target)
    )
    return machine, f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'


def _emit_unlocked(machine: Any, module: Any) -> bytes:
    """`machine.emit_object` without llvmlite's lock. LLVM needs none where threads share no context or machine."""
    with ffi.OutputString() as problem:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, problem)
        if not buffer:
            raise RuntimeError(str(problem))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def emit_object(text: str, target: Target) -> bytes:
    if "relaxed-simd" in target.features:
        text = with_exact_extrema(text)
    with _seat() as seat:
        machine, header = _machine(target, seat)
        with llvm.parse_assembly(header + text, llvm.create_context()) as module:
            if debug.enabled("verify"):
                module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
            if debug.enabled("asm"):
                debug.show("asm", str(target), machine.emit_assembly(module.clone()))
            return _emit_unlocked(machine, module)


@contextlib.contextmanager
def in_background(jobs: Iterable[Callable[[], object]]) -> Iterator[None]:
    """Other cores start on the jobs, and this thread joins in when its block ends.

    A job's failure is dropped: the jobs only fill caches, so it comes again where the result is asked for.
    """
    waiting = deque(jobs)

    def work() -> None:
        with contextlib.suppress(Exception):
            while True:
                waiting.popleft()()

    helpers = []
    with contextlib.suppress(RuntimeError):  # The interpreter is ending, or the system gives no thread.
        for _ in range(min(usable_cores(), MAX_THREADS, len(waiting)) - 1):
            helper = threading.Thread(target=work, name="ferrule-compiler")
            helper.start()
            helpers.append(helper)
    try:
        yield
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
