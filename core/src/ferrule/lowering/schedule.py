"""Where each value lives, and the steps so far."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Sequence

from ferrule.graph import Checker, Graph, Node, Value
from ferrule.lowering.body import Body
from ferrule.lowering.kernels import Nest, Step, Store
from ferrule.lowering.memory import Buffer, View, estimate
from ferrule.lowering.scalars import Loops, merge_loops
from ferrule.passes.matching import permutation


def merge_stores(loops: Loops, stores: Iterable[Store]) -> tuple[Loops, tuple[Store, ...]]:
    stores = tuple(stores)
    loops, parts = merge_loops(loops, [part for store in stores for part in (store.address, store.value)])
    return loops, tuple(Store(store.slot, *parts[2 * n : 2 * n + 2]) for n, store in enumerate(stores))


class Schedule:
    """The result of lowering: run `steps` in order. Inputs and outputs are row-major."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.graph = graph
        self.transposed_from = sys.maxsize  # The least rows and columns that the device transposes fast.
        self.steps: list[Step] = []
        self.inputs = [Buffer(x.dtype, x.size, is_external=True) for x in inputs]
        self.outputs = [Buffer(x.dtype, x.size, is_external=True) for x in outputs]
        self.views = {x: View.dense(buffer, x.shape) for x, buffer in zip(inputs, self.inputs, strict=True)}
        self._destinations = {x: View.dense(buffer, x.shape) for x, buffer in zip(outputs, self.outputs, strict=True)}
        self._arranged: dict[tuple[View, tuple[int, ...]], View] = {}
        self._parents = _parents(nodes, self._destinations)

    def check(self, node: Node) -> Checker:
        return Checker(self.graph, node.op, node.name)

    def body(self, inlined: Collection[Node] = ()) -> Body:
        return Body(self.graph, self.view, inlined)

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
        is_across = min(estimate(target.strides[order[-1]]), estimate(value.shape[order[-1]])) >= self.transposed_from
        return View.new(value.dtype, value.shape, order) if is_across and value.dtype.itemsize == 4 else target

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
        whole, axis = self.destination(concat.output, order), concat.attributes["axis"] % concat.output.rank
        pieces, start = [], whole.offset * 0
        for x in concat.operands:
            pieces.append(whole.slice(axis, start, x.shape[axis]))
            start = start + x.shape[axis]
        return pieces

    def add_nest(
        self, body: Body, loops: Loops, stores: Iterable[Store], nodes: Sequence[Node], ordered: Loops = ()
    ) -> Step:
        self.steps.append(body.step(Nest(*merge_stores(loops, stores), ordered), nodes))
        return self.steps[-1]

    def copy(self, source: View, target: View, node: Node) -> None:
        is_alike = (source.offset, source.strides) == (target.offset, target.strides)
        if not is_alike or source.buffer is not target.buffer:
            body = self.body()
            loops, index = body.loops(target.shape, target.order)
            merged = merge_stores(loops, [body.store(target, index, body.load(source, index))])
            self.steps.append(body.step(Nest(*merged, is_copy=is_alike), [node]))

    def overwrites(self) -> dict[int, set[int]]:
        """For each output, by position, the inputs whose very memory it may be.

        The first step that touches the output is the last to read such an input, and goes element by element.
        """
        last_use = {buffer: step for step in self.steps for buffer, _ in step.operands}
        inputs, untouched = ({buffer: n for n, buffer in enumerate(side)} for side in (self.inputs, self.outputs))
        found: dict[int, set[int]] = {n: set() for n in untouched.values()}
        for step in self.steps:
            for buffer, _ in step.operands:
                if buffer in untouched:
                    found[untouched.pop(buffer)] = {
                        inputs[source] for source in step.updates if source in inputs and last_use[source] is step
                    }
        return found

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
    for node in reversed(nodes):
        depth = parents[node.output][1] if node.output in parents else 0
        if node.op == "Concat" and len(node.operands) <= _MAX_PIECES:
            parts = node.operands
        elif node.op in ("Reshape", "Transpose") and (depth or node.output in outputs):
            parts = [x for x in node.operands[:1] if x.only_user is node]
        elif node.op in _UPDATES:
            parts = [x for x in node.operands[:1] if x.only_user is node and node.operands.count(x) == 1]
        else:
            continue
        for part in parts if depth < _MAX_NESTING else ():
            parents.setdefault(part, (node, depth + 1))
    return parents
