"""Walks a graph backwards, and builds each node's gradients from its cotangents."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import OPERATORS, Builder, Graph, Node, TensorType, Value, decomposition
from ferrule.ops import cast, expand, full
from ferrule_ep_training.gradients.rules import Gradient, equivalent, gradient, sum_to


def differentiate(
    graph: Graph, cotangents: Mapping[Value, Value], wrt: Sequence[Value], into: Sequence[Value] | None = None
) -> list[Value | None]:
    """Append the backward pass to the typed `graph`, and return the gradient for each value of `wrt`.

    `cotangents` maps results to values of the same type: further inputs of the graph, or a constant 1 for a loss.
    A gradient is None where no result depends on the value. With `into`, each is added to the matching value.

    The nodes that were there keep their meaning and their values. The caller sets the graph's outputs. Raises
    `NotImplemented` with the names of all nodes that need a gradient and have none.
    """
    sweep = _Sweep(graph, wrt)
    for value, cotangent in cotangents.items():
        sweep.contribute(value, cotangent)
    sweep.run()
    first_sum = len(sweep.added)
    with sweep.builder(None) as g:
        starts = [None] * len(wrt) if into is None else into
        results = [sweep.total(g, value, start) for value, start in zip(wrt, starts, strict=True)]
    graph.nodes += _leading_to(results, _hoisted(sweep.added, first_sum))
    return results


class _Sweep:
    def __init__(self, graph: Graph, wrt: Sequence[Value]) -> None:
        self.graph = graph
        self.wrt = set(wrt)
        self.added: list[Node] = []
        self._active = set(filter(_is_real, wrt))  # The values that depend on `wrt`.
        self._parts: dict[Value, list[Gradient]] = {}
        self._pending: list[Node] = []
        self._missing: dict[str, list[str]] = {}
        self._push(graph.nodes)

    def builder(self, source: Node | None) -> Builder:
        g = Builder(self.graph, source)
        g.nodes = self.added
        return g

    def contribute(self, value: Value, part: Gradient) -> None:
        if part is not None and value in self._active:
            self._parts.setdefault(value, []).append(part)

    def total(self, g: Builder, value: Value, start: Value | None = None) -> Value | None:
        parts = self._parts.get(value, [])
        dense = [part for part in (start, *parts) if isinstance(part, Value)]
        if not dense and not parts:
            return None
        total = functools.reduce(operator.add, dense) if dense else full(g, value.shape, 0, value.dtype)
        for add_to in parts:
            if callable(add_to):
                total = add_to(total)
        return total

    def run(self) -> None:
        while self._pending:
            node = self._pending.pop()
            if any(value in self._parts for value in node.outputs):
                self._visit(node)
        if self._missing:
            lines = [f"  {op}: {', '.join(map(repr, names[::-1][:5]))}" for op, names in self._missing.items()]
            raise Unsupported(
                "these nodes lie between the trained weights and the loss, but have no gradient:\n"
                + "\n".join(lines)
                + "\nFreeze the weights before them, or export the model without them (in float32, unquantized)."
            )

    def _push(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if any(value in self._active for value in node.operands):
                self._active.update(filter(_is_real, node.outputs))
                self._pending.append(node)

    def _visit(self, node: Node) -> None:
        schema = OPERATORS[node.op]
        inputs = node.inputs + [None] * (0 if schema.is_variadic else len(schema.input_names) - len(node.inputs))
        with self.builder(node) as g:
            totals = [self.total(g, value) for value in node.outputs]
            for value, total in zip(node.outputs, totals, strict=True):
                if total is not None and value in self.wrt:
                    self._parts[value] = [total]
            if node.op in gradient and not any(totals[1:]):
                parts = gradient[node.op](g, totals[0], node.output, *inputs, **node.attributes)
                if parts is not NotImplemented:
                    for x, part in zip(inputs, parts if isinstance(parts, list | tuple) else [parts], strict=False):
                        if x in self._active and x is not None:
                            self.contribute(x, _fitted(g, part, x, node) if isinstance(part, Value) else part)
                    return
            first = len(self.added)
            if node.op in equivalent:
                found = equivalent[node.op](g, *inputs, **node.attributes)
                results = [found] if isinstance(found, Value) else found
            elif node.op in decomposition:
                results = g.decompose(node)
            else:
                self._give_up(g, node)
                return
        self._push(self.added[first:])
        for result, total in zip(results, totals, strict=False):
            self.contribute(result, total)

    def _give_up(self, g: Builder, node: Node) -> None:
        """Note the node, and go on with stand-ins so that one error names them all."""
        self._missing.setdefault(node.op.removeprefix("ferrule.").removesuffix("Scan") or "Scan", []).append(node.name)
        for x in node.operands:
            if isinstance(x.type, TensorType):
                self.contribute(x, x)


def _is_real(value: Value) -> bool:
    """Whether a gradient can flow through it. Sequences count, so that their operators are reported."""
    return not isinstance(value.type, TensorType) or value.dtype.is_float


def _fitted(g: Builder, part: Value, x: Value, node: Node) -> Value:
    if OPERATORS[node.op].elementwise:
        part = expand(g, part, node.output.shape)
    return cast(g, sum_to(g, part, x.shape), x.dtype)


def _hoisted(nodes: list[Node], first: int) -> list[Node]:
    """From `first` on, each node moves up to its operands. Left at the end, the sums would keep them all alive."""
    place = {node: position for position, node in enumerate(nodes[:first])}
    for node in nodes[first:]:
        place[node] = max((place[x.producer] for x in node.operands if x.producer in place), default=first)
    return sorted(nodes, key=place.__getitem__)


def _leading_to(results: Iterable[Value | None], nodes: list[Node]) -> list[Node]:
    needed = set(results)
    kept = []
    for node in reversed(nodes):
        if needed.isdisjoint(node.outputs):
            node.detach()
        else:
            needed.update(node.operands)
            kept.append(node)
    return kept[::-1]
