"""A loaded table of native steps, and the memory that a run of it leases."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule import debug
from ferrule.errors import FerruleError, check_error
from ferrule.graph import Array, Dim, Sizes, dims
from ferrule.providers.contract import Executable, KernelTime
from ferrule.providers.devices import fill
from ferrule_ep_cpu.llvm import jit
from ferrule_ep_cpu.runtime.layout import Frame
from ferrule_ep_cpu.runtime.memory import (
    ALIGNMENT,
    RECYCLED_BYTES,
    Recycler,
    aligned_zeros,
    machine_bytes,
    round_up,
    too_large,
)
from ferrule_ep_cpu.runtime.pool import WorkerPool
from ferrule_ep_cpu.runtime.table import StepTable

# Under this many bytes and multiplications, waking a thread costs more than it saves.
_PARALLEL_WORK = 200_000
_POISON = 0xFF  # As a float, NaN.


@dataclass(frozen=True)
class Threads:
    """How a session uses the process's workers."""

    pool: WorkerPool
    count: int
    idle_spins: int


class NativeExecutable(Executable):
    allows_overlap = True

    def __init__(self, table: StepTable, threads: Threads) -> None:
        self.table, self.threads, self.pool = table, threads, threads.pool
        self.is_poisoned = debug.enabled("poison")
        self._library = jit.Library(table.code, {step.function for step in table.steps}, table.routines)
        base = table.operands.ctypes.data
        entries = [(self._library.address(step.function), base + 16 * step.first_operand) for step in table.steps]
        self.entries = np.array(entries, np.int64)
        self._idle: list[_Lease] = []

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        try:
            lease = self._idle.pop()
        except IndexError:
            lease = _Lease(self)
        try:
            if lease.sizes is not sizes:
                lease.bind(sizes)
            if outputs is None:
                results = [make(shape, dtype) for make, shape, dtype in lease.results]
            else:
                results = self._targets(lease, inputs, outputs)
            if self.is_poisoned:
                lease.poison(results if outputs is None else ())
            if lease.threads > 1:
                self.pool.wake(lease.threads)
            if failed := self.pool.run(lease.address, (*inputs, *results)):
                raise self._failure(lease, failed - 1, inputs)
            if self.is_poisoned:
                lease.check_sentinels()
        except MemoryError:
            raise too_large(lease.result_bytes, "the result") from None
        finally:
            self._idle.append(lease)
        return results if outputs is None else fill(outputs, results)

    def _targets(self, lease: _Lease, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> list[Array]:
        """The caller's arrays, except those that kernels cannot safely write into."""
        spans = [None if x is None else _span(x) for x in (*inputs, *outputs)]
        shared = _overlapping(spans)
        results: list[Array] = []
        for n, (target, (make, shape, dtype)) in enumerate(zip(outputs, lease.results, strict=True)):
            own = len(inputs) + n
            fits = target is not None and (target.shape, target.dtype) == (shape, dtype) and target.flags.carray
            is_safe = len(shared[own]) == 1 or (
                len(shared[own]) == 2 and any(spans[source] == spans[own] for source in self.table.overwrites[n])
            )
            results.append(target if target is not None and fits and is_safe else make(shape, dtype))
        return results

    def _failure(self, lease: _Lease, number: int, inputs: Sequence[Any]) -> FerruleError:
        failed, found, limit = lease.frame[: Frame.LIMIT + 1].tolist()
        check, position = self.table.steps[number].checks[failed - 1], None
        if check.input is not None:
            places = np.argwhere(inputs[check.input] == found)
            position = tuple(places[0].tolist()) if len(places) else None
        return check_error(check.op, check.node, check.source, found, limit, position)

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        lease = self._idle.pop() if self._idle else _Lease(self)
        try:
            lease.bind(sizes)
            results, times = [make(shape, dtype) for make, shape, dtype in lease.results], []
            arrays = (*inputs, *results)
            for number in range(len(self.entries)):
                lease.frame[Frame.FIRST_STEP : Frame.LAST_STEP + 1] = number, number + 1
                self.pool.wake(lease.threads)
                start = time.perf_counter()
                if self.pool.run(lease.address, arrays):
                    raise self._failure(lease, number, inputs)
                times.append(time.perf_counter() - start)
            return results, self._report(times, sizes)
        finally:
            lease.frame[Frame.FIRST_STEP : Frame.LAST_STEP + 1] = 0, len(self.entries)
            self._idle.append(lease)

    def kernels(self) -> list[KernelTime]:
        return self._report([0.0] * len(self.entries), None)

    def _report(self, times: Sequence[float], sizes: Sizes | None) -> list[KernelTime]:
        report = []
        for step, seconds in zip(self.table.steps, times, strict=True):
            flops, *buffers = [0] if sizes is None else dims.evaluate_shape((step.flops, *step.buffers), sizes)
            report.append(KernelTime(step.node, step.op, tuple(step.origins), "native", seconds, flops, sum(buffers)))
        return report

    def release_memory(self) -> None:
        self._idle.clear()


def _span(x: Array) -> tuple[int, int]:
    return np.lib.array_utils.byte_bounds(x)


def _overlapping(spans: Sequence[tuple[int, int] | None]) -> list[list[int]]:
    """For each span, the positions of all those that a chain of overlaps joins it to."""
    clusters, cluster, end = [[n] for n in range(len(spans))], list[int](), 0
    for (start, stop), n in sorted((span, n) for n, span in enumerate(spans) if span is not None):
        cluster = cluster if start < end else []
        cluster.append(n)
        clusters[n], end = cluster, max(end, stop)
    return clusters


class _Lease:
    """A frame and an arena, laid out for the sizes of the latest run."""

    def __init__(self, owner: NativeExecutable) -> None:
        # No reference to `owner` itself, whose weights should go as soon as its session does.
        self._table = table = owner.table
        self._most_threads, self._gap = owner.threads.count, ALIGNMENT * owner.is_poisoned
        self._types = list(dict.fromkeys(table.outputs))
        self._type_numbers = [self._types.index(kind) for kind in table.outputs]
        self._recyclers = [Recycler() for _ in table.outputs]
        self._input_size = sum(kind.size for kind in table.inputs)
        externals = len(table.inputs) + len(table.outputs)
        self._first_slot = Frame.HEADER + externals
        first_constant = self._first_slot + len(table.slots) + len(table.symbols) + len(table.symbolic)
        self.frame = np.array([0] * first_constant + [array.ctypes.data for array in table.constants], np.int64)
        self.address = self.frame.ctypes.data
        self.frame[Frame.STEPS], self.frame[Frame.POOL] = owner.entries.ctypes.data, owner.pool.address
        self.frame[Frame.LAST_STEP], self.frame[Frame.EXTERNALS] = len(table.steps), externals
        self.frame[Frame.IDLE_SPINS] = owner.threads.idle_spins
        self.sizes: Sizes | None = None
        self.result_bytes = 0
        self._arena = aligned_zeros(0)
        self._base = self._arena.ctypes.data

    def bind(self, sizes: Sizes) -> None:
        self.sizes, table = None, self._table
        memo: dict[Any, int] = {}
        found: dict[Dim, int] = {}

        def evaluate(dim: Dim) -> int:
            if dim not in found:
                found[dim] = dims.evaluate(dim, sizes, memo)
            return found[dim]

        shapes = [(tuple(map(evaluate, kind.shape)), kind.dtype.numpy) for kind in self._types]
        lengths = [math.prod(shape) * dtype.itemsize for shape, dtype in shapes]
        self.results = [
            (recycler.take if lengths[n] >= RECYCLED_BYTES else np.empty, *shapes[n])
            for n, recycler in zip(self._type_numbers, self._recyclers, strict=True)
        ]
        self.result_bytes = sum(lengths[n] for n in self._type_numbers)
        if any(math.prod(filter(None, shape)) >= 2**60 for shape, _ in shapes) or self.result_bytes > machine_bytes():
            raise too_large(self.result_bytes, self._largest(sizes))
        self._lengths = [max(map(evaluate, candidates)) for candidates in table.slots]
        work = sum(self._lengths) + self.result_bytes + evaluate(self._input_size) + evaluate(table.flops) // 8
        self.threads = self._most_threads if work > _PARALLEL_WORK else 1
        scratch = round_up(max(map(evaluate, table.scratch), default=0))
        self._lengths += [scratch] * self.threads
        self._starts = [0]
        for length in self._lengths:
            self._starts.append(self._starts[-1] + round_up(length) + self._gap)
        if (total := self._starts[-1]) > self._arena.size:
            # Room to grow, since a decoder's sizes rise a little with every token.
            spare = total // 4 if self._arena.size and 2 * total < machine_bytes() else 0
            self._arena = aligned_zeros(0)
            self._arena = aligned_zeros(total + spare, self._largest(sizes) if total > 1 << 30 else "a run")
            self._base = self._arena.ctypes.data
        self._contents = [np.ascontiguousarray(value.read(sizes)) for value in table.symbolic]
        count = len(table.slots)
        words = [self._base + start for start in self._starts[:count]] + [sizes[symbol] for symbol in table.symbols]
        words += [array.ctypes.data for array in self._contents]
        self.frame[self._first_slot : self._first_slot + len(words)] = words
        self.frame[Frame.THREADS : Frame.STEPS] = self.threads, self._base + self._starts[count], scratch + self._gap
        self.sizes = sizes

    def _largest(self, sizes: Sizes) -> str:
        """The first node that touches the largest buffer."""
        step = max(self._table.steps, key=lambda step: max(dims.evaluate_shape(step.buffers, sizes)))
        return f"the run, mostly for node '{step.node}' ({step.op}),"

    def poison(self, results: Sequence[Array]) -> None:
        self._arena[: self._starts[-1]] = _POISON
        for result in results:
            result.reshape(-1).view(np.uint8)[:] = _POISON

    def check_sentinels(self) -> None:
        for start, length, end in zip(self._starts, self._lengths, self._starts[1:], strict=False):
            assert (self._arena[start + length : end] == _POISON).all(), "a kernel wrote past the end of its buffer"
