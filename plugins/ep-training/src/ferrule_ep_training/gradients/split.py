"""Separate graphs for the forward and the backward pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ferrule.graph import Graph, Node, Value
from ferrule_ep_training.gradients.reverse import differentiate


def split(
    graph: Graph, wrt: Sequence[Value], results: Sequence[Value], regions: Mapping[Node, str] | None = None
) -> tuple[Graph, Graph, list[int | None]]:
    """Differentiate `results`, some of the outputs of the typed `graph`, which is changed.

    The forward graph takes the graph's inputs, and returns its outputs and then the saved values. The backward graph
    takes the graph's inputs, the saved values and a cotangent for each of `results`. The list gives the position of
    each gradient among its outputs, or None where there is none. A value that stays inside one of the nodes'
    `regions` is not saved, but computed again when the backward pass gets there.
    """
    forward = set(graph.nodes)
    homes = regions or {}
    inner = {x for node in homes for x in node.outputs if all(homes.get(user) == homes[node] for user in x.users)}
    cotangents = {value: Value(f"{value.name}.cotangent", value.type) for value in results}
    gradients = differentiate(graph, cotangents, wrt)
    found = [value for value in gradients if value is not None]
    read = [value for node in graph.nodes if node not in forward for value in node.operands] + found
    again: set[Node] = set()
    kept: dict[Value, None] = {}
    for value in map(_viewed, read):  # The list grows meanwhile.
        if value in inner and value.producer is not None:
            read += [] if value.producer in again else value.producer.operands
            again.add(value.producer)
        elif value.producer in forward:
            kept[value] = None
    saved = list(kept)
    backward = graph.copy(
        [*graph.inputs, *saved, *cotangents.values()], found, {value: Value(value.name, value.type) for value in saved}
    )
    if again:
        _delay(backward, len(backward.nodes) - (len(graph.nodes) - len(forward)))
    positions = iter(range(len(found)))
    return (
        graph.copy(graph.inputs, [*graph.outputs, *saved], {}),
        backward,
        [None if value is None else next(positions) for value in gradients],
    )


def _delay(graph: Graph, count: int) -> None:
    """Move each of the first `count` nodes to just before the first other node that needs it."""
    position = {node: n for n, node in enumerate(graph.nodes)}
    waiting = set(graph.nodes[:count])
    nodes: list[Node] = []
    for node in [*graph.nodes[count:], *graph.nodes[:count]]:
        if position[node] >= count or node in waiting:
            waiting.discard(node)
            needed = [node]
            for reader in needed:
                sources = {x.producer for x in reader.operands if x.producer is not None} & waiting
                waiting -= sources
                needed += sources
            nodes += sorted(needed, key=position.__getitem__)
    graph.nodes = nodes


def second_half(graph: Graph, first_half: Collection[Node]) -> tuple[list[Value], Graph]:
    """The activations that the other nodes read, and a graph of those nodes. It takes the inputs, and then these."""
    saved: dict[Value, None] = {}
    seen = set(graph.outputs)
    pending = list(graph.outputs)
    while pending:
        value = pending.pop()
        if (node := value.producer) is None:
            continue
        if node in first_half and value.dtype.is_float and value.rank and _viewed(value) is value:
            saved[value] = None
        else:  # Masks and sizes are made again.
            pending += [x for x in dict.fromkeys(node.operands) if x not in seen]
            seen.update(node.operands)
    fresh = {value: Value(value.name, value.type) for value in saved}
    return list(saved), graph.copy([*graph.inputs, *saved], graph.outputs, fresh)


def _viewed(value: Value) -> Value:
    """A view costs nothing to make again, but a copy to save."""
    while (node := value.made_by("Transpose", "Reshape", "Expand")) is not None:
        value = node.operands[0]
    return value
