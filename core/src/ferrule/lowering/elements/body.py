"""Builds the expressions of one kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeAlias

from ferrule.errors import Problem
from ferrule.graph import Checker, Dim, DType, Graph, Node, Table, Value, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering.ir import scalars
from ferrule.lowering.ir.kernels import Checked, Matrix, Nest, Product, Step, Store
from ferrule.lowering.ir.memory import LogicalBuffer, View
from ferrule.lowering.ir.scalars import Loops, Scalar

Index: TypeAlias = tuple[Dim, ...]

# `rule(body, node, index) -> Scalar`: one element of the node's result.
element_rule: Table[Callable[[Body, Node, Index], Scalar]] = Table()

_MAX_LITERALS = 32
_SMALL_NUMBER = 4  # Such as an exponent, whose kernel is much faster for knowing it.


class Body:
    """The nodes in `inlined` are computed where they are needed. All other values are loaded from their views."""

    def __init__(
        self, graph: Graph, view: Callable[[Value], View], inlined: Collection[Node], literals: set[float]
    ) -> None:
        """`literals` gathers the numbers that a module's kernels have written into their code."""
        self._literals = literals
        self.graph = graph
        self.view = view
        self.inlined = inlined
        self._given: dict[Value, Scalar] = {}
        self._slots: dict[tuple[LogicalBuffer, Dim, Hashable], int] = {}
        self._checks: dict[Checked, int] = {}
        self._bound: dict[Symbol, Scalar] = {}
        self._elements: dict[tuple[Value, Index], Scalar] = {}
        self._variables = 0

    def check(self, node: Node) -> Checker:
        """For the geometry helpers that type rules use."""
        return Checker(self.graph, node.op, node.name)

    def variable(self) -> Symbol:
        self._variables += 1
        symbol = dims.as_symbol(dims.variable(f"i{self._variables}"))
        assert symbol is not None
        return symbol

    def loops(self, extents: Sequence[Dim], order: Sequence[int] | None = None) -> tuple[Loops, Index]:
        """Loops over a shape, nested in `order`, and the index that they make. An axis of size 1 needs none."""
        axes = range(len(extents)) if order is None else order
        counters = {axis: self.variable() for axis in axes if extents[axis] != 1}
        index = tuple(dims.of_atom(counters[axis]) if axis in counters else 0 for axis in range(len(extents)))
        return tuple((counter, extents[axis]) for axis, counter in counters.items()), index

    def loop(self, extent: Dim) -> tuple[Loops, Dim]:
        """Exactly one loop, even of one turn."""
        counter = self.variable()
        return ((counter, extent),), dims.of_atom(counter)

    def at(self, value: Value, index: Sequence[Dim]) -> Scalar:
        """One element of `value`, which is broadcast to the rank of `index`."""
        if value in self._given:
            return self._given[value]
        own = tuple(
            0 if size == 1 else i for size, i in zip(value.shape, index[len(index) - value.rank :], strict=True)
        )
        if (value, own) not in self._elements:
            node = value.producer
            if node is not None and node in self.inlined:
                element = element_rule[node.op](self, node, own)
            elif (literal := self._literal(value)) is not None:
                element = literal
            else:
                element = self.load(self.view(value), own)
            self._elements[value, own] = element
        return self._elements[value, own]

    def given(self, source: Value, element: Scalar, value: Value, index: Sequence[Dim]) -> Scalar:
        """`at(value, index)`, where the kernel itself supplies the element of `source`, such as a product's sum."""
        self._given = {source: element}
        self._elements = {}
        return self.at(value, index)

    def _literal(self, value: Value) -> Scalar | None:
        if value.size != 1 or (value.dtype.itemsize < 4 and value.dtype.is_float) or value.dtype > DType.UINT64:
            return None
        if value.constant is None:
            is_size = value.symbolic is not None and value.dtype is DType.INT64
            return self.index(value.symbolic.flat[0]) if is_size and value.symbolic is not None else None
        number = value.scalar()
        # A scale that differs in every layer is loaded, so that the layers still share one kernel.
        is_round = not value.dtype.is_float or abs(number) > 2**24 or number * 256 % 1 == 0
        # So is any number of a model that has very many, such as the steps of an unrolled loop.
        is_usual = abs(number) <= _SMALL_NUMBER or number in self._literals
        if not is_round or not (is_usual or len(self._literals) < _MAX_LITERALS):
            return None
        self._literals.add(number)
        return scalars.const(number, value.dtype)

    def index(self, dim: Dim) -> Scalar:
        return scalars.index(dim, self._bound)

    def bind(self, x: Scalar) -> Dim:
        """Let an integer that is not negative stand in an index."""
        symbol = self.variable()
        self._bound[symbol] = x.cast(DType.INT64)
        return dims.of_atom(symbol)

    def checked(
        self, node: Node, problem: Problem, x: Scalar, ok: Scalar, limit: Dim | Scalar = 0, *, operand: int = 1
    ) -> Scalar:
        """`x`, an integer. Where `ok` is false, the run fails with an error about that operand of the node."""
        number = self._checks.setdefault(Checked(node, node.operands[operand], problem), len(self._checks))
        limit = limit if isinstance(limit, Scalar) else self.index(limit)
        return scalars.make("checked", x.dtype, (x, ok, limit), number)

    def position(self, node: Node, x: Scalar, size: Dim, *, operand: int = 1) -> Dim:
        """An index from data, checked and counted from the front."""
        x = x.cast(DType.INT64)
        limit = self.index(size)
        x = self.checked(node, "index", x, (x < limit) & (-limit <= x), size, operand=operand)
        return self.bind(scalars.select(x < 0, x + limit, x))

    def inside(self, bounds: Sequence[tuple[Dim, Dim]]) -> Scalar | None:
        """Whether `0 <= position < size` for each pair; None for no pairs."""
        mask = None
        for position, size in bounds:
            test = self.index(position).cast(DType.UINT64) < self.index(size).cast(DType.UINT64)
            mask = test if mask is None else mask & test
        return mask

    def locate(self, view: View, index: Sequence[Dim], role: Hashable = None) -> tuple[int, Dim]:
        """A slot, and the address in it. The offset is the slot's, but for its counters, so it makes no new kernel."""
        moving = [term for term in dims.terms_of(view.offset) if any(s.is_variable for a in term[0] for s in a.symbols)]
        own = dims.from_terms(moving)
        start = view.offset - own
        slot = self._slots.setdefault((view.buffer, start, role), len(self._slots))
        return slot, view.address(index, own)

    def load(self, view: View, index: Sequence[Dim], mask: Scalar | None = None, op: str = "load") -> Scalar:
        slot, address = self.locate(view, index)
        return scalars.make(op, view.dtype, (self.index(address), *(() if mask is None else (mask,))), slot)

    def store(self, view: View, index: Sequence[Dim], value: Scalar) -> Store:
        slot, address = self.locate(view, index)
        return Store(slot, self.index(address), value)

    def matrix(self, view: View, leading: Sequence[Dim], role: Hashable = None) -> Matrix:
        """The last two axes of `view`. One with a `role` has a slot to itself."""
        return Matrix(*self.locate(view, (*leading, 0, 0), role), view.strides[-2:])

    def step(self, kernel: Hashable, nodes: Sequence[Node], flops: Dim = 0, right: View | None = None) -> Step:
        operands = [(buffer, start) for buffer, start, _ in self._slots]
        return Step(kernel, operands, nodes, list(self._checks), flops, right, _updated(kernel, operands))


def _updated(kernel: Hashable, operands: Sequence[tuple[LogicalBuffer, Dim]]) -> set[LogicalBuffer]:
    if isinstance(kernel, Product):
        store = kernel.store
        elsewhere = {kernel.left_slot, kernel.right.slot, kernel.store.slot}
    elif isinstance(kernel, Nest) and len(kernel.stores) == 1 and not kernel.ordered:
        store = kernel.stores[0]
        elsewhere = {kernel.stores[0].slot}
    else:
        return set()
    target, offset = operands[store.slot]
    alike = {buffer for buffer, _ in operands if buffer.is_external and buffer.dtype is target.dtype}
    if target not in alike or len(alike) == 1:
        return set()
    for x in scalars.walk([store.address, store.value]):
        if x.op == "load" and (x.args[0] is not store.address or operands[x.detail][1] != offset):
            elsewhere.add(x.detail)
    return alike - {operands[slot][0] for slot in elsewhere}
