"""Runs a graph of which only part is native: as native phases, with NumPy kernels between them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule.graph import Array, Constant, Graph, Node, Sizes, Value
from ferrule.providers.contract import Executable, KernelTime
from ferrule.providers.devices import fill
from ferrule_ep_cpu.numpy_ops import numpy_kernel

CompilePhase = Callable[[Graph, Sequence[Node], Sequence[Value], Sequence[Value]], Executable]


class NumPyStep(Executable):
    """One node. Its results may be views of anything."""

    def __init__(self, node: Node, read: Callable[[Constant], Array]) -> None:
        kernel = numpy_kernel(node)
        assert kernel is not None, f"{node} has no NumPy kernel"
        self._node, self._kernel = node, kernel
        self.inputs = [value for value in node.operands if not value.is_known]
        self._constants = {value: read(value.constant) for value in node.operands if value.constant is not None}

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        data = self._constants | dict(zip(self.inputs, inputs, strict=True))
        return self._kernel([v and (data[v] if v in data else v.read(sizes)) for v in self._node.inputs])

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        start = time.perf_counter()
        results = self.run(inputs, sizes)
        return results, self.kernels(time.perf_counter() - start)

    def kernels(self, seconds: float = 0.0) -> list[KernelTime]:
        return [KernelTime(self._node.name, self._node.op, self._node.origins, "numpy", seconds)]


@dataclass
class _Part:
    executable: Executable
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    is_native: bool
    last_uses: list[Value] = field(default_factory=list)


class Phases(Executable):
    def __init__(self, graph: Graph, parts: list[_Part], read: Callable[[Constant], Array]) -> None:
        self._inputs, self._outputs, self._parts = graph.inputs, graph.outputs, parts
        self._constants = {value: read(value.constant) for value in graph.outputs if value.constant is not None}
        last_part = {value: part for part in parts for value in (*part.outputs, *part.inputs)}
        for value, part in last_part.items():
            if not value.is_output:
                part.last_uses.append(value)
        native = {value for part in parts if part.is_native for value in part.outputs}
        # What a NumPy kernel has seen may live on in a view that it returned, but those are copied.
        first = {value: position for position, value in reversed(list(enumerate(graph.outputs)))}
        self._is_fresh = [value in native and first[value] == n for n, value in enumerate(graph.outputs)]

    def _execute(self, inputs: Sequence[Any], sizes: Sizes, times: list[KernelTime] | None) -> list[Any]:
        data = self._constants | dict(zip(self._inputs, inputs, strict=True))
        for part in self._parts:
            operands = [data[value] for value in part.inputs]
            if part.is_native:
                operands = [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in operands]
            if times is None:
                results = part.executable.run(operands, sizes)
            else:
                results, found = part.executable.profile(operands, sizes)
                times += found or ()
            data.update(zip(part.outputs, results, strict=True))
            for value in part.last_uses:
                del data[value]
        results = [data[value] if value in data else value.read(sizes) for value in self._outputs]
        return [x if is_fresh else _copy(x) for x, is_fresh in zip(results, self._is_fresh, strict=True)]

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        results = self._execute(inputs, sizes, None)
        return fill(outputs, results)

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        times: list[KernelTime] = []
        return self._execute(inputs, sizes, times), times

    def kernels(self) -> list[KernelTime]:
        return [kernel for part in self._parts for kernel in part.executable.kernels() or ()]

    def release_memory(self) -> None:
        for part in self._parts:
            part.executable.release_memory()


def _copy(x: Any) -> Any:
    """A sequence shares its tensors with the one that it was made from, or appending would take quadratic time."""
    return np.array(x, order="C") if isinstance(x, np.ndarray) else x


def compile_phases(
    graph: Graph, is_native: Callable[[Node], bool], compile_native: CompilePhase, read: Callable[[Constant], Array]
) -> Executable:
    """Even phases are NumPy's and odd ones native. Each node takes the earliest that its operands allow."""
    number: dict[Node, int] = {}
    phases: dict[int, list[Node]] = {}
    for node in graph.nodes:
        ready = max((number[value.producer] for value in node.operands if value.producer in number), default=0)
        number[node] = ready + (ready % 2 != is_native(node))
        phases.setdefault(number[node], []).append(node)
    results = {value for value in graph.outputs if value.producer in number}
    if list(phases) == [1] and len(results) == len(graph.outputs):
        return compile_native(graph, graph.nodes, graph.inputs, graph.outputs)
    parts = []
    for phase, nodes in sorted(phases.items()):
        if phase % 2 == 0:
            steps = [NumPyStep(node, read) for node in nodes]
            parts += [_Part(step, step.inputs, node.outputs, False) for step, node in zip(steps, nodes, strict=True)]
            continue
        operands = dict.fromkeys(value for node in nodes for value in node.operands if not value.is_known)
        inputs = [value for value in operands if value.producer is None or number.get(value.producer) != phase]
        made = [value for node in nodes for value in node.outputs]
        outputs = [
            value for value in made if value in results or any(number.get(u, phase) != phase for u in value.users)
        ]
        parts.append(_Part(compile_native(graph, nodes, inputs, outputs), inputs, outputs, True))
    return Phases(graph, parts, read)
