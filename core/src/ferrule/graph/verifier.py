"""Checks the invariants of a typed graph. Tests run it after every pass."""

from __future__ import annotations

from ferrule.graph.graphs import Graph
from ferrule.graph.nodes import Node, Value


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    nodes = set(graph.nodes)

    def insist(holds: bool, subject: Node | Value, problem: str) -> None:
        if not holds:
            raise AssertionError(f"{subject} {problem} in\n{graph}")

    for node in graph.nodes:
        for value in node.operands:
            insist(value in defined or value.is_known, node, f"reads {value} before it is made")
            insist(node in value.users, node, f"is not among the users of {value}")
        for value in node.outputs:
            insist(value.producer is node and value not in defined, value, "has two producers")
            insist(nodes.issuperset(value.users), value, "has a user that is gone")
            insist(value.is_output == (value in graph.outputs), value, "has a stale output flag")
            defined.add(value)
    for value in graph.outputs:
        insist(value in defined or value.is_known, value, "is never made")
