"""Where each value lives, and what a run does so far."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ferrule.graph import Checker, Dim, Graph, Node, TensorType, Value, dims
from ferrule.graph.dims import Symbol, estimate
from ferrule.graph.nodes import SIZE_READERS, TYPED_IF, TYPED_WHILE
from ferrule.lowering.elements.body import Body
from ferrule.lowering.ir.kernels import Nest, Step, Store
from ferrule.lowering.ir.memory import LogicalBuffer, View
from ferrule.lowering.ir.scalars import Loops, merge_loops
from ferrule.lowering.scheduling.groups import Group
from ferrule.module import Operand, ReadSize, Statement
from ferrule.passes.matching import permutation

# Adds the steps for a node that fuses with no other, and returns its results' views.
NodeRule: TypeAlias = Callable[["Schedule", Node], list[View]]


@dataclass(frozen=True)
class Backend:
    """What a provider tells lowering."""

    fuse: bool = True
    # Its own ways to run a node or a group, which come first.
    node_rule: Callable[[Node], NodeRule | None] = lambda node: None
    group_rule: Callable[[Schedule, Group], View | None] = lambda schedule, group: None
    is_called: Callable[[Node], bool] = lambda node: False  # Whether the node becomes a `Call`.
    has_kernels: bool = True  # Without, every node is called, and even a copy is the host's work.
    transposed_from: int = sys.maxsize  # The least rows and columns that the device transposes fast.


@dataclass(frozen=True)
class Guards:
    """Stands for the guards of an epoch, to which lowering itself may still add."""

    graph: Graph
    epoch: int


@dataclass
class Shared:
    """What the schedules of a graph and of its regions have in common."""

    backend: Backend
    steps: list[Step] = field(default_factory=list)
    called: list[Node] = field(default_factory=list)  # By the number of their callee.
    numbers: dict[LogicalBuffer, int] = field(default_factory=dict)
    literals: set[float] = field(default_factory=set)

    def number(self, buffer: LogicalBuffer) -> int:
        return self.numbers.setdefault(buffer, len(self.numbers))


def merge_stores(loops: Loops, stores: Iterable[Store]) -> tuple[Loops, tuple[Store, ...]]:
    stores = tuple(stores)
    loops, parts = merge_loops(loops, [part for store in stores for part in (store.address, store.value)])
    return loops, tuple(Store(store.slot, *parts[2 * n : 2 * n + 2]) for n, store in enumerate(stores))


class Schedule:
    """The work of one graph or region, in order."""

    def __init__(self, graph: Graph, shared: Shared) -> None:
        self.graph = graph
        self.shared = shared
        self.block: list[Step | Guards | Statement] = []  # The regions of its statements hold the same mix.
        self.views: dict[Value, View] = {}
        self.objects: dict[
            Value, LogicalBuffer
        ] = {}  # Values that the host holds as they are: inputs, and results of calls.
        self._destinations: dict[Value, View] = {}
        self._arranged: dict[tuple[View, tuple[int, ...]], View] = {}
        self._parents: dict[Value, tuple[Node, int]] = {}
        self._pieces: dict[Node, list[View]] = {}

    def aim(self, targets: Sequence[View | None]) -> None:
        """Say, before any node is lowered, where each of the graph's outputs belongs. None is anywhere."""
        for value, target in zip(self.graph.outputs, targets, strict=True):
            if target is not None and value.producer is not None:
                self._destinations.setdefault(value, target)
        self._parents = _parents(self.graph.nodes, self._destinations)

    def add(self, step: Step) -> Step:
        self.block.append(step)
        self.shared.steps.append(step)
        return step

    def operand(self, value: Value, node: Node) -> Operand:
        """`value` as the host or a statement reads it."""
        if value in self.objects:
            return Operand(self.shared.number(self.objects[value]), value.type)
        if value.constant is not None:
            return Operand(self.shared.number(self.view(value).buffer), value.type)
        return self.dense(self.view(value), node)

    def dense(self, view: View, node: Node) -> Operand:
        view = self.arranged(view, node)
        found = TensorType(view.dtype, view.shape)
        return Operand(self.shared.number(view.buffer), found, view.offset * view.dtype.itemsize)

    def read_size(self, size: Dim | Symbol, source: View, node: Node) -> None:
        """`size` is a symbol, which gets the one integer in `source`."""
        symbol = size if isinstance(size, Symbol) else dims.as_symbol(size)
        assert symbol is not None
        self.block.append(ReadSize((symbol,), self.dense(source, node)))

    def check(self, node: Node) -> Checker:
        return Checker(self.graph, node.op, node.name)

    def body(self, inlined: Collection[Node] = ()) -> Body:
        return Body(self.graph, self.view, inlined, self.shared.literals)

    def view(self, value: Value) -> View:
        if value not in self.views:
            assert value.is_known, f"{value} is read before it is computed"
            self.views[value] = View.of(value)
        return self.views[value]

    def destination(self, value: Value, order: Sequence[int] | None = None) -> View:
        """Where `value` is to be written: straight into an output or a Concat's result if it ends up in one.

        Otherwise it gets a new buffer, with its axes in `order`.
        """
        if value not in self._destinations:
            order = tuple(range(value.rank) if order is None else order)
            parent = self._parents.get(value)
            inside = None if parent is None else self._inside(value, parent[0], order)
            self._destinations[value] = inside or View.new(value.dtype, value.shape, order)
        return self._destinations[value]

    def workplace(self, value: Value, order: Sequence[int]) -> View:
        """For a kernel that must write in `order`: the destination, unless a copy to it is faster than its strides."""
        target = self.destination(value, order)
        distance = min(estimate(target.strides[order[-1]]), estimate(value.shape[order[-1]]))
        is_across = distance >= self.shared.backend.transposed_from
        return View.new(value.dtype, value.shape, order) if is_across and value.dtype.itemsize in (1, 4) else target

    def _inside(self, value: Value, parent: Node, order: tuple[int, ...]) -> View | None:
        if parent.op == "Concat":
            return self.pieces(parent, order)[parent.operands.index(value)]
        if parent.op in _UPDATES:
            return self.destination(parent.output, order)
        if parent.op == "Reshape":
            wished = View.new(value.dtype, value.shape, order).reshape(parent.output.shape)
            return self.destination(parent.output, None if wished is None else wished.order).reshape(value.shape)
        perm = permutation(parent)
        inverse = [perm.index(axis) for axis in range(value.rank)]
        return self.destination(parent.output, [inverse[axis] for axis in order]).transpose(inverse)

    def pieces(self, concat: Node, order: Sequence[int]) -> list[View]:
        if concat not in self._pieces:
            whole = self.destination(concat.output, order)
            axis = concat.attributes["axis"] % concat.output.rank
            start: Dim = 0
            self._pieces[concat] = []
            for x in concat.operands:
                self._pieces[concat].append(whole.slice(axis, start, x.shape[axis]))
                start = self.graph.constraints.abbreviate(start + x.shape[axis])
        return self._pieces[concat]

    def add_nest(
        self, body: Body, loops: Loops, stores: Iterable[Store], nodes: Sequence[Node], ordered: Loops = ()
    ) -> Step:
        return self.add(body.step(Nest(*merge_stores(loops, stores), ordered), nodes))

    def copy(self, source: View, target: View, node: Node) -> None:
        is_alike = (source.offset, source.strides) == (target.offset, target.strides)
        if not is_alike or source.buffer is not target.buffer:
            body = self.body()
            loops, index = body.loops(target.shape, target.order)
            merged = merge_stores(loops, [body.store(target, index, body.load(source, index))])
            self.add(body.step(Nest(*merged, is_copy=is_alike), [node]))

    def arranged(self, view: View, node: Node, order: Sequence[int] | None = None) -> View:
        """`view`, dense and with its axes in `order`: a copy, unless it is so already."""
        order = tuple(range(len(view.shape)) if order is None else order)
        if view.is_dense(order):
            return view
        if (view, order) not in self._arranged:
            constant = view.transpose(order).as_constant()
            if constant is None:
                copy = View.new(view.dtype, view.shape, order)
                self.copy(view, copy, node)
            else:
                copy = View.dense(View.of(constant).buffer, view.shape, order)
            self._arranged[view, order] = copy
        return self._arranged[view, order]


