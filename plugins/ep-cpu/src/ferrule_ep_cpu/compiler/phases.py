"""Splits a graph into native phases, and the NumPy nodes between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule.graph import Array, Constant, Graph, Node, Value
from ferrule.graph.nodes import Copies
from ferrule_ep_cpu.runtime.phases import Phase, Phases
from ferrule_ep_cpu.runtime.table import StepTable

CompilePhase = Callable[[Graph, Sequence[Node], Sequence[Value], Sequence[Value]], StepTable]


def compile_phases(
    graph: Graph, is_native: Callable[[Node], bool], compile_native: CompilePhase, read: Callable[[Constant], Array]
) -> StepTable | Phases:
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
    parts, copies = [], Copies()

    def detached(values: Sequence[Value]) -> list[Value]:
        for value in values:
            if value.constant is not None and value not in copies:
                copies[value] = Value.of(Constant.of(read(value.constant)), value.name)
        return [copies[value] for value in values]

    for phase, nodes in sorted(phases.items()):
        if phase % 2 == 0:
            for node in nodes:
                given = [value for value in detached(node.operands) if not value.is_known]
                parts.append(Phase(copies.node(node), given, detached(node.outputs)))
            continue
        operands = dict.fromkeys(value for node in nodes for value in node.operands if not value.is_known)
        inputs = [value for value in operands if value.producer is None or number.get(value.producer) != phase]
        made = [value for node in nodes for value in node.outputs]
        outputs = [
            value for value in made if value in results or any(number.get(u, phase) != phase for u in value.users)
        ]
        parts.append(Phase(compile_native(graph, nodes, inputs, outputs), detached(inputs), detached(outputs)))
    return Phases(detached(graph.inputs), detached(graph.outputs), parts)
