"""A plan: a flat list of steps over numbered slots."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ferrule.errors import EPFail, Fail, FerruleError
from ferrule.graph import Sizes, Value
from ferrule.providers.contract import Executable, KernelTime
from ferrule.providers.devices import Device, duplicate, move
from ferrule.providers.selection import OpenProvider
from ferrule.storage import record


@dataclass(frozen=True)
class Event:
    """A step of a profiled run. Times are those of `time.perf_counter`."""

    name: str
    provider: str
    start: float
    seconds: float
    kernels: Sequence[KernelTime] = ()


@dataclass(slots=True)
class Run:
    """What one run asks for besides its results. Most runs have none."""

    options: Any = None  # Has a `terminate`, which another thread may set.
    events: list[Event] | None = None

    def check(self) -> None:
        if self.options is not None and self.options.terminate:
            raise Fail("the run was stopped, because the terminate flag of its RunOptions is set")


@record
@dataclass(frozen=True, slots=True)
class PlacedNode:
    name: str
    op: str
    origins: tuple[str, ...]
    refusals: tuple[tuple[str, str], ...]


class Action(Protocol):
    def __call__(self, inputs: list[Any], sizes: Sizes, run: Run | None) -> Sequence[Any]: ...


@dataclass(slots=True)
class Step:
    action: Action
    reads: list[int]
    writes: list[int]
    frees: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Launch:
    """Runs a compiled segment."""

    provider: OpenProvider
    executable: Executable
    nodes: list[PlacedNode]

    def __call__(
        self, inputs: list[Any], sizes: Sizes, run: Run | None, outputs: Sequence[Any] | None = None
    ) -> list[Any]:
        try:
            if run is None or run.events is None:
                return self.executable.run(inputs, sizes, outputs)
            start = time.perf_counter()
            results, kernels = self.executable.profile(inputs, sizes)
            run.events.append(Event(str(self), self.provider.name, start, time.perf_counter() - start, kernels or ()))
            return results
        except (FerruleError, MemoryError):
            raise
        except Exception as error:
            raise EPFail(f"the provider '{self.provider.name}' failed while running {self}: {error!r}") from error

    def __str__(self) -> str:
        first, last = self.nodes[0], self.nodes[-1]
        return f"node '{first.name}' ({first.op})" if first is last else f"the nodes '{first.name}' to '{last.name}'"


@dataclass(frozen=True, slots=True)
class Transfer:
    """Brings a value to a device, or to the host."""

    name: str
    device: Device | None

    def __call__(self, inputs: list[Any], sizes: Sizes, run: Run | None) -> list[Any]:
        start = time.perf_counter()
        result = move(inputs[0], self.device)
        if run is not None and run.events is not None and result is not inputs[0]:
            run.events.append(Event(f"copy '{self.name}'", "core", start, time.perf_counter() - start))
        return [result]


@dataclass(frozen=True, slots=True)
class Read:
    """Gives a constant, or integers that follow from sizes."""

    value: Value

    def __call__(self, inputs: list[Any], sizes: Sizes, run: Run | None) -> list[Any]:
        return [duplicate(self.value.read(sizes))]


def copy_result(inputs: list[Any], sizes: Sizes, run: Run | None) -> list[Any]:
    """A result that is also an input, or another result, must not share its memory."""
    return [duplicate(inputs[0])]


class Plan:
    """The first slots hold the inputs."""

    def __init__(self, steps: list[Step], input_count: int, slot_count: int, results: list[int]) -> None:
        self.steps, self.slot_count, self.results = steps, slot_count, results
        self.result_names: list[str] = []  # Of the results that go to the caller.
        self._blank = [None] * (slot_count - input_count)
        last_use = {slot: step for step in steps for slot in (*step.writes, *step.reads)}
        for slot in last_use.keys() - set(results):
            last_use[slot].frees.append(slot)

    def execute(
        self, inputs: list[Any], sizes: Sizes, run: Run | None, targets: Sequence[Any] | None = None
    ) -> list[Any]:
        """A segment writes a result straight into its entry of `targets`, which the caller has found to fit."""
        slots = inputs + self._blank
        wanted = None if targets is None else dict(zip(self.results, targets, strict=True))
        for step in self.steps:
            if run is not None:
                run.check()
            operands = [slots[slot] for slot in step.reads]
            if wanted is not None and isinstance(step.action, Launch):
                results: Sequence[Any] = step.action(operands, sizes, run, [wanted.get(slot) for slot in step.writes])
            else:
                results = step.action(operands, sizes, run)
            for slot, result in zip(step.writes, results, strict=False):
                slots[slot] = result
            for slot in step.frees:
                slots[slot] = None
        return [slots[slot] for slot in self.results]

    def shortcut(self, input_count: int) -> Action | None:
        """The one segment, if the plan is nothing else. Most are, and a tiny model feels the slots' cost."""
        if len(self.steps) != 1:
            return None
        step = self.steps[0]
        is_whole = isinstance(step.action, Launch) and step.reads == list(range(input_count))
        return step.action if is_whole and step.writes == self.results else None
