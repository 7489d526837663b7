"""A loaded module: queues its launches, and waits once."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import module as m
from ferrule.errors import EPFail, FallbackWarning
from ferrule.graph import Sizes, dims
from ferrule.providers import Executable, KernelTime, Replay
from ferrule_simt.calls import DeviceKernel, calls_of
from ferrule_simt.device import SimtDevice
from ferrule_simt.frames import DeviceFrame
from ferrule_simt.memory import SimtBuffer
from ferrule_simt.target import STATUS_WORDS

_SETTLED = 3  # Replays in a row at the same addresses, after which recording again for them should pay.
_MOST_RECORDINGS = 8  # A pool hands out the same few blocks in turn.


class _Recording(NamedTuple):
    places: list[tuple[int, int]]  # Where the inputs and results start.
    memory: list[Any]  # Keeps the pool's places from being given to anything else.
    queue: Callable[[], None]


class SimtExecutable(Executable):
    """Runs take turns: they share one queue anyway, and so they can share one arena."""

    allows_overlap = True

    def __init__(self, module: m.Module, device: SimtDevice) -> None:
        self.module = module
        self._device = device
        self._interpreter = m.Interpreter(module)
        self._launches = [statement for statement in module.body if isinstance(statement, m.Launch)]
        calls = calls_of(module.kernels)
        self._functions = dict(zip(calls, device.load(calls), strict=True))
        has_checks = any(isinstance(call, DeviceKernel) and call.has_checks for call in calls)
        self._status: Any = device.upload(np.zeros(STATUS_WORDS, np.int64)) if has_checks else None
        self._frame = self._new_frame()
        self._lock = threading.Lock()

    def _new_frame(self) -> DeviceFrame:
        return DeviceFrame(self._interpreter, self._device, self._functions, self._status)

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        with self._lock:
            frame = self._frame.bind(sizes)
            self._device.wait_for((*inputs, *(outputs or ())))
            results = self._targets(frame, inputs, outputs)
            self._launch(frame, (*inputs, *results))
            return self._finish(inputs, results, outputs)

    def _launch(self, frame: DeviceFrame, tensors: Sequence[SimtBuffer]) -> None:
        """Runs that repeat with the same sizes at the same addresses, as decoding and training do, are replayed."""
        places = tuple(x.start for x in tensors)
        found = frame.repeats.pop(places, 0)
        if found == _SETTLED and self._device.replays_repeats:
            try:
                found = self._record(frame, tensors)
            except EPFail as error:  # Nothing has run yet, and nobody asked for a recording.
                self._device.replays_repeats = False
                warnings.warn(f"Repeated runs cannot be replayed, so each takes longer: {error}", FallbackWarning, 2)
        if isinstance(found, _Recording):
            found.queue()
        else:
            self._device.launch(list(frame.launches(tensors).values()))
            found += 1
        frame.repeats[places] = found
        if len(frame.repeats) > _MOST_RECORDINGS:
            del frame.repeats[next(iter(frame.repeats))]

    def _record(self, frame: DeviceFrame, tensors: Sequence[SimtBuffer]) -> _Recording:
        queue = self._device.record(list(frame.launches(tensors).values()))
        return _Recording([x.start for x in tensors], [x.block.memory for x in tensors if x.block.pool], queue)

    def capture(self, inputs: Sequence[Any], sizes: Sizes) -> Replay:
        """One recording has tensors of its own, to copy in and out. Once the caller's stay put, a second uses those."""
        device = self._device
        frame = self._new_frame().bind(sizes)
        own_inputs = [device.allocate(x.shape, x.dtype) for x in inputs]
        own_results = self._targets(frame, own_inputs, None)

        def copy(targets: Sequence[SimtBuffer], sources: Sequence[SimtBuffer]) -> None:
            for target, source in zip(targets, sources, strict=True):
                self._copy(target, source)

        with self._lock:
            # A library sets itself up on its first call, which a recording cannot hold.
            device.wait_for(inputs)
            copy(own_inputs, inputs)
            device.launch(list(frame.launches((*own_inputs, *own_results)).values()))
            self._finish(own_inputs, own_results, None)
            direct = copying = self._record(frame, (*own_inputs, *own_results))
        latest = copying.places
        repeats = 0

        def replay(inputs: Sequence[Any], outputs: Sequence[Any] | None) -> list[Any]:
            nonlocal direct, latest, repeats
            with self._lock:
                device.wait_for((*inputs, *(outputs or ())))
                results = self._targets(frame, inputs, outputs)
                places = [x.start for x in (*inputs, *results)]
                repeats = repeats + 1 if places == latest else 0
                latest = places
                if repeats == _SETTLED and places != direct.places:
                    direct = self._record(frame, (*inputs, *results))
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
            frame = self._frame.bind(sizes)
            seconds = [0.0] * len(self._launches)
            self._device.wait_for(inputs)
            results = self._targets(frame, inputs, None)
            launches = frame.launches((*inputs, *results))
            for number, taken in zip(launches, self._device.time(list(launches.values())), strict=True):
                seconds[frame.queued[number].statement] += taken
            return self._finish(inputs, results, None), self._report(frame.kinds, seconds, sizes)

    def kernels(self) -> list[KernelTime]:
        kinds = [" or ".join(algorithm.kind for algorithm in self.module.kernels[x.kernel]) for x in self._launches]
        return self._report(kinds, [0.0] * len(kinds), None)

    def release_memory(self) -> None:
        with self._lock:
            self._frame = self._new_frame()
        self._device.pool.release()

    def _targets(
        self, frame: DeviceFrame, inputs: Sequence[SimtBuffer], outputs: Sequence[Any] | None
    ) -> list[SimtBuffer]:
        """The caller's buffers, except those that kernels cannot safely write into."""
        if outputs is None:
            return [self._device.allocate(*kind) for kind in frame.results]
        shared = m.overlapping([_span(x) for x in (*inputs, *outputs)])
        results = []
        for n, (target, kind) in enumerate(zip(outputs, frame.results, strict=True)):
            own = len(inputs) + n
            sources = self.module.given[n]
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
            number, check, found, limit = status[1:].tolist()
            raise self._launches[number].checks[check].error(found, limit, inputs)
        return delivered

    def _report(self, kinds: Sequence[str], times: Sequence[float], sizes: Sizes | None) -> list[KernelTime]:
        report = []
        for launch, kind, seconds in zip(self._launches, kinds, times, strict=True):
            work = launch.work
            flops, moved = (0, 0) if sizes is None else dims.evaluate_shape((work.flops, work.bytes), sizes)
            report.append(KernelTime(work.node, work.op, work.origins, kind, seconds, flops, moved))
        return report


def _span(x: SimtBuffer | None) -> tuple[tuple[int, int], tuple[int, int]] | None:
    return None if x is None or not x.nbytes else (x.start, (x.start[0], x.start[1] + x.nbytes))
