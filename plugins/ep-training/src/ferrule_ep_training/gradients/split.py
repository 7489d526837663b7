"""Separate graphs for the forward and the backward pass."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ferrule.graph import Graph, Node, Value
from ferrule_ep_training.gradients.reverse import differentiate


def split(graph: Graph, wrt: Sequence[Value], results: Sequence[Value]) -> tuple[Graph, Graph, list[int | None]]:
    """Differentiate `results`, some of the outputs of the typed `graph`, which is changed.

    The forward graph takes the graph's inputs, and returns its outputs and then the saved values. The backward graph
    takes the graph's inputs, the saved values and a cotangent for each of `results`. The list gives the position of
    each gradient among its outputs, or None where there is none.
    """
    forward = set(graph.nodes)
    cotangents = {value: Value(f"{value.name}.cotangent", value.type) for value in results}
    gradients = differentiate(graph, cotangents, wrt)
    found = [value for value in gradients if value is not None]
    read = [value for node in graph.nodes if node not in forward for value in node.operands] + found
    saved = list(dict.fromkeys(value for value in map(_viewed, read) if value.producer in forward))
    backward = graph.copy(
        [*graph.inputs, *saved, *cotangents.values()], found, {value: Value(value.name, value.type) for value in saved}
    )
    positions = iter(range(len(found)))
    return (
        graph.copy(graph.inputs, [*graph.outputs, *saved], {}),
        backward,
        [None if value is None else next(positions) for value in gradients],
    )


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
