"""A profiled run: the core's interpreter walks the module, and launches its kernels one at a time."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import module as m
from ferrule.graph import Array
from ferrule_ep_cpu.runtime.frames import Binding, Threads
from ferrule_ep_cpu.runtime.layout import HEADER_WORDS, Frame, Op, Status
from ferrule_ep_cpu.runtime.loading import LoadedKernels
from ferrule_ep_cpu.runtime.memory import aligned_zeros, round_up


class HostMachine(m.Machine):
    def __init__(self, kernels: LoadedKernels, threads: Threads, count: int, inputs: Sequence[Any]) -> None:
        self._pool = threads.pool
        self._inputs = inputs
        self._scratch = aligned_zeros(0)
        self._blocks: list[Array] = []
        self._frame = Frame(kernels=kernels.address, pool=self._pool.address, threads=count)
        self._frame.idle_spins = threads.idle_spins
        self._frame.seed = kernels.next_seed() if kernels.draws_random else 0

    def allocate(self, buffer: int, size: int, old: Any) -> Array:
        if old is not None and old.size >= size:
            return old
        block = self._block(size if old is None else 2 * size)
        if old is not None:
            block[: old.size] = old
        return block

    def _block(self, size: int) -> Array:
        """One that a dead buffer has left, or else one whose pages are touched, lest a kernel be charged for that."""
        for block in reversed(self._blocks):
            if size <= block.size <= 2 * size and sys.getrefcount(block) == 3:  # The list, `block` and the call.
                return block[:]
        self._blocks.append(np.frombuffer(aligned_zeros(size, "a run").data, np.uint8))
        self._blocks[-1][:] = 0
        return self._blocks[-1][:]

    def launch(self, launch: m.Launch, buffers: list[tuple[Any, int]], sizes: list[int], scratch: int) -> float:
        frame = self._frame
        frame.scratch_stride = round_up(scratch)
        if self._scratch.size < frame.scratch_stride * frame.threads:
            self._scratch = self._block(frame.scratch_stride * frame.threads)
        frame.scratch = self._scratch.ctypes.data
        numbers = [*reversed(sizes), *(memory.ctypes.data + offset for memory, offset in buffers)]
        pairs = [word for n in range(len(numbers)) for word in (HEADER_WORDS + n, 0)]
        instructions = np.array([Op.LAUNCH, launch.kernel, len(sizes), len(buffers), *pairs, Op.FINISH], np.int64)
        frame.instructions = instructions.ctypes.data
        words = np.array([*np.frombuffer(bytes(frame), np.uint64), *(n % 2**64 for n in numbers)], np.uint64)
        header = Frame.from_buffer(words.data)
        self._pool.wake(frame.threads)
        start = time.perf_counter()
        status = self._pool.resume(words.ctypes.data)
        seconds = time.perf_counter() - start
        frame.seed = header.seed
        if status != Status.DONE:
            raise launch.checks[header.failed_check - 1].error(header.found, header.limit, self._inputs)
        return seconds


def profile(
    module: m.Module,
    callees: Sequence[m.Callee],
    machine: HostMachine,
    inputs: Sequence[Any],
    binding: Binding,
    run: m.Run,
) -> list[Any]:
    interpreter = m.Interpreter(module, callees)
    state = interpreter.start(inputs, interpreter.bind(inputs, binding.parameters), run, machine)
    for position, (shape, dtype, _) in zip(module.given, binding.results, strict=True):
        state.buffers[module.outputs[position].buffer] = np.full(shape, 0, dtype)
    return interpreter.profile(state)
