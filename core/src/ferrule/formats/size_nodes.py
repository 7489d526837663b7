"""Writes what specialization knows about sizes back as nodes, since a saved model has no symbols."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from ferrule.formats.downgrades import NotStandard
from ferrule.graph import Constant, Dim, DType, Expr, Graph, Node, TensorType, Value, dims
from ferrule.graph.constraints import Condition
from ferrule.graph.dims import Atom, Operation, Symbol

_GUARD = "ferrule/sizes_that_this_optimized_model_assumes"


class SizeNodes:
    """Each size is an int64 vector of one element. The nodes read only the graph's inputs, so they can come first."""

    def __init__(self, definitions: Mapping[Symbol, Dim]) -> None:
        self.nodes: list[Node] = []
        self._definitions = definitions
        self._sources: dict[Dim, Callable[[], Value]] = {}
        self._made: dict[Hashable, Value] = {}

    @staticmethod
    def of_whole(graph: Graph) -> SizeNodes:
        """The signature has each input's own symbols, of which its type may since have lost some to equal ones."""
        constraints = graph.constraints
        nodes = SizeNodes(constraints.definitions)
        is_own = len(constraints.signature) == len(graph.inputs) and all(
            not isinstance(found, TensorType)
            or value.type == TensorType(found.dtype, map(constraints.resolve, found.shape))
            for value, found in zip(graph.inputs, constraints.signature, strict=False)
        )
        for position, value in enumerate(graph.inputs):
            found = constraints.signature[position] if is_own else value.type
            if isinstance(found, TensorType):
                nodes.tell_shape(value, found.shape)
            if is_own:
                nodes.tell_content(value, [dims.of_atom(symbol) for symbol in constraints.contents.get(position, ())])
        return nodes

    def tell_shape(self, value: Value, shape: Iterable[Dim]) -> None:
        for axis, dim in enumerate(shape):
            self._sources.setdefault(dim, functools.partial(self._axis, value, axis))

    def tell_content(self, value: Value, content: Iterable[Dim]) -> None:
        for index, dim in enumerate(content):
            self._sources.setdefault(dim, functools.partial(self._element, value, index))

    def for_all(self, nodes: Iterable[Node], outputs: list[Value], inputs: list[Value]) -> list[Node]:
        for value in (*(value for node in nodes for value in node.operands), *outputs):
            if value.symbolic is not None and value not in inputs:
                self.value(value)
        return self.nodes

    def value(self, value: Value) -> Value:
        """What stands for a symbolic constant."""
        assert value.symbolic is not None
        key = (value.type, *value.symbolic.flat)
        if key not in self._made:
            items = [self._dim(dim) for dim in value.symbolic.flat]
            result = items[0] if len(items) == 1 else self._emit("Concat", *items, axis=0)
            if value.rank != 1:
                result = self._emit("Reshape", result, _numbers(*value.symbolic.shape))
            self._made[key] = result if value.dtype is DType.INT64 else self._emit("Cast", result, to=value.dtype)
        return self._made[key]

    def guard(self, assumed: list[Condition], outputs: list[Value]) -> list[Node]:
        """Nodes that make a run fail if it breaks an assumption. They replace a tensor among `outputs`."""
        position = next((i for i, value in enumerate(outputs) if hasattr(value.type, "dtype")), None)
        if not assumed or position is None:
            return []
        broken = functools.reduce(functools.partial(self._emit, "Add"), map(self._distance, assumed))
        original = outputs[position]
        zero = Value("sizes")
        shape = Value("sizes")
        same = Value("sizes")
        outputs[position] = Value("", original.type)
        nodes = [
            Node("Gather", [_numbers(0), broken], [zero], {}, _GUARD),  # Any index but 0 is out of range.
            Node("Shape", [original], [shape], {}, "sizes/Shape"),
            Node("Add", [shape, zero], [same], {}, "sizes/Add"),
            Node("Reshape", [original, same], [outputs[position]], {"allowzero": 1}, "sizes/Reshape"),
        ]
        for node in nodes:
            node.detach()
        return nodes

    def _distance(self, condition: Condition) -> Value:
        """0 where the condition holds, and above 0 elsewhere."""
        if condition.relation == ">=":
            return self._emit("Max", self._dim(-condition.dim), _numbers(0))
        size = self._emit("Abs", self._dim(condition.dim))
        return (
            size if condition.relation == "==" else self._emit("Max", self._emit("Sub", _numbers(1), size), _numbers(0))
        )

    def _emit(self, op: str, *inputs: Value, **attributes: Any) -> Value:
        key = (op, *(value.constant.key if value.constant else value for value in inputs), *attributes.items())
        if key not in self._made:
            node = Node(op, list(inputs), [Value("sizes")], attributes, f"sizes/{op}")
            node.detach()
            self.nodes.append(node)
            self._made[key] = node.output
        return self._made[key]

    def _dim(self, dim: Dim) -> Value:
        if not isinstance(dim, Expr):
            return _numbers(dim)
        if dim in self._sources:
            return self._sources[dim]()
        terms = []
        for atoms, factor in dim.terms:
            factors = [self._atom(atom) for atom in atoms]
            if factor != 1 or not atoms:
                factors.append(_numbers(factor))
            terms.append(functools.reduce(functools.partial(self._emit, "Mul"), factors))
        return functools.reduce(functools.partial(self._emit, "Add"), terms)

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._made:
            self._made[atom] = self._call(atom) if isinstance(atom, Operation) else self._symbol(atom)
        return self._made[atom]

    def _call(self, call: Operation) -> Value:
        left = self._dim(call.left)
        right = self._dim(call.right)
        if call.function != "floordiv":
            return self._emit(call.function.title(), left, right)
        if isinstance(call.right, Expr):  # Dividing by 0 gives 0.
            is_nonzero = self._emit("Min", self._emit("Abs", right), _numbers(1))
            left = self._emit("Mul", left, is_nonzero)
            right = self._emit("Add", right, self._emit("Sub", _numbers(1), is_nonzero))
        if not (dims.is_nonnegative(call.left) and dims.is_nonnegative(call.right)):  # Div rounds towards 0.
            left = self._emit("Sub", left, self._emit("Mod", left, right))
        return self._emit("Div", left, right)

    def _symbol(self, symbol: Atom) -> Value:
        if (source := self._sources.get(dims.of_atom(symbol))) is not None:
            return source()
        if isinstance(symbol, Symbol) and symbol in self._definitions:
            return self._dim(self._definitions[symbol])
        raise NotStandard(f"no input of the graph gives the size {dims.of_atom(symbol)}")

    def _axis(self, value: Value, axis: int) -> Value:
        return self._emit("Gather", self._emit("Shape", value), _numbers(axis))

    def _element(self, value: Value, index: int) -> Value:
        flat = self._emit("Reshape", self._emit("Cast", value, to=DType.INT64), _numbers(-1))
        return self._emit("Gather", flat, _numbers(index))


def _numbers(*numbers: int) -> Value:
    return Value.of(Constant.of(np.array(numbers, np.int64)), "sizes")
