"""Writes what specialization knows about sizes back as nodes, since a saved model has no symbols."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from ferrule.graph import Constant, Dim, DType, Expr, Graph, Node, TensorType, Value, dims
from ferrule.graph.constraints import Condition
from ferrule.graph.dims import Atom, Operation, Symbol

_GUARD = "ferrule/sizes_that_this_optimized_model_assumes"


class SizeNodes:
    """Each size is an int64 vector of one element. The nodes read only the graph's inputs, so they can come first."""

    def __init__(self, graph: Graph) -> None:
        self._constraints = graph.constraints
        self._inputs = graph.inputs
        self._nodes: list[Node] = []
        self._made: dict[Hashable, Value] = {}

    def for_all(self, nodes: Iterable[Node], outputs: list[Value]) -> list[Node]:
        for value in (*(value for node in nodes for value in node.operands), *outputs):
            if value.symbolic is not None and value not in self._inputs:
                self.value(value)
        return self._nodes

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

    def guard(self, outputs: list[Value]) -> list[Node]:
        """Nodes that make a run fail if it breaks an assumption. They replace a tensor among `outputs`."""
        assumed = self._constraints.assumptions()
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
            self._nodes.append(node)
            self._made[key] = node.output
        return self._made[key]

    def _dim(self, dim: Dim) -> Value:
        if not isinstance(dim, Expr):
            return _numbers(dim)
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
        constraints = self._constraints
        if isinstance(symbol, Symbol) and symbol in constraints.definitions:
            return self._dim(constraints.definitions[symbol])
        for position, (value, found) in enumerate(zip(self._inputs, constraints.signature, strict=True)):
            if isinstance(found, TensorType) and dims.of_atom(symbol) in found.shape:
                axis = found.shape.index(dims.of_atom(symbol))
                return self._emit("Shape", value, start=axis, end=axis + 1)
            for index, held in enumerate(constraints.contents.get(position, ())):
                if held is symbol:
                    flat = self._emit("Reshape", self._emit("Cast", value, to=DType.INT64), _numbers(-1))
                    return self._emit("Gather", flat, _numbers(index))
        raise AssertionError(f"no input gives the size {symbol}")


def _numbers(*numbers: int) -> Value:
    return Value.of(Constant.of(np.array(numbers, np.int64)), "sizes")
