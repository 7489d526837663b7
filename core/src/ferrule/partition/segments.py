"""Groups placed nodes into segments that can run one after another."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

from ferrule.graph import Graph, Node, Value
from ferrule.graph.nodes import Copies
from ferrule.partition.placement import Placement
from ferrule.providers.selection import OpenProvider


@dataclass(frozen=True)
class Segment:
    """Nodes of one provider, or one control-flow node."""

    provider: OpenProvider | None
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]

    def graph(self, whole: Graph) -> Graph:
        """A copy that the provider may rewrite."""
        copies = Copies()
        graph = Graph(whole.name, [copies[value] for value in self.inputs], [], [], whole.constraints, whole.evaluator)
        graph.nodes = [copies.node(node) for node in self.nodes]
        graph.set_outputs(copies[value] for value in self.outputs)
        return graph


def segments(graph: Graph, placements: Mapping[Node, Placement]) -> list[Segment]:
    """A provider goes on for as long as any of its nodes is ready, so no segment waits for a later one."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    waiting = {node: len({value for value in node.operands if value.producer in positions}) for node in graph.nodes}
    ready: dict[OpenProvider | None, list[int]] = {placement.provider: [] for placement in placements.values()}
    for node in graph.nodes:
        if waiting[node] == 0:
            ready[placements[node].provider].append(positions[node])
    found = []
    while any(ready.values()):
        provider = min((key for key in ready if ready[key]), key=lambda key: ready[key][0])
        nodes: list[Node] = []
        while ready[provider] and (provider is not None or not nodes):
            nodes.append(graph.nodes[heapq.heappop(ready[provider])])
            for user in (user for value in nodes[-1].outputs for user in value.users if user in waiting):
                waiting[user] -= 1
                if waiting[user] == 0:
                    heapq.heappush(ready[placements[user].provider], positions[user])
        found.append(_segment(provider, nodes))
    return found


def _segment(provider: OpenProvider | None, nodes: list[Node]) -> Segment:
    inside = set(nodes)
    read = (value for node in nodes for value in node.operands)
    inputs = dict.fromkeys(value for value in read if not value.is_known and value.producer not in inside)
    made = (value for node in nodes for value in node.outputs)
    return Segment(provider, nodes, list(inputs), [v for v in made if v.is_output or not inside.issuperset(v.users)])