# An operand that nothing else reads is computed where the result goes, and updated there.
_UPDATES = ("ScatterElements", "ScatterND")
_MAX_NESTING = 16
_MAX_PIECES = 256


def _parents(nodes: Sequence[Node], outputs: Collection[Value]) -> dict[Value, tuple[Node, int]]:
    """For each value that is part of a larger or rearranged one, the node that makes that, and how deep it lies."""
    parents: dict[Value, tuple[Node, int]] = {}
    epochs: dict[Node | None, int] = {}  # A part cannot be written into a whole whose size is found later.
    epoch = 0
    for node in nodes:
        epoch += node.op in (*SIZE_READERS, TYPED_IF, TYPED_WHILE)
        epochs[node] = epoch
    for node in reversed(nodes):
        depth = parents[node.output][1] if node.outputs and node.output in parents else 0
        if node.op == "Concat" and len(node.operands) <= _MAX_PIECES:
            parts = node.operands
        elif node.op == "Reshape" and node.output in outputs and node.operands[0].shape[-1:] == node.output.shape[-1:]:
            parts = node.operands[:1]  # Its rows stay whole, which suits its other readers too.
        elif node.op in ("Reshape", "Transpose") and (depth or node.output in outputs):
            parts = [x for x in node.operands[:1] if x.only_user is node]
        elif node.op in _UPDATES:
            parts = [x for x in node.operands[:1] if x.only_user is node and node.operands.count(x) == 1]
        else:
            continue
        for part in parts if depth < _MAX_NESTING else ():
            if epochs.get(part.producer) == epochs[node]:
                parents.setdefault(part, (node, depth + 1))
    return parents
