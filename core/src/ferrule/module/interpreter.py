"""Walks a module in Python. It serves several providers in one run, devices, and profiles."""

from __future__ import annotations

import abc
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule.graph import Array, Dim, Sizes, TensorType, dims
from ferrule.graph.constraints import WrongGuess, refine
from ferrule.graph.dims import Symbol
from ferrule.module import statements as s
from ferrule.module.calls import Expected, expected_shapes, make_call
from ferrule.module.contract import Callee, Entry, Event, Run
from ferrule.module.lifetimes import last_uses
from ferrule.providers import Buffer, Device, KernelTime
from ferrule.providers.devices import duplicate, move
from ferrule.providers.discovery import HOST as HOST_PROVIDER

HOST = "host"  # As the `device` of a `Copy`.


class Machine(abc.ABC):
    """What gives `Alloc` and `Launch` their meaning."""

    @abc.abstractmethod
    def allocate(self, buffer: int, size: int, old: Any) -> Any:
        """Memory that starts with the content of `old`, unless that is None."""

    @abc.abstractmethod
    def launch(self, launch: s.Launch, buffers: list[tuple[Any, int]], sizes: list[int], scratch: int) -> float:
        """Returns the seconds that the kernel took, if it has run."""


@dataclass(slots=True)
class State:
    """Of one run."""

    buffers: dict[int, Any]
    sizes: dict[Symbol, int]
    bound: Sizes  # What the prologue found. Callees know it by its identity.
    run: Run | None = None
    machine: Machine | None = None
    targets: dict[int, Any] = field(default_factory=dict)  # By buffer.
    times: dict[int, KernelTime] | None = None  # By the `id` of a statement, in a profile.
    evaluated: dict[Dim, int] = field(default_factory=dict)  # Since the latest turn of a loop.

    def size(self, dim: Dim) -> int:
        if dim not in self.evaluated:
            self.evaluated[dim] = dims.evaluate(dim, self.sizes)
        return self.evaluated[dim]

    def value(self, operand: s.Operand) -> Any:
        memory = self.buffers[operand.buffer]
        if operand.offset is None:
            return memory
        assert isinstance(operand.type, TensorType)
        shape = dims.evaluate_shape(operand.type.shape, self.sizes)
        if 0 in shape:
            return np.empty(shape, operand.type.dtype.numpy)
        return np.ndarray(shape, operand.type.dtype.numpy, memory.reshape(-1).view(np.uint8), self.size(operand.offset))


class _Unfit(Exception):
    """The inputs need another variant."""


