"""The launch plan: binds a program to sizes and memory, queues it, and waits once."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import FerruleError
from ferrule.graph import Dim, Sizes, dims
from ferrule.lowering import Buffer, Nest, assign_slots
from ferrule.providers import Executable, KernelTime, Replay
from ferrule_simt.calls import Kernel
from ferrule_simt.compiler import Program
from ferrule_simt.device import Launch, SimtDevice
from ferrule_simt.memory import Pointer, SimtBuffer
from ferrule_simt.target import STATUS_WORDS

_BYTE = np.dtype(np.uint8)
_SETTLED = 3  # Replays in a row at the same addresses, after which recording again for them should pay.


class _Entry(NamedTuple):
    step: int
    launch: Launch
    externals: list[tuple[int, int, int]]  # Which pointer, the input or output that it points into, and how far.
    is_copy: bool


class _Recording(NamedTuple):
    places: list[tuple[int, int]]  # Where the inputs and results start.
    memory: list[Any]  # Keeps those places from being given to anything else.
    queue: Callable[[], None]


class _Frame:
    """The launches for one set of sizes, and the memory that they use besides inputs and outputs."""

    def __init__(self) -> None:
        self.sizes: Sizes | None = None
        self.arena: dict[int, SimtBuffer] = {}
        self.symbolic: list[SimtBuffer] = []
        self.entries: list[_Entry] = []
        self.kinds: list[str] = []
        self.results: list[tuple[tuple[int, ...], np.dtype[Any]]] = []

    def launches(self, tensors: Sequence[SimtBuffer]) -> dict[int, Launch]:
        """By entry. A copy of a tensor onto itself is left out."""
        found = {}
        for number, (_, launch, externals, is_copy) in enumerate(self.entries):
            for position, external, offset in externals:
                launch.pointers[position] = tensors[external].block.memory, tensors[external].offset + offset
            if not (
                is_copy and len(externals) == 2 and tensors[externals[0][1]].start == tensors[externals[1][1]].start
            ):
                found[number] = launch
        return found


class SimtExecutable(Executable):
    """Runs take turns: they share one queue anyway, and so they can share one arena."""

    allows_overlap = True

    def __init__(self, program: Program, device: SimtDevice, weights: Mapping[Buffer, SimtBuffer]) -> None:
        self.program, self._device, self._weights = program, device, weights
        schedule, calls = program.schedule, program.calls
        self._steps, self._slots = schedule.steps, assign_slots(schedule.steps)
        self._externals = {buffer: n for n, buffer in enumerate((*schedule.inputs, *schedule.outputs))}
        functions = dict(zip(calls, device.load(calls), strict=True))
        self._functions = [[[functions[call] for call in way.calls] for way in ways] for ways in program.ways]
        has_checks = any(isinstance(call, Kernel) and call.has_checks for call in calls)
        self._status: Any = device.upload(np.zeros(STATUS_WORDS, np.int64)) if has_checks else None
        self._frame = _Frame()
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        with self._lock:
            frame = self._bound(self._frame, sizes)
            self._device.wait_for((*inputs, *(outputs or ())))
            results = self._targets(frame, inputs, outputs)
            self._device.launch(list(frame.launches((*inputs, *results)).values()))
            return self._finish(inputs, results, outputs)

    def capture(self, inputs: Sequence[Any], sizes: Sizes) -> Replay:
        """One recording has tensors of its own, to copy in and out. Once the caller's stay put, a second uses those."""
        device, frame = self._device, self._bound(_Frame(), sizes)
        own_inputs = [device.allocate(x.shape, x.dtype) for x in inputs]
        own_results = self._targets(frame, own_inputs, None)

        def record(tensors: Sequence[SimtBuffer]) -> _Recording:
            queue = device.record(list(frame.launches(tensors).values()))
            return _Recording([x.start for x in tensors], [x.block.memory for x in tensors], queue)

        def copy(targets: Sequence[SimtBuffer], sources: Sequence[SimtBuffer]) -> None:
            for target, source in zip(targets, sources, strict=True):
                self._copy(target, source)

        with self._lock:
            # A library sets itself up on its first call, which a recording cannot hold.
            device.wait_for(inputs)
            copy(own_inputs, inputs)
            device.launch(list(frame.launches((*own_inputs, *own_results)).values()))
            self._finish(own_inputs, own_results, None)
            direct = copying = record((*own_inputs, *own_results))
        latest, repeats = copying.places, 0

        def replay(inputs: Sequence[Any], outputs: Sequence[Any] | None) -> list[Any]:
            nonlocal direct, latest, repeats
            with self._lock:
                device.wait_for((*inputs, *(outputs or ())))
                results = self._targets(frame, inputs, outputs)
                places = [x.start for x in (*inputs, *results)]
                latest, repeats = places, repeats + 1 if places == latest else 0
                if repeats == _SETTLED and places != direct.places:
                    direct = record((*inputs, *results))
                if places == direct.places:
                    direct.queue()
                else:
                    copy(own_inputs, inputs)
                    copying.queue()
                    copy(results, own_results)
                return self._finish(inputs, results, outputs)

        return replay

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        with self._lock:
            frame, seconds = self._bound(self._frame, sizes), [0.0] * len(self._steps)
            self._device.wait_for(inputs)
            results = self._targets(frame, inputs, None)
            launches = frame.launches((*inputs, *results))
            for number, taken in zip(launches, self._device.time(list(launches.values())), strict=True):
                seconds[frame.entries[number].step] += taken
            return self._finish(inputs, results, None), self._report(frame.kinds, seconds, sizes)

    def kernels(self) -> list[KernelTime]:
        kinds = [" or ".join(way.kind for way in ways) for ways in self.program.ways]
        return self._report(kinds, [0.0] * len(kinds), None)

    def release_memory(self) -> None:
        with self._lock:
            self._frame = _Frame()
        self._device.pool.release()

    def _bound(self, frame: _Frame, sizes: Sizes) -> _Frame:
        if frame.sizes is sizes:
            return frame
        frame.sizes, frame.entries, frame.kinds = None, [], []
        evaluate = functools.cache(functools.partial(dims.evaluate, sizes=sizes, memo={}))
        frame.results = [(tuple(map(evaluate, y.shape)), y.dtype.numpy) for y in self.program.graph.outputs]
        locate = self._place(frame, sizes, evaluate)
        for number, (step, ways) in enumerate(zip(self._steps, self.program.ways, strict=True)):
            choice = next(n for n, way in enumerate(ways) if all(evaluate(need) >= 0 for need in way.needs))
            frame.kinds.append(ways[choice].kind)
            is_copy = isinstance(step.kernel, Nest) and step.kernel.is_copy
            for call, function in zip(ways[choice].calls, self._functions[number][choice], strict=True):
                if evaluate(call.groups) <= 0:
                    continue
                launch, externals = Launch(function, evaluate(call.groups), [], list(map(evaluate, call.numbers))), []
                for position, slot in enumerate(call.slots):
                    buffer, start = step.operands[slot]
                    # Only an empty view starts further off than an address reaches.
                    offset = start * buffer.dtype.itemsize if abs(start) < 2**56 else 0
                    if buffer in self._externals:
                        externals.append((position, self._externals[buffer], offset))
                    memory, first = locate(buffer)
                    launch.pointers.append((memory, first + offset))
                if isinstance(call, Kernel) and call.has_checks:
                    launch.pointers.append(self._status.pointer)
                    launch.numbers.append(number)
                frame.entries.append(_Entry(number, launch, externals, is_copy))
        frame.sizes = sizes
        return frame

    def _place(self, frame: _Frame, sizes: Sizes, evaluate: Callable[[Dim], int]) -> Callable[[Buffer], Pointer]:
        """Each slot is an allocation of its own, so only a single tensor can exceed the device's largest."""
        for slot, candidates in enumerate(self._slots.sizes):
            nbytes = max(map(evaluate, candidates))
            if slot not in frame.arena or frame.arena[slot].block.size < nbytes:
                frame.arena.pop(slot, None)
                frame.arena[slot] = self._device.allocate((nbytes,), _BYTE)
        frame.symbolic = []

        @functools.cache
        def locate(buffer: Buffer) -> Pointer:
            if buffer in self._externals:
                return None, 0
            if buffer.known is None:
                return frame.arena[self._slots.number[buffer]].pointer
            if buffer in self._weights:
                return self._weights[buffer].pointer
            numbers = buffer.known.read(sizes)
            frame.symbolic.append(self._device.allocate(numbers.shape, numbers.dtype))
            self._device.write(frame.symbolic[-1], numbers)
            return frame.symbolic[-1].pointer

        return locate

    def _targets(self, frame: _Frame, inputs: Sequence[SimtBuffer], outputs: Sequence[Any] | None) -> list[SimtBuffer]:
        """The caller's buffers, except those that kernels cannot safely write into."""
        if outputs is None:
            return [self._device.allocate(*kind) for kind in frame.results]
        shared, results = _overlapping((*inputs, *outputs)), []
        for n, (target, kind) in enumerate(zip(outputs, frame.results, strict=True)):
            own, sources = len(inputs) + n, self.program.overwrites.get(n, ())
            fits = target is not None and (target.shape, target.dtype) == kind
            is_safe = fits and all(
                other == own or (other in sources and inputs[other].start == target.start) for other in shared[own]
            )
            results.append(target if is_safe else self._device.allocate(*kind))
        return results

    def _copy(self, target: SimtBuffer, source: SimtBuffer) -> None:
        assert target.nbytes == source.nbytes
        if target.nbytes and target is not source:
            self._device.copy_across(target, source)

    def _finish(self, inputs: Sequence[Any], results: list[SimtBuffer], outputs: Sequence[Any] | None) -> list[Any]:
        delivered = [target or result for target, result in zip(outputs or results, results, strict=True)]
        for target, result in zip(delivered, results, strict=True):
            self._copy(target, result)
        if self._status is None:
            self._device.synchronize()
        elif (status := self._device.download(self._status))[0]:
            self._device.write(self._status, np.zeros_like(status))
            raise self._failure(inputs, *status[1:].tolist())
        return delivered

    def _failure(self, inputs: Sequence[Any], number: int, check: int, found: int, limit: int) -> FerruleError:
        step, names = self._steps[number], self.program.graph.inputs
        source, position = step.checks[check].source, None
        if source in names:
            places = np.argwhere(self._device.download(inputs[names.index(source)]) == found)
            position = tuple(places[0].tolist()) if len(places) else None
        return step.failure(check, found, limit, position)

    def _report(self, kinds: Sequence[str], times: Sequence[float], sizes: Sizes | None) -> list[KernelTime]:
        report = []
        for step, kind, seconds in zip(self._steps, kinds, times, strict=True):
            origins = tuple(dict.fromkeys(name for node in step.nodes for name in node.origins))
            moved = sum(buffer.size * buffer.dtype.itemsize for buffer in dict(step.operands))
            flops, size = (0, 0) if sizes is None else dims.evaluate_shape((step.flops, moved), sizes)
            report.append(KernelTime(step.nodes[0].name, step.nodes[0].op, origins, kind, seconds, flops, size))
        return report


def _overlapping(buffers: Sequence[SimtBuffer | None]) -> list[list[int]]:
    """For each buffer, the positions of all those that a chain of overlaps joins it to."""
    clusters, cluster, end = [[n] for n in range(len(buffers))], list[int](), (-1, 0)
    for start, nbytes, n in sorted((x.start, x.nbytes, n) for n, x in enumerate(buffers) if x and x.nbytes):
        cluster = cluster if start < end else []
        cluster.append(n)
        clusters[n], end = cluster, max(end, (start[0], start[1] + nbytes))
    return clusters
