"""A table of native steps, and the memory that a run of it leases."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule import debug
from ferrule.errors import FerruleError
from ferrule.graph import Array, Dim, Sizes, Value, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Buffer, Schedule, assign_slots
from ferrule.providers.contract import Executable, KernelTime
from ferrule.providers.devices import fill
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

# Under this many bytes and multiplications, waking a thread costs more than it saves.
_PARALLEL_WORK = 200_000
_POISON = 0xFF  # As a float, NaN.


@dataclass(frozen=True)
class Entry:
    """A compiled kernel."""

    address: int
    symbols: Sequence[Symbol]  # The sizes that it reads, from just before its operand table backwards.
    scratch: Dim  # Bytes for each thread.


class NativeExecutable(Executable):
    allows_overlap = True

    def __init__(
        self,
        schedule: Schedule,
        entries: Sequence[Entry],
        constants: Mapping[Buffer, Array],
        values: tuple[Sequence[Value], Sequence[Value]],
        pool: WorkerPool,
        threads: int,
        idle_spins: int,
        code: object,
    ) -> None:
        self.steps, self.constants, self.pool, self.threads, self._code = schedule.steps, constants, pool, threads, code
        self.inputs, self.outputs = values
        self.idle_spins = idle_spins
        self.slots = assign_slots(self.steps)
        self.scratch_sizes = list(dict.fromkeys(entry.scratch for entry in entries))
        self.flops = dims.from_terms(term for step in self.steps for term in dims.terms_of(step.flops))
        self._overwrites = schedule.overwrites()
        self.is_poisoned = debug.enabled("poison")
        # Positions in the frame. Temporary buffers come first, by slot.
        externals = [*schedule.inputs, *schedule.outputs]
        self.first_slot = Frame.HEADER + len(externals)
        self.position: dict[Buffer | Symbol, int] = {buffer: Frame.HEADER + n for n, buffer in enumerate(externals)}
        self.position |= {buffer: self.first_slot + n for buffer, n in self.slots.number.items()}
        known = [buffer for step in self.steps for buffer, _ in step.operands if buffer.known is not None]
        self.symbols = list(dict.fromkeys(symbol for entry in entries for symbol in entry.symbols))
        self.symbolic = [buffer for buffer in dict.fromkeys(known) if buffer not in constants]
        others: list[Buffer | Symbol] = [*self.symbols, *self.symbolic, *constants]
        self.first_symbol = self.first_slot + len(self.slots.sizes)
        self.position |= {key: self.first_symbol + n for n, key in enumerate(others)}
        self.frame_size = self.first_symbol + len(others)
        self._build_tables(entries)
        self._idle: list[_Lease] = []

    def _build_tables(self, entries: Sequence[Entry]) -> None:
        """An operand is a position in the frame, and a number to add to what is there."""
        operands, starts = list[tuple[int, int]](), []
        for step, entry in zip(self.steps, entries, strict=True):
            operands += [(self.position[symbol], 0) for symbol in reversed(entry.symbols)]
            starts.append(len(operands))
            for buffer, start in step.operands:  # Only an empty view starts further off than an address reaches.
                operands.append((self.position[buffer], start * buffer.dtype.itemsize if abs(start) < 2**56 else 0))
        self._operands = np.array(operands, np.int64)
        base = self._operands.ctypes.data
        self.table = np.array([(e.address, base + 16 * n) for e, n in zip(entries, starts, strict=True)], np.int64)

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
                len(shared[own]) == 2 and any(spans[source] == spans[own] for source in self._overwrites[n])
            )
            results.append(target if target is not None and fits and is_safe else make(shape, dtype))
        return results

    def _failure(self, lease: _Lease, number: int, inputs: Sequence[Any]) -> FerruleError:
        step, (check, found, limit) = self.steps[number], lease.frame[: Frame.LIMIT + 1].tolist()
        source, position = step.checks[check - 1].operands[1], None
        if source in self.inputs:
            places = np.argwhere(inputs[self.inputs.index(source)] == found)
            position = tuple(places[0].tolist()) if len(places) else None
        return step.failure(check - 1, found, limit, position)

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        lease = self._idle.pop() if self._idle else _Lease(self)
        try:
            lease.bind(sizes)
            results, times = [make(shape, dtype) for make, shape, dtype in lease.results], []
            arrays = (*inputs, *results)
            for number in range(len(self.steps)):
                lease.frame[Frame.FIRST_STEP : Frame.LAST_STEP + 1] = number, number + 1
                self.pool.wake(lease.threads)
                start = time.perf_counter()
                if self.pool.run(lease.address, arrays):
                    raise self._failure(lease, number, inputs)
                times.append(time.perf_counter() - start)
            return results, self._report(times, sizes)
        finally:
            lease.frame[Frame.FIRST_STEP : Frame.LAST_STEP + 1] = 0, len(self.steps)
            self._idle.append(lease)

    def kernels(self) -> list[KernelTime]:
        return self._report([0.0] * len(self.steps), None)

    def _report(self, times: Sequence[float], sizes: Sizes | None) -> list[KernelTime]:
        report = []
        for step, seconds in zip(self.steps, times, strict=True):
            origins = tuple(dict.fromkeys(name for node in step.nodes for name in node.origins))
            moved = sum(buffer.size * buffer.dtype.itemsize for buffer in dict(step.operands))
            flops, size = (0, 0) if sizes is None else dims.evaluate_shape((step.flops, moved), sizes)
            report.append(KernelTime(step.nodes[0].name, step.nodes[0].op, origins, "native", seconds, flops, size))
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
        self._slot_sizes, self._scratch_sizes, self._flops = owner.slots.sizes, owner.scratch_sizes, owner.flops
        self._symbols, self._symbolic, self._most_threads = owner.symbols, owner.symbolic, owner.threads
        self._first_slot, self._gap = owner.first_slot, ALIGNMENT * owner.is_poisoned
        self._types = list(dict.fromkeys(value.tensor for value in owner.outputs))
        self._type_numbers = [self._types.index(value.tensor) for value in owner.outputs]
        self._recyclers = [Recycler() for _ in owner.outputs]
        self._input_size = sum(value.size for value in owner.inputs)
        self._steps = owner.steps
        self.frame = np.zeros(owner.frame_size, np.int64)
        self.address = self.frame.ctypes.data
        self.frame[Frame.STEPS], self.frame[Frame.POOL] = owner.table.ctypes.data, owner.pool.address
        self.frame[Frame.LAST_STEP], self.frame[Frame.EXTERNALS] = len(owner.steps), owner.first_slot - Frame.HEADER
        self.frame[Frame.IDLE_SPINS] = owner.idle_spins
        for buffer, array in owner.constants.items():
            self.frame[owner.position[buffer]] = array.ctypes.data
        self.sizes: Sizes | None = None
        self.result_bytes = 0
        self._arena = aligned_zeros(0)
        self._base = self._arena.ctypes.data

    def bind(self, sizes: Sizes) -> None:
        self.sizes = None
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
        self._lengths = [max(map(evaluate, candidates)) for candidates in self._slot_sizes]
        work = sum(self._lengths) + self.result_bytes + evaluate(self._input_size) + evaluate(self._flops) // 8
        self.threads = self._most_threads if work > _PARALLEL_WORK else 1
        scratch = round_up(max(map(evaluate, self._scratch_sizes), default=0))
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
        self._contents = [np.ascontiguousarray(b.known.read(sizes)) for b in self._symbolic if b.known is not None]
        count = len(self._slot_sizes)
        words = [self._base + start for start in self._starts[:count]] + [sizes[symbol] for symbol in self._symbols]
        words += [array.ctypes.data for array in self._contents]
        self.frame[self._first_slot : self._first_slot + len(words)] = words
        self.frame[Frame.THREADS : Frame.STEPS] = self.threads, self._base + self._starts[count], scratch + self._gap
        self.sizes = sizes

    def _largest(self, sizes: Sizes) -> str:
        """The first node that touches the largest buffer."""
        step = max(self._steps, key=lambda step: max(dims.evaluate(b.size, sizes) for b, _ in step.operands))
        return f"the run, mostly for {step.nodes[0]},"

    def poison(self, results: Sequence[Array]) -> None:
        self._arena[: self._starts[-1]] = _POISON
        for result in results:
            result.reshape(-1).view(np.uint8)[:] = _POISON

    def check_sentinels(self) -> None:
        for start, length, end in zip(self._starts, self._lengths, self._starts[1:], strict=False):
            assert (self._arena[start + length : end] == _POISON).all(), "a kernel wrote past the end of its buffer"