class Interpreter(Entry):
    def __init__(
        self, module: s.Module, callees: Sequence[Callee] = (), devices: Mapping[str, Device] | None = None
    ) -> None:
        self.module = module
        self.callees = callees
        self.devices = devices or {}
        self._dying = last_uses(module)
        self._calls = [statement for statement in module.statements() if isinstance(statement, s.Call)]
        self._makers = {result.buffer: call for call in self._calls for result in call.results}
        # Where all sizes are the prologue's, the shapes that a call must return are found once.
        defining = (s.Let, s.ReadSize, s.While)
        self._is_dynamic = any(isinstance(statement, defining) for statement in s.walk(module.body))
        self._defines_sizes = self._is_dynamic or any(call.defines for call in self._calls)
        self._expected: dict[int, tuple[Sizes, Expected]] = {}

    def bind(self, inputs: Sequence[Any], parameters: Sizes | None = None) -> Sizes | None:
        sizes = dict(parameters or {})
        try:
            self._block(self.module.prologue, State(dict(enumerate(inputs)), sizes, sizes))
        except _Unfit:
            return None
        return sizes

    def run(
        self, inputs: Sequence[Any], binding: Any, run: Run | None = None, targets: Sequence[Any] | None = None
    ) -> list[Any]:
        state = self.start(inputs, binding, run)
        if targets is not None:
            state.targets = self._usable(targets, inputs, binding)
        if run is not None and run.events is not None:
            return self.profile(state)
        return self.finish(state)

    def start(self, inputs: Sequence[Any], bound: Any, run: Run | None = None, machine: Machine | None = None) -> State:
        buffers = dict(enumerate(inputs)) | self.module.constants
        return State(buffers, dict(bound) if self._defines_sizes else bound, bound, run, machine)

    def finish(self, state: State) -> list[Any]:
        """Run the body. The caller has put the outputs that it gives among the buffers."""
        self.run_body(state)
        return [self._result(operand, state) for operand in self.module.outputs]

    def profile(self, state: State) -> list[Any]:
        """`finish`, with an event for the kernels that the module itself launches or calls."""
        assert state.run is not None and state.run.events is not None
        state.times = {}
        start = time.perf_counter()
        results = self.finish(state)
        if kernels := list(state.times.values()):
            name = f"the nodes '{kernels[0].name}' to '{kernels[-1].name}'"
            state.run.events.append(Event(name, HOST_PROVIDER, start, time.perf_counter() - start, kernels))
        return results

    def run_body(self, state: State) -> None:
        self._block(self.module.body, state)

    def kernels(self) -> list[KernelTime]:
        found = []
        for statement in self.module.statements():
            if isinstance(statement, s.Launch):
                found.append(_kernel_time(statement.work, "native"))
            elif isinstance(statement, s.Call) and (kind := self.callees[statement.callee].kind):
                found.append(_kernel_time(statement.work, kind))
        return found

    def release_memory(self) -> None:
        for callee in self.callees:
            callee.release_memory()

    def _result(self, operand: s.Operand, state: State) -> Any:
        return state.value(operand) if operand.offset is None else state.value(operand).copy()

    def _usable(self, targets: Sequence[Any], inputs: Sequence[Any], sizes: Sizes) -> dict[int, Any]:
        """The targets that a callee may write itself."""
        usable = {}
        taken = [x for x in inputs if isinstance(x, np.ndarray | Buffer)]
        for operand, target in zip(self.module.outputs, targets, strict=False):
            call = self._makers.get(operand.buffer)
            if call is None or call.defines or not self.callees[call.callee].takes_targets:
                continue
            callee = self.callees[call.callee]
            if not fits(target, operand, sizes, callee.device):
                continue
            # With several calls, an early one could overwrite what a later one reads.
            is_alone = len(self._calls) == 1 and self.module.body[-1] is call
            if (is_alone and callee.allows_overlap) or not any(_overlap(target, x) for x in taken):
                usable[operand.buffer] = target
                taken.append(target)
        return usable

    def _block(self, block: s.Block, state: State) -> None:
        for statement in block:
            _MEANINGS[type(statement)](self, statement, state)
            for buffer in self._dying.get(id(statement), ()):
                state.buffers.pop(buffer, None)

    def _bind(self, bind: s.Bind, state: State) -> None:
        x = state.buffers[bind.input.buffer]
        if not has_type(bind, x):
            raise _Unfit
        if isinstance(bind.input.type, TensorType):
            for dim, size in zip(bind.input.type.shape, x.shape, strict=True):
                symbol = dims.as_symbol(dim)
                if symbol is not None:
                    dim = state.sizes.setdefault(symbol, size)
                # Any other expression comes from an earlier stage, which made it true.
                if isinstance(dim, int) and dim != size:
                    raise _Unfit

    def _let(self, let: s.Let, state: State) -> None:
        state.sizes[let.symbol] = state.size(let.size)

    def _require(self, require: s.Require, state: State) -> None:
        if not require.condition.holds(state.size(require.condition.dim)):
            raise require.guard.error(state.sizes)

    def _assume(self, assume: s.Assume, state: State) -> None:
        if not assume.condition.holds(state.size(assume.condition.dim)):
            raise WrongGuess if assume.is_guess else _Unfit

    def _alloc(self, alloc: s.Alloc, state: State) -> None:
        assert state.machine is not None
        old = state.buffers[alloc.buffer] if alloc.grows else None
        state.buffers[alloc.buffer] = state.machine.allocate(alloc.buffer, state.size(alloc.size), old)

    def _launch(self, launch: s.Launch, state: State) -> None:
        assert state.machine is not None
        if state.run is not None:
            state.run.check()
        buffers = [(state.buffers[buffer], state.size(offset)) for buffer, offset in launch.buffers]
        sizes = [state.size(size) for size in launch.sizes]
        scratch = state.size(launch.scratch)
        _record(launch, "native", state, state.machine.launch(launch, buffers, sizes, scratch))

    def _read_size(self, read: s.ReadSize, state: State) -> None:
        numbers = np.asarray(state.value(read.source)).reshape(-1).tolist()
        state.sizes.update(zip(read.symbols, map(int, numbers), strict=True))

    def _copy(self, copy: s.Copy, state: State) -> None:
        if not isinstance(copy.source, s.Operand):
            assert isinstance(copy.target.type, TensorType)
            result = integers([state.size(size) for size in copy.source], copy.target.type)
        elif copy.device is None:
            result = duplicate(state.value(copy.source))
        else:
            start = time.perf_counter()
            source = state.value(copy.source)
            result = move(source, None if copy.device == HOST else self.devices[copy.device])
            if state.run is not None and state.run.events is not None and result is not source:
                state.run.events.append(Event(f"copy '{copy.name}'", "core", start, time.perf_counter() - start))
        state.buffers[copy.target.buffer] = result

    def _call(self, call: s.Call, state: State) -> None:
        if state.run is not None:
            state.run.check()
        known_for, expected = self._expected.get(id(call), (None, []))
        if known_for is not state.bound or self._is_dynamic:
            expected = expected_shapes(call, state.sizes)
            self._expected[id(call)] = state.bound, expected
        callee = self.callees[call.callee]
        inputs = [state.value(operand) for operand in call.operands]
        targets = [state.targets.get(result.buffer) for result in call.results] if state.targets else None
        start = time.perf_counter()
        results, defined = make_call(call, callee, inputs, state.bound, expected, state.run, targets)
        _record(call, callee.kind, state, time.perf_counter() - start)
        if defined:
            state.sizes.update(defined)
        state.buffers.update(zip((result.buffer for result in call.results), results, strict=True))

    def _if(self, choice: s.If, state: State) -> None:
        self._block(choice.branches[state.size(choice.condition) <= 0], state)

    def _while(self, loop: s.While, state: State) -> None:
        buffers = state.buffers
        state.sizes.update([(symbol, state.size(first)) for symbol, first, _ in loop.sizes])
        while state.size(loop.condition) > 0:
            if state.run is not None:
                state.run.check()
            self._block(loop.body, state)
            state.sizes.update([(symbol, state.size(following)) for symbol, _, following in loop.sizes])
            state.evaluated.clear()
            for argument, result in loop.buffers:
                buffers[argument], buffers[result] = buffers[result], buffers[argument]


