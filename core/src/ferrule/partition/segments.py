"""Groups placed nodes into segments that can run one after another."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ferrule.graph import Graph, Node, Value
from ferrule.graph.nodes import Copies
from ferrule.partition.placement import Placement
from ferrule.providers.selection import OpenProvider

Owner = TypeVar("Owner")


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
    found = []
    for provider, nodes in alternating_runs(graph.nodes, lambda node: placements[node].provider):
        found += [_segment(provider, nodes)] if provider else [_segment(None, [node]) for node in nodes]
    return found


def alternating_runs(nodes: Sequence[Node], owner: Callable[[Node], Owner]) -> Iterator[tuple[Owner, list[Node]]]:
    """An owner goes on for as long as any of its nodes is ready, so no run waits for a later one."""
    positions = {node: position for position, node in enumerate(nodes)}
    waiting = {node: len({value for value in node.operands if value.producer in positions}) for node in nodes}
    ready: dict[Owner, list[int]] = {owner(node): [] for node in nodes}
    for node in nodes:
        if waiting[node] == 0:
            ready[owner(node)].append(positions[node])
    while any(ready.values()):
        current = min((key for key in ready if ready[key]), key=lambda key: ready[key][0])
        run: list[Node] = []
        while ready[current]:
            run.append(nodes[heapq.heappop(ready[current])])
            for user in (user for value in run[-1].outputs for user in value.users if user in waiting):
                waiting[user] -= 1
                if waiting[user] == 0:
                    heapq.heappush(ready[owner(user)], positions[user])
        yield current, run


def _segment(provider: OpenProvider | None, nodes: list[Node]) -> Segment:
    inside = set(nodes)
    read = (value for node in nodes for value in node.operands)
    inputs = dict.fromkeys(value for value in read if not value.is_known and value.producer not in inside)
    made = (value for node in nodes for value in node.outputs)
    return Segment(provider, nodes, list(inputs), [v for v in made if v.is_output or not inside.issuperset(v.users)])
