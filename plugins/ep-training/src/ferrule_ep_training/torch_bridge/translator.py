"""Builds a typed graph from ATen nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from ferrule.graph import Builder, Dim, DType, Graph, Node, TensorType, Value, dims
from ferrule.ops import cast
from ferrule_ep_training.torch_bridge.operators import DTYPES, RULES, AtenCall

_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Max": dims.maximum,
    "Min": dims.minimum,
    "FloorDiv": dims.floordiv,
    "CleanDiv": dims.floordiv,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
}


def is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | int)


def obstacle(node: fx.Node) -> str | None:
    """Why Ferrule cannot run the node, as far as that shows before trying."""
    if getattr(node.target, "overloadpacket", None) not in RULES:
        return "Ferrule has no translation for it"
    for value in torch.utils._pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)]):
        if isinstance(value, torch.Tensor) and (value.dtype not in DTYPES or value.layout != torch.strided):
            return f"it works on {value.dtype} tensors of layout {value.layout}"
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return "it takes a number that changes from call to call"
    return None


class Untranslatable(Exception):
    def __init__(self, node: fx.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


class Translator:
    """The graph's inputs are `tensors`; then an empty [n, 0] for each of `sizes`; then the keys for dropout."""

    def __init__(self, tensors: Sequence[fx.Node], available: dict[sympy.Expr, fx.Node], evaluator: Any) -> None:
        self.graph = Graph("torch", evaluator=evaluator)
        self.sizes: list[fx.Node] = []
        self.keys: list[Value] = []
        self._available = available
        self._dims: dict[sympy.Expr, Dim] = {}
        self._size_inputs: list[Value] = []
        self.values: dict[fx.Node, Any] = {}
        for node in tensors:
            example = node.meta["val"]
            self.values[node] = Value(node.name, TensorType(DTYPES[example.dtype], map(self._name, example.shape)))
        self._tensors = list(self.values.values())

    def _name(self, size: torch.SymInt | int) -> Dim:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        return self._dims.setdefault(size.node.expr, dims.symbol(str(size.node.expr)))

    def _dim(self, expression: sympy.Expr) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression in self._dims:
            return self._dims[expression]
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return dims.product([self._dim(expression.base)] * int(expression.exp))
        if (function := _FUNCTIONS.get(type(expression).__name__)) is not None:
            return functools.reduce(function, map(self._dim, expression.args))
        if expression not in self._available:
            raise NotImplementedError(f"the size {expression} does not follow from the inputs' sizes")
        if not expression.is_nonnegative:  # A Python integer and no size. This tells Dynamo to guard its value.
            return int(self._available[expression].meta["val"])
        self.sizes.append(self._available[expression])
        dim = self._name(self.sizes[-1].meta["val"])
        self._size_inputs.append(Value(str(expression), TensorType(DType.FLOAT, (dim, 0))))
        return dim

    def _argument(self, node: fx.Node) -> Any:
        return self._size(node.meta["val"]) if is_size(node) else self.values[node]

    def _size(self, size: torch.SymInt | int) -> Dim:
        return size if isinstance(size, int) else self._dim(size.node.expr)

    def _key(self) -> Value:
        self.keys.append(Value(f"key{len(self.keys)}", TensorType(DType.INT32, ())))
        return self.keys[-1]

    def add(self, node: fx.Node) -> None:
        examples = node.meta["val"]
        first = examples if isinstance(examples, torch.Tensor) else examples[0]
        wanted = {user.args[1] for user in node.users} if first is not examples else {0}
        with Builder(self.graph, Node(str(node.target), [], [], name=node.name, origins=(node.name,))) as g:
            try:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._argument)
                call = AtenCall(g, DTYPES[first.dtype], tuple(map(self._size, first.shape)), wanted, self._key)
                result = RULES[node.target.overloadpacket](call, *args, **kwargs)
                results = result if isinstance(result, list) else [result]
                if max(wanted, default=0) >= len(results):
                    raise NotImplementedError("only its first results are translated")
                results[0] = cast(g, results[0], call.dtype)
                for found, expected in zip(results[0].shape, call.shape, strict=True):
                    g.check.equal(found, expected, "its shape is {}, not PyTorch's {}", results[0].shape, call.shape)
            except Exception as error:  # Whatever the cause, PyTorch can still run the node.
                raise Untranslatable(node, str(error)) from error
        self.graph.nodes += g.nodes
        self.values[node] = results[0] if first is examples else results

    def finish(self, outputs: Sequence[fx.Node]) -> Graph:
        self.graph.inputs = [*self._tensors, *self._size_inputs, *self.keys]
        self.graph.set_outputs(self.values[node] for node in outputs)
        self.graph.remove_dead_nodes()
        return self.graph
