"""Runs a graph of which only part is native: as native phases, with NumPy kernels between them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.graph import Node, Sizes, Value
from ferrule.providers.contract import Executable, KernelTime
from ferrule.providers.devices import fill
from ferrule.storage import record
from ferrule_ep_cpu.runtime.executable import NativeExecutable, Threads
from ferrule_ep_cpu.runtime.table import StepTable


@record
@dataclass(frozen=True)
class Phase:
    work: StepTable | Node
    inputs: list[Value]
    outputs: list[Value]


@record
@dataclass(frozen=True)
class Phases:
    """Its values and nodes belong to no graph, and its constants are in memory."""

    inputs: list[Value]
    outputs: list[Value]
    parts: list[Phase]


class NumPyStep(Executable):
    """One node. Its results may be views of anything."""

    def __init__(self, node: Node, inputs: list[Value]) -> None:
        from ferrule_ep_cpu.numpy_ops import numpy_kernel  # A stored plan that is all native never needs them.

        kernel = numpy_kernel(node)
        assert kernel is not None, f"{node} has no NumPy kernel"
        self._node, self._kernel, self._inputs = node, kernel, inputs

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        data = dict(zip(self._inputs, inputs, strict=True))
        return self._kernel([v and (data[v] if v in data else v.read(sizes)) for v in self._node.inputs])

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        start = time.perf_counter()
        results = self.run(inputs, sizes)
        return results, self.kernels(time.perf_counter() - start)

    def kernels(self, seconds: float = 0.0) -> list[KernelTime]:
        return [KernelTime(self._node.name, self._node.op, self._node.origins, "numpy", seconds)]


class PhasedExecutable(Executable):
    def __init__(self, phases: Phases, threads: Threads) -> None:
        self.phases, parts, outputs = phases, phases.parts, phases.outputs
        self._executables = [
            NumPyStep(p.work, p.inputs) if isinstance(p.work, Node) else NativeExecutable(p.work, threads)
            for p in parts
        ]
        last_use = {value: n for n, part in enumerate(parts) for value in (*part.outputs, *part.inputs)}
        self._frees: list[list[Value]] = [[] for _ in parts]
        for value in last_use.keys() - set(outputs):
            self._frees[last_use[value]].append(value)
        native = {value for part in parts if isinstance(part.work, StepTable) for value in part.outputs}
        # What a NumPy kernel has seen may live on in a view that it returned, but those are copied.
        first = {value: position for position, value in reversed(list(enumerate(outputs)))}
        self._is_fresh = [value in native and first[value] == n for n, value in enumerate(outputs)]

    def _execute(self, inputs: Sequence[Any], sizes: Sizes, times: list[KernelTime] | None) -> list[Any]:
        data = dict(zip(self.phases.inputs, inputs, strict=True))
        for part, executable, frees in zip(self.phases.parts, self._executables, self._frees, strict=True):
            operands = [data[value] for value in part.inputs]
            if isinstance(part.work, StepTable):
                operands = [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in operands]
            if times is None:
                results = executable.run(operands, sizes)
            else:
                results, found = executable.profile(operands, sizes)
                times += found or ()
            data.update(zip(part.outputs, results, strict=True))
            for value in frees:
                del data[value]
        results = [data[value] if value in data else value.read(sizes) for value in self.phases.outputs]
        return [x if is_fresh else _copy(x) for x, is_fresh in zip(results, self._is_fresh, strict=True)]

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        results = self._execute(inputs, sizes, None)
        return fill(outputs, results)

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        times: list[KernelTime] = []
        return self._execute(inputs, sizes, times), times

    def kernels(self) -> list[KernelTime]:
        return [kernel for executable in self._executables for kernel in executable.kernels() or ()]

    def release_memory(self) -> None:
        for executable in self._executables:
            executable.release_memory()


def _copy(x: Any) -> Any:
    """A sequence shares its tensors with the one that it was made from, or appending would take quadratic time."""
    return np.array(x, order="C") if isinstance(x, np.ndarray) else x
