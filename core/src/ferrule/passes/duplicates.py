"""Common subexpressions."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ferrule.graph import OPERATORS, Constant, Expr, Graph, Node, Value
from ferrule.passes.driver import MAX_ORIGINS, finish

_MOST_COMPARED = 4096  # Items of a list. Hashing a forest's lists would take longer than compiling it.


def merge_duplicates(graph: Graph, limit: int) -> int:
    """Keep the first of the nodes that compute the same thing, and return how many went."""
    first: dict[Hashable, Node] = {}
    count = 0
    for node in graph.nodes:
        if count == limit or not is_pure(node):
            continue
        twin = first.setdefault(computation_key(node), node)
        if twin is not node:
            count += 1
            if len(twin.origins) < MAX_ORIGINS:
                twin.origins = tuple(dict.fromkeys(twin.origins + node.origins))
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                graph.replace(old, new)
    if count:
        graph.remove_dead_nodes()
        finish(graph, "merging duplicates")
    return count


def is_pure(node: Node) -> bool:
    """Whether equal inputs give equal results. A subgraph may hold a random operator."""
    return not OPERATORS[node.op].random and not any(isinstance(item, Graph) for item in node.attributes.values())


def computation_key(node: Node) -> Hashable:
    attributes = tuple((name, _attribute_key(item)) for name, item in sorted(node.attributes.items()))
    return node.op, len(node.outputs), attributes, tuple(map(_value_key, node.inputs))


def _value_key(value: Value | None) -> Hashable:
    if value is None or not value.is_known:
        return value
    if value.symbolic is not None:
        return value.type, tuple(value.symbolic.flat)
    return _attribute_key(value.constant)


def _attribute_key(item: Any) -> Hashable:
    if isinstance(item, Constant):
        return item.key
    if isinstance(item, tuple):
        return tuple(map(_attribute_key, item)) if len(item) <= _MOST_COMPARED else _Same(item)
    if isinstance(item, float):
        return item.hex()  # 0.0 and -0.0 compare equal.
    return item if item is None or isinstance(item, int | str | bytes | Expr) else _Same(item)


class _Same:
    """Compares by identity, and keeps its subject alive so that the identity is not reused."""

    def __init__(self, subject: object) -> None:
        self.subject = subject

    def __hash__(self) -> int:
        return id(self.subject)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.subject is self.subject