_MEANINGS: dict[type, Any] = {
    s.Bind: Interpreter._bind,
    s.Let: Interpreter._let,
    s.Require: Interpreter._require,
    s.Assume: Interpreter._assume,
    s.Alloc: Interpreter._alloc,
    s.Launch: Interpreter._launch,
    s.ReadSize: Interpreter._read_size,
    s.Copy: Interpreter._copy,
    s.Call: Interpreter._call,
    s.If: Interpreter._if,
    s.While: Interpreter._while,
}


def has_type(bind: s.Bind, x: Any) -> bool:
    """All that a `Bind` asks of an input, but for its sizes."""
    expected = bind.input.type
    if not isinstance(expected, TensorType):
        return expected == refine(expected, x)
    if not hasattr(x, "shape") or len(x.shape) != len(expected.shape) or x.dtype != expected.dtype.numpy:
        return False
    return bind.content is None or (x.shape == bind.content.shape and _same_data(np.asarray(x), bind.content))


def fits(target: Any, operand: s.Operand, sizes: Sizes, device: Device | None) -> bool:
    if not isinstance(operand.type, TensorType) or not isinstance(target, np.ndarray | Buffer):
        return False
    is_there = target.device == device if isinstance(target, Buffer) else device is None and target.flags.carray
    shape = dims.evaluate_shape(operand.type.shape, sizes)
    return is_there and (target.shape, target.dtype) == (shape, operand.type.dtype.numpy)


def integers(numbers: Sequence[int], found: TensorType) -> Array:
    """Integer tensors wrap around, and Python's integers do not."""
    wrapped = np.array([number % 2**64 for number in numbers], np.uint64)
    return wrapped.astype(found.dtype.numpy).reshape(dims.evaluate_shape(found.shape, {}))


def _kernel_time(work: s.Work, kind: str, seconds: float = 0.0, flops: int = 0, moved: int = 0) -> KernelTime:
    return KernelTime(work.node, work.op, work.origins, kind, seconds, flops, moved)


def _record(statement: s.Launch | s.Call, kind: str, state: State, seconds: float) -> None:
    """A statement in a loop gets the sum over its turns."""
    if state.times is not None and kind:
        work = statement.work
        before = state.times.get(id(statement)) or _kernel_time(work, kind)
        flops = before.flops + state.size(work.flops)
        moved = before.bytes + state.size(work.bytes)
        state.times[id(statement)] = _kernel_time(work, kind, before.seconds + seconds, flops, moved)


def _same_data(a: Array, b: Array) -> bool:
    return a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()


def _overlap(a: Array | Buffer, b: Array | Buffer) -> bool:
    if isinstance(a, Buffer) and isinstance(b, Buffer):
        return a.overlaps(b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
