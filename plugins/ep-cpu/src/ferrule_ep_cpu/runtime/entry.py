"""A module that is loaded as native code, with Python as its host."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule import module as m
from ferrule.graph import Array, Sizes, TensorType, WrongGuess, dims
from ferrule.providers import KernelTime, duplicate
from ferrule.toolkit import debug
from ferrule_ep_cpu.runtime import profiling
from ferrule_ep_cpu.runtime.emitter import Errand, emit
from ferrule_ep_cpu.runtime.frames import Binding, HostFrame, Threads
from ferrule_ep_cpu.runtime.layout import PARALLEL_WORK, Frame, Status, register
from ferrule_ep_cpu.runtime.loading import LoadedKernels
from ferrule_ep_cpu.runtime.memory import ALIGNMENT, machine_bytes, too_large
from ferrule_ep_cpu.runtime.workspace import POISON, Workspace

# Python acts on Ctrl-C only between its own instructions, so a long run in the main thread returns to it this often.
_PAUSE_SECONDS = 0.05
_NO_TENSOR = np.zeros(0)


@dataclass
class Host:
    """What the modules of one session share."""

    threads: Threads
    idle: list[Workspace] = field(default_factory=list)  # There are as many as there were runs at once.


class NativeEntry(m.Entry):
    def __init__(self, module: m.Module, callees: Sequence[m.Callee], host: Host) -> None:
        self.module = module
        self._callees = callees
        self._host = host
        self._pool = pool = host.threads.pool
        self._kernels = LoadedKernels(module.kernels)
        self._table = table = emit(module)
        self._frames: dict[Workspace, HostFrame] = {}
        self._is_poisoned = debug.enabled("poison")
        self._pause_after = round(_PAUSE_SECONDS * pool.ticks_per_second)
        self._binds = [x for x in module.prologue if isinstance(x, m.Bind)]
        self._has_only_tensors = all(isinstance(x.type, TensorType) for x in module.inputs)
        self._given = [(table.outputs[position], module.outputs[position].type) for position in module.given]
        # Most runs are one call of native code, and a tiny model feels every step around that.
        has_errands = any(isinstance(cause, Errand) for cause in table.causes.values())
        is_usual = len(module.given) == len(module.outputs) and self._has_only_tensors
        self._is_plain = is_usual and not (has_errands or self._is_poisoned or self._kernels.draws_random)
        self._fixed = {
            register(Frame.instructions): table.instructions.ctypes.data,
            register(Frame.kernels): self._kernels.address,
            register(Frame.input_count): len(module.inputs),
            register(Frame.gap): ALIGNMENT if self._is_poisoned else 0,
            register(Frame.pool): pool.address,
            register(Frame.idle_spins): host.threads.idle_spins,
            register(Frame.clock): pool.clock,
            **{table.buffers[n]: array.ctypes.data for n, array in module.constants.items() if n in table.buffers},
        }

    def bind(self, inputs: Sequence[Any], parameters: Sizes | None = None) -> Binding | None:
        if not all(m.has_type(bind, inputs[bind.input.buffer]) for bind in self._binds):
            return None
        own = {symbol: (parameters or {})[symbol] for symbol in self.module.parameters}
        frame = self._lease()
        try:
            frame.binding = None
            frame.set_sizes(own)
            frame.header.only_prologue = 1
            if self._pool.enter(frame.address, self._arrays(inputs)) == Status.DONE:
                return self._binding(frame, own)
            cause = self._table.causes[frame.header.position]
            if isinstance(cause, m.Bind) or (isinstance(cause, m.Assume) and not cause.is_guess):
                return None
            raise self._failure(frame, inputs)
        finally:
            frame.header.only_prologue = 0
            self._host.idle.append(frame.workspace)

    def _binding(self, frame: HostFrame, parameters: Sizes) -> Binding:
        words = frame.words.tolist() if len(self._given) > 4 else frame.words
        results = []
        for place, found in self._given:
            assert place is not None and isinstance(found, TensorType)
            shape = tuple(map(int, words[place.shape]))
            results.append((shape, found.dtype.numpy, math.prod(shape) * found.dtype.itemsize))
        total = sum(length for _, _, length in results)
        if total > machine_bytes() or any(
            0 in shape and math.prod(filter(None, shape)) >= 2**60 for shape, *_ in results
        ):
            largest = max(range(len(results)), key=lambda n: results[n][2])
            raise too_large(total, self._blame(self._table.tensors[len(self.module.inputs) + largest].buffer))
        is_long = self._table.work is None or words[self._table.work] > PARALLEL_WORK
        return Binding(parameters, results, self._host.threads.count if is_long else 1, is_long)

    def run(
        self, inputs: Sequence[Any], binding: Binding, run: m.Run | None = None, targets: Sequence[Any] | None = None
    ) -> list[Any]:
        if run is not None and run.events is not None:
            return self._profile(inputs, binding, run)
        frame = self._lease()
        try:
            if frame.binding is not binding:
                frame.adopt(binding)
            if binding.is_long:
                is_main = threading.current_thread() is threading.main_thread()
                frame.header.pause_after = self._pause_after if is_main else 0
            if targets is None:
                given = [make(shape, dtype) for make, shape, dtype in frame.results]
            else:
                given = self._usable(frame, inputs, targets)
            frame.header.stop = 0 if run is None else run.stop_address
            if binding.threads > 1:
                self._pool.wake(binding.threads)
            if not self._is_plain:
                return self._run_with_host(frame, inputs, given, run, targets is None)
            if status := self._pool.enter(frame.address, (*inputs, *given)):
                self._go_on(frame, status, inputs, {}, None)
            return given
        except MemoryError:
            raise too_large(sum(length for *_, length in binding.results), "the result") from None
        finally:
            if frame.workspace.outgrown:
                frame.workspace.merge()
            self._host.idle.append(frame.workspace)

    def _run_with_host(
        self, frame: HostFrame, inputs: Sequence[Any], given: list[Array], run: m.Run | None, is_fresh: bool
    ) -> list[Any]:
        held = dict(enumerate(inputs))
        if self._is_poisoned:
            frame.workspace.block[:] = POISON
            for result in given if is_fresh else ():
                result.reshape(-1).view(np.uint8)[:] = POISON
        if self._kernels.draws_random:
            frame.header.seed = self._kernels.next_seed()
        self._go_on(frame, self._pool.enter(frame.address, (*self._arrays(inputs), *given)), inputs, held, run)
        if self._is_poisoned:
            frame.check_sentinels()
        made = iter(given)
        results = []
        for operand, place in zip(self.module.outputs, self._table.outputs, strict=True):
            if place is None:
                results.append(held[operand.buffer])
            else:
                assert isinstance(operand.type, TensorType)
                results.append(
                    next(made) if place.address is None else frame.view(place, operand.type.dtype.numpy).copy()
                )
        return results

    def _go_on(
        self, frame: HostFrame, status: int, inputs: Sequence[Any], held: dict[int, Any], run: m.Run | None
    ) -> None:
        """Do what native code has returned for, and resume it, until it is done."""
        header = frame.header
        while status != Status.DONE:
            if status == Status.FAILED:
                raise self._failure(frame, inputs)
            if status == Status.STOPPED:
                raise m.stopped()
            if status == Status.NEEDS_MEMORY:
                self._grow(frame)
            elif status == Status.NEEDS_HOST:
                self._do_errand(frame, held, run)
                header.position += 1
            if header.threads > 1:
                self._pool.wake(header.threads)
            status = self._pool.resume(frame.address)

    def _grow(self, frame: HostFrame) -> None:
        allocs = self._table.causes[frame.header.position]
        assert isinstance(allocs, list)
        subject = "a run"
        if allocs and frame.header.needed > 1 << 30:
            sizes = frame.sizes()
            subject = self._blame(max(allocs, key=lambda alloc: dims.evaluate(alloc.size, sizes)).buffer)
        frame.workspace.grow(frame.header.needed, subject)
        if self._is_poisoned:
            frame.workspace.block[:] = POISON

    def _do_errand(self, frame: HostFrame, held: dict[int, Any], run: m.Run | None) -> None:
        errand = self._table.causes[frame.header.position]
        assert isinstance(errand, Errand)
        for buffer in errand.dead:
            held.pop(buffer, None)
        statement = errand.statement
        operands = statement.operands if isinstance(statement, m.Call) else (statement.source,)
        values = []
        for operand, place in zip(operands, errand.places, strict=True):
            assert isinstance(operand, m.Operand)
            if place is None:
                values.append(held[operand.buffer] if operand.buffer in held else self.module.constants[operand.buffer])
            else:
                assert isinstance(operand.type, TensorType)
                values.append(frame.view(place, operand.type.dtype.numpy))
        if isinstance(statement, m.Copy):
            held[statement.target.buffer] = duplicate(values[0])
            return
        if run is not None:
            run.check()
        callee = self._callees[statement.callee]
        borrows = any(errand.places)  # The arena's memory goes to other buffers afterwards.
        if borrows and callee.keeps_inputs:
            values = [x if place is None else x.copy() for x, place in zip(values, errand.places, strict=True)]
        sizes = {symbol: int(frame.words[self._table.symbols[symbol]]) for symbol in errand.symbols}
        results, defined = m.make_call(statement, callee, values, sizes, m.expected_shapes(statement, sizes), run)
        frame.set_sizes(defined)
        for operand, x in zip(statement.results, results, strict=True):
            if borrows and isinstance(x, np.ndarray) and x.base is not None:
                x = x.copy()
            held[operand.buffer] = x
            if operand.buffer in self._table.buffers:
                frame.words[self._table.buffers[operand.buffer]] = x.ctypes.data

    def _lease(self) -> HostFrame:
        try:
            workspace = self._host.idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            return self._frames[workspace]
        except KeyError:
            frame = self._frames[workspace] = HostFrame.of(self._table, workspace, self._fixed, len(self._given))
            return frame

    def _arrays(self, inputs: Sequence[Any]) -> tuple[Array, ...]:
        if self._has_only_tensors:
            return tuple(inputs)
        pairs = zip(self.module.inputs, inputs, strict=True)
        return tuple(x if isinstance(operand.type, TensorType) else _NO_TENSOR for operand, x in pairs)

    def _usable(self, frame: HostFrame, inputs: Sequence[Any], targets: Sequence[Any]) -> list[Array]:
        """The caller's arrays, except those that kernels cannot safely write into."""
        wanted = [targets[n] if n < len(targets) else None for n in self.module.given]
        arrays = [x if isinstance(x, np.ndarray) else None for x in (*inputs, *wanted)]
        spans = [None if x is None else np.lib.array_utils.byte_bounds(x) for x in arrays]
        shared = m.overlapping(spans)
        results: list[Any] = []
        pairs = zip(self.module.given.values(), frame.results, strict=True)
        for own, (sources, (make, shape, dtype)) in enumerate(pairs, len(inputs)):
            target = arrays[own]
            fits = target is not None and (target.shape, target.dtype) == (shape, dtype) and target.flags.carray
            is_safe = len(shared[own]) == 1 or (len(shared[own]) == 2 and any(spans[n] == spans[own] for n in sources))
            results.append(target if fits and is_safe else make(shape, dtype))
        return results

    def _failure(self, frame: HostFrame, inputs: Sequence[Any]) -> Exception:
        header = frame.header
        cause = self._table.causes[header.position]
        if isinstance(cause, m.Launch):
            return cause.checks[header.failed_check - 1].error(header.found, header.limit, inputs)
        if isinstance(cause, m.Require):
            return cause.guard.error(frame.sizes())
        assert isinstance(cause, m.Assume) and cause.is_guess, f"the inputs no longer fit {cause}"
        return WrongGuess()

    def _blame(self, buffer: int) -> str:
        launches = (x for x in self.module.statements() if isinstance(x, m.Launch))
        work = next((x.work for x in launches if buffer in dict(x.buffers)), None)
        return "the run" if work is None else f"the run, mostly for node '{work.node}' ({work.op}),"

    def _profile(self, inputs: Sequence[Any], binding: Binding, run: m.Run) -> list[Any]:
        machine = profiling.HostMachine(self._kernels, self._host.threads, binding.threads, inputs)
        return profiling.profile(self.module, self._callees, machine, inputs, binding, run)

    def kernels(self) -> list[KernelTime]:
        return m.Interpreter(self.module, self._callees).kernels()

    def release_memory(self) -> None:
        self._frames = {}
        with contextlib.suppress(IndexError):  # Other threads may take them meanwhile.
            for _ in range(len(self._host.idle)):
                workspace = self._host.idle.pop(0)
                workspace.release()
                self._host.idle.append(workspace)
