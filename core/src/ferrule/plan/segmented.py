"""The module of a graph that several providers share: it calls their segments, and copies between their devices."""

from __future__ import annotations

from collections.abc import Mapping

from ferrule.errors import EPFail, FerruleError
from ferrule.formats.model import listing
from ferrule.graph import Array, Graph, NeedsExample, Node, Value
from ferrule.module import Call, Callee, Copy, Module, Operand, Statement, Work, guards
from ferrule.module.interpreter import HOST
from ferrule.partition import ENGINE, Placement, Segment, segments
from ferrule.plan.callees import PlacedNode, SegmentCallee
from ferrule.providers.devices import Device
from ferrule.providers.selection import OpenProvider


class SegmentedModule:
    def __init__(
        self, graph: Graph, placements: Mapping[Node, Placement], controls: Mapping[Node, Callee], *, has_devices: bool
    ) -> None:
        self.callees: list[Callee] = []
        self.devices: dict[str, Device] = {}
        self._graph = graph
        self._placements = placements
        self._has_devices = has_devices
        self._body: list[Statement] = []
        self._constants: dict[int, Array] = {}
        self._count = 0
        self._operands = {value: self._new(value) for value in graph.inputs}
        self._located: dict[tuple[Value, Device | None], Operand] = {}  # Those whose memory is known.
        inputs = tuple(self._operands.values())
        for segment in segments(graph, placements):
            if segment.provider is None:
                (node,) = segment.nodes
                self._run_by_core(node, controls[node])
            else:
                self._run_segment(segment, segment.provider)
        outputs: dict[Operand, None] = {}
        for value in graph.outputs:
            operand = self._operand(value)
            # A result belongs to the caller, so it shares no memory with an input, a constant or another result.
            if operand in outputs or operand.buffer < len(inputs) or operand.buffer in self._constants:
                operand = self._copy(value, operand, None)
            outputs[operand] = None
        prologue = guards.prologue(graph)
        self.module = Module(graph.name, inputs, tuple(outputs), prologue, tuple(self._body), (), self._constants)

    def _run_by_core(self, node: Node, callee: Callee) -> None:
        if node.op != ENGINE:
            self._call(callee, [self._operand(value) for value in node.operands], node.outputs, node)
            return
        has_sizes = bool(node.attributes["executable"].symbols)
        operands = [self._operand(value) for value in node.operands[:has_sizes]]
        operands += [self._operand_on(value, callee.device) for value in node.operands[has_sizes:]]
        self._call(callee, operands, node.outputs, node)
        for value in node.outputs:
            self._located[value, callee.device] = self._operands[value]

    def _run_segment(self, segment: Segment, provider: OpenProvider) -> None:
        device = provider.provider.device
        nodes = [PlacedNode(n.name, n.op, n.origins, self._placements[n].refusals) for n in segment.nodes]
        try:
            executable = provider.provider.compile(segment.graph(self._graph))
        except (FerruleError, MemoryError, NeedsExample):
            raise
        except Exception as error:
            names = listing((node.name for node in nodes), 3)
            raise EPFail(f"the provider '{provider.name}' failed to compile the nodes {names}: {error!r}") from error
        operands = [self._operand_on(value, device) for value in segment.inputs]
        self._call(SegmentCallee(provider, executable, nodes), operands, segment.outputs, segment.nodes[0])
        for value in segment.outputs:
            self._located[value, device] = self._operands[value]

    def _call(self, callee: Callee, operands: list[Operand], values: list[Value], first: Node) -> None:
        results = tuple(map(self._new, values))
        self._operands.update(zip(values, results, strict=True))
        defines = self._graph.revealed_sizes(values)
        self._body.append(Call(len(self.callees), tuple(operands), results, defines, Work(first.name, first.op)))
        self.callees.append(callee)

    def _new(self, value: Value) -> Operand:
        self._count += 1
        return Operand(self._count - 1, value.type)

    def _copy(self, value: Value, source: Operand, device: str | None) -> Operand:
        target = self._new(value)
        self._body.append(Copy(target, source, device, value.name))
        return target

    def _operand(self, value: Value) -> Operand:
        if value not in self._operands:
            operand = self._operands[value] = self._new(value)
            if value.symbolic is not None:
                self._body.append(Copy(operand, tuple(value.symbolic.flat), name=value.name))
            else:
                self._constants[operand.buffer] = value.read({}).copy()
        return self._operands[value]

    def _operand_on(self, value: Value, device: Device | None) -> Operand:
        if not self._has_devices:
            return self._operand(value)
        if (value, device) not in self._located:
            if device is not None:
                self.devices[str(device)] = device
            self._located[value, device] = self._copy(
                value, self._operand(value), HOST if device is None else str(device)
            )
        return self._located[value, device]
