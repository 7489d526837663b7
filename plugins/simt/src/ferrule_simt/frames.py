"""A module's launches for one set of sizes, which the core's interpreter finds by walking it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import module as m
from ferrule.graph import Sizes, TensorType, dims
from ferrule_simt.calls import Algorithm, DeviceCall, DeviceKernel
from ferrule_simt.device import BoundLaunch, SimtDevice
from ferrule_simt.memory import SimtBuffer

_BYTE = np.dtype(np.uint8)
_FARTHEST = 2**59  # Bytes. Only an empty view starts further off.


class Queued(NamedTuple):
    statement: int  # Which of the module's launches it is part of.
    call: DeviceCall
    launch: BoundLaunch
    externals: list[tuple[int, int, int]]  # Which pointer, the input or output that it points into, and how far.
    is_copy: bool


class _Choice(NamedTuple):
    algorithm: Algorithm
    calls: list[
        tuple[DeviceCall, Any, int, tuple[int, ...]]
    ]  # Those with work to do, with function, groups and numbers.


class DeviceFrame(m.Machine):
    """With the memory that the launches use besides inputs and outputs. Nothing runs until they are queued."""

    def __init__(
        self,
        interpreter: m.Interpreter,
        device: SimtDevice,
        functions: Mapping[DeviceCall, Any],
        status: SimtBuffer | None,
    ) -> None:
        self.sizes: Sizes | None = None
        self.queued: list[Queued] = []
        self.kinds: list[str] = []  # For each of the module's launches.
        self.results: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        self.repeats: dict[Hashable, Any] = {}  # The executable's notes on runs with these sizes.
        self._interpreter = interpreter
        self._module = interpreter.module
        self._device = device
        self._functions = functions
        self._status = status
        self._slots = m.assign_slots(self._module)
        self._arena: dict[int, SimtBuffer] = {}
        self._choices: dict[int, _Choice] = {}  # By kernel. Identical layers launch one kernel with the same sizes.
        self._uploaded: dict[int, tuple[Any, SimtBuffer]] = {}  # Tensors of sizes, by the `id` of their arrays.

    def bind(self, sizes: Sizes) -> DeviceFrame:
        if self.sizes is sizes:
            return self
        self.sizes = None
        self.repeats = {}
        self.queued = []
        self.kinds = []
        self._choices = {}
        self._uploaded = {}
        module = self._module
        # An input or an output is known by its position, until a run gives its memory.
        state = self._interpreter.start(range(len(module.inputs)), sizes, machine=self)
        state.buffers.update((y.buffer, position) for position, y in enumerate(module.outputs, len(module.inputs)))
        types = (y.type for y in module.outputs if isinstance(y.type, TensorType))
        self.results = [(dims.evaluate_shape(found.shape, sizes), found.dtype.numpy) for found in types]
        # Each slot is an allocation of its own, so only a single tensor can exceed the device's largest.
        for slot, candidates in itertools.chain.from_iterable(run.items() for run in self._slots.sizes.values()):
            nbytes = max(map(state.size, candidates))
            if slot not in self._arena or self._arena[slot].block.size < nbytes:
                self._arena.pop(slot, None)
                self._arena[slot] = self._device.allocate((nbytes,), _BYTE)
        self._interpreter.run_body(state)
        self.sizes = sizes
        return self

    def allocate(self, buffer: int, size: int, old: Any) -> SimtBuffer:
        return self._arena[self._slots.number[buffer]]

    def launch(self, launch: m.Launch, buffers: list[tuple[Any, int]], sizes: list[int], scratch: int) -> float:
        if launch.kernel not in self._choices:
            self._choices[launch.kernel] = self._choose(launch, sizes)
        algorithm, calls = self._choices[launch.kernel]
        statement = len(self.kinds)
        self.kinds.append(algorithm.kind)
        for call, function, groups, numbers in calls:
            bound = BoundLaunch(function, groups, [], list(numbers))
            externals = []
            for position, slot in enumerate(call.slots):
                tensor, offset = buffers[slot]
                offset = offset if abs(offset) < _FARTHEST else 0
                if isinstance(tensor, int):
                    externals.append((position, tensor, offset))
                    bound.pointers.append((None, offset))
                else:
                    memory, first = self._on_device(tensor).pointer
                    bound.pointers.append((memory, first + offset))
            if isinstance(call, DeviceKernel) and call.has_checks:
                assert self._status is not None
                bound.pointers.append(self._status.pointer)
                bound.numbers.append(statement)
            self.queued.append(Queued(statement, call, bound, externals, algorithm.is_copy))
        return 0.0

    def _choose(self, launch: m.Launch, values: list[int]) -> _Choice:
        """The first algorithm whose needs are met."""
        symbols = (symbol for size in launch.sizes for symbol in dims.symbols(size))
        evaluate = functools.partial(dims.evaluate, sizes=dict(zip(symbols, values, strict=True)), memo={})
        algorithm = next(
            algorithm
            for algorithm in self._module.kernels[launch.kernel]
            if all(evaluate(x) >= 0 for x in algorithm.needs)
        )
        calls = [
            (call, self._functions[call], groups, tuple(map(evaluate, call.numbers)))
            for call in algorithm.calls
            if (groups := evaluate(call.groups)) > 0
        ]
        return _Choice(algorithm, calls)

    def _on_device(self, tensor: Any) -> SimtBuffer:
        if isinstance(tensor, SimtBuffer):
            return tensor
        if id(tensor) not in self._uploaded:
            buffer = self._device.allocate(tensor.shape, tensor.dtype)
            self._device.write(buffer, tensor)
            self._uploaded[id(tensor)] = tensor, buffer
        return self._uploaded[id(tensor)][1]

    def launches(self, tensors: Sequence[SimtBuffer]) -> dict[int, BoundLaunch]:
        """By their place in `queued`. A copy of a tensor onto itself is left out."""
        found = {}
        for number, (_, _, launch, externals, is_copy) in enumerate(self.queued):
            for position, external, offset in externals:
                launch.pointers[position] = tensors[external].block.memory, tensors[external].offset + offset
            is_needless = is_copy and len(externals) == 2 and len({tensors[n].start for _, n, _ in externals}) == 1
            if not is_needless:
                found[number] = launch
        return found
