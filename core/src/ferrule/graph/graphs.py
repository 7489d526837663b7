"""Graphs.

A graph is *untyped* as the importer makes it: only its inputs and constants have types. `specialize` makes a
*typed* one, which is all that passes and providers see. There, every rank is known, and an operand broadcasts
only along an axis whose size is the integer 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ferrule.graph import dims
from ferrule.graph.constants import Constant
from ferrule.graph.constraints import Constraints
from ferrule.graph.nodes import Copies, Node, Value
from ferrule.graph.printer import format_graph
from ferrule.graph.types import TensorType, Type

# Computes a node's results from arrays, or returns None if it has no kernel. A host provider supplies it.
Evaluator: TypeAlias = Callable[[Node], Callable[[Sequence[Any]], list[Any]] | None]


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in topological order. Constants belong to whichever nodes read them; no list holds them."""

    name: str = ""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    constraints: Constraints = field(default_factory=Constraints)
    evaluator: Evaluator | None = None
    declared: list[Type] = field(default_factory=list)  # In an untyped graph: what the file says its outputs are.

    def copy(self, inputs: Iterable[Value], outputs: Iterable[Value], changes: Mapping[Value, Value]) -> Graph:
        """The nodes that lead to `outputs`, as a new graph in which each key of `changes` is replaced."""
        outputs = list(outputs)
        needed = set(outputs)
        kept = []
        for node in reversed(self.nodes):
            if any(value in needed and value not in changes for value in node.outputs):
                kept.append(node)
                needed.update(node.operands)
        copies = Copies(changes)
        graph = Graph(self.name, [copies[value] for value in inputs], [], [], self.constraints, self.evaluator)
        graph.nodes = [copies.node(node) for node in reversed(kept)]
        graph.set_outputs(copies[value] for value in outputs)
        return graph

    def set_outputs(self, outputs: Iterable[Value]) -> None:
        for value in self.outputs:
            value.is_output = False
        self.outputs = list(outputs)
        for value in self.outputs:
            value.is_output = True

    def values(self) -> Iterator[Value]:
        """Every value, once."""
        seen = dict.fromkeys(self.inputs)
        for node in self.nodes:
            seen.update(dict.fromkeys((*node.operands, *node.outputs)))
        seen.update(dict.fromkeys(self.outputs))
        return iter(seen)

    def replace(self, old: Value, new: Value) -> None:
        """Make every reader of `old` read `new`."""
        if old is new:
            return
        for node in old.users:
            node.inputs = [new if value is old else value for value in node.inputs]
            new.users[node] = None
        old.users = {}
        if old.is_output:
            self.outputs = [new if value is old else value for value in self.outputs]
            old.is_output = False
            new.is_output = True

    def remove_dead_nodes(self) -> None:
        live = []
        for node in reversed(self.nodes):
            if node.is_needed:
                live.append(node)
            else:
                node.detach()
        self.nodes = live[::-1]

    def refresh_types(self) -> None:
        """Write the equalities that type rules have learnt into every type."""
        resolve = self.constraints.resolve
        for value in self.values():
            if isinstance(value.type, TensorType) and not value.type.is_static:
                value.type = TensorType(value.dtype, map(resolve, value.shape))
            if value.symbolic is not None:
                value.symbolic = np.array([resolve(d) for d in value.symbolic.flat], object).reshape(
                    value.symbolic.shape
                )
                if not any(isinstance(dim, dims.Expr) for dim in value.symbolic.flat):
                    value.constant = Constant.of(value.read({}))
                    value.symbolic = None

    def revealed_sizes(self, values: Iterable[Value]) -> tuple[dims.Symbol, ...]:
        """The symbols that only computing `values` gives."""
        sizes = (dim for value in values if isinstance(value.type, TensorType) for dim in value.shape)
        return tuple(dict.fromkeys(s for dim in sizes for s in dims.symbols(dim) if s in self.constraints.unknown))

    def with_regions(self) -> Iterator[Graph]:
        """This graph, and then the typed bodies in it, which the caller's changes to it may add or remove."""
        yield self
        for node in self.nodes:
            for region in node.regions:
                yield from region.with_regions()

    def __repr__(self) -> str:
        return format_graph(self)


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """With those of their bodies."""
    for node in nodes:
        yield node
        for item in (*node.attributes.values(), *node.regions):
            if isinstance(item, Graph):
                yield from all_nodes(item.nodes)
