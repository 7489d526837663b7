"""Separate graphs for the forward and the backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from ferrule.graph import Graph, Node, Value
from ferrule_ep_training.gradients.reverse import differentiate


class Split:
    """Of a typed `graph`, which is changed. `wrt` are positions among its inputs, and `results` among its outputs.

    `forward` takes the graph's inputs, and returns its outputs and then the saved values. A value that stays inside
    one of the nodes' `regions` is not saved, but computed again when the backward pass gets there.
    """

    def __init__(
        self, graph: Graph, wrt: Sequence[int], results: Sequence[int], regions: Mapping[Node, str] | None = None
    ) -> None:
        self._wrt = wrt
        self._output_count = len(graph.outputs)
        forward = set(graph.nodes)
        homes = regions or {}
        inner = {x for node in homes for x in node.outputs if all(homes.get(user) == homes[node] for user in x.users)}
        gradients = self._differentiate(graph, results)[1]
        self.has_gradient = [value is not None for value in gradients]
        read = [value for node in graph.nodes if node not in forward for value in node.operands]
        read += filter(None, gradients)
        again: set[Node] = set()
        saved: dict[Value, None] = {}
        for value in map(_viewed, read):  # The list grows meanwhile.
            if value in inner and value.producer is not None:
                read += [] if value.producer in again else value.producer.operands
                again.add(value.producer)
            elif value.producer in forward:
                saved[value] = None
        self._recomputes = bool(again)
        sources = set(map(_viewed, read))
        self.is_read = [value in sources for value in graph.inputs]  # By the backward pass.
        self.forward = graph.copy(graph.inputs, [*graph.outputs, *saved], {})

    def _differentiate(self, graph: Graph, results: Sequence[int]) -> tuple[list[Value], list[Value | None]]:
        cotangents = {x: Value(f"{x.name}.cotangent", x.type) for x in (graph.outputs[n] for n in results)}
        return list(cotangents.values()), differentiate(graph, cotangents, [graph.inputs[n] for n in self._wrt])

    def backward(self, results: Sequence[int]) -> tuple[Graph, list[int | None]]:
        """For some of the results. It takes the graph's inputs, the saved values and a cotangent for each.

        The list gives the position of each gradient among its outputs, or None where there is none.
        """
        graph = self.forward.copy(self.forward.inputs, self.forward.outputs, {})
        forward_count = len(graph.nodes)
        saved = {value: Value(value.name, value.type) for value in graph.outputs[self._output_count :]}
        cotangents, gradients = self._differentiate(graph, results)
        backward = graph.copy([*graph.inputs, *saved, *cotangents], filter(None, gradients), saved)
        if self._recomputes:
            _delay(backward, len(backward.nodes) - (len(graph.nodes) - forward_count))
        positions = itertools.count()
        return backward, [None if value is None else next(positions) for value in gradients]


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
