"""A base class for a provider that is one function per operator."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from ferrule.errors import EPFail, FerruleError
from ferrule.graph import DType, Graph, Node, Sizes, TensorType, Value, dims
from ferrule.graph.rules import Function
from ferrule.providers.contract import Executable, KernelList, KernelTime, Provider
from ferrule.providers.devices import fill
from ferrule.providers.manifest import parse_type


class KernelProvider(Provider):
    """Subclass this, and decorate `kernel(*arrays, **attributes) -> array or tuple` with `@Subclass.kernel("Relu")`."""

    _kernels: ClassVar[dict[str, tuple[Callable[..., Any], frozenset[DType] | None]]] = {}

    def __init_subclass__(cls) -> None:
        cls._kernels = dict(cls._kernels)

    @classmethod
    def kernel(cls, *ops: str, types: Iterable[str] | None = None) -> Callable[[Function], Function]:
        """`types` are the element types that the kernel takes as its data. Without them, it takes all."""
        accepted = None if types is None else frozenset(map(parse_type, types))

        def register(function: Function) -> Function:
            cls._kernels.update(dict.fromkeys(ops, (function, accepted)))
            return function

        return register

    @classmethod
    def kernel_list(cls) -> KernelList:
        return {op: types for op, (_, types) in cls._kernels.items()}

    @classmethod
    def bound_kernel(cls, node: Node) -> Callable[[Sequence[Any]], list[Any]]:
        """From the data of `node.inputs` to that of `node.outputs`."""
        function = cls._kernels[node.op][0]

        def run(operands: Sequence[Any]) -> list[Any]:
            try:
                with np.errstate(all="ignore"):
                    found = function(*operands, **node.attributes)
            except (FerruleError, MemoryError):
                raise
            except Exception as error:
                problem = f"the kernel of {node} raised {type(error).__name__}: {error}"
                if isinstance(error, TypeError) and "unexpected keyword" in str(error):
                    problem += f". A kernel gets each attribute as a keyword: {', '.join(node.attributes)}."
                raise EPFail(problem) from error
            results = found if isinstance(found, tuple) else (found,)
            if len(results) < len(node.outputs):
                raise EPFail(f"the kernel of {node} returned {len(results)} results, not {len(node.outputs)}")
            pairs = zip(node.outputs, results, strict=False)
            return [np.asarray(x, y.dtype.numpy) if isinstance(y.type, TensorType) else x for y, x in pairs]

        return run

    def supports(self, node: Node) -> str | None:
        if node.op not in self._kernels:
            misspelt = next((op for op in self._kernels if op.lower() == node.op.lower()), None)
            return (
                f"its kernel is for '{misspelt}', not '{node.op}'" if misspelt else "it has no kernel for this operator"
            )
        accepted = self._kernels[node.op][1]
        if accepted is not None and data_type(node) not in accepted:
            return f"its kernel does not take {data_type(node)}"
        return None

    def compile(self, graph: Graph) -> Executable:
        return _Interpreter(graph, [self.bound_kernel(node) for node in graph.nodes])


def data_type(node: Node) -> DType | None:
    """The type that a kernel list speaks of: the first input's, Where's second, or else the result's."""
    value = node.input(node.op == "Where") or node.output
    return value.dtype if isinstance(value.type, TensorType) else None


class _Interpreter(Executable):
    def __init__(self, graph: Graph, functions: list[Callable[..., Any]]) -> None:
        self._graph = graph
        self._weights = {value: value.constant.read() for value in graph.values() if value.constant is not None}
        last_reader = {value: node for node in graph.nodes for value in node.operands if not value.is_output}
        self._steps = [
            (node, function, {value for value in node.operands if last_reader.get(value) is node})
            for node, function in zip(graph.nodes, functions, strict=True)
        ]

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        results = self._run(inputs, sizes, None)
        return fill(outputs, results)

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime]]:
        times: list[KernelTime] = []
        return self._run(inputs, sizes, times), times

    def kernels(self) -> list[KernelTime]:
        return [KernelTime(node.name, node.op, node.origins, "python", 0) for node in self._graph.nodes]

    def _run(self, inputs: Sequence[Any], sizes: Sizes, times: list[KernelTime] | None) -> list[Any]:
        data = self._weights | dict(zip(self._graph.inputs, inputs, strict=True))
        for node, function, finished in self._steps:
            operands = [value and (data[value] if value in data else value.read(sizes)) for value in node.inputs]
            start = time.perf_counter()
            for value, result in zip(node.outputs, function(operands), strict=True):
                data[value] = _checked(node, value, result, sizes)
            for value in finished:
                data.pop(value, None)
            if times is not None:
                times.append(KernelTime(node.name, node.op, node.origins, "python", time.perf_counter() - start))
        # A kernel may return a view of its input, and results belong to the caller.
        results = tuple(data[value] for value in self._graph.outputs)
        return [np.array(result, order="C") if isinstance(result, np.ndarray) else result for result in results]


def _checked(node: Node, value: Value, result: Any, sizes: Sizes) -> Any:
    """Native code downstream trusts the types, so a kernel's word is not taken for them."""
    if not isinstance(value.type, TensorType):
        return result
    expected = [dims.evaluate(dim, sizes) if dims.symbols(dim) <= sizes.keys() else None for dim in value.shape]
    if result.ndim != len(expected) or any(a not in (b, None) for a, b in zip(expected, result.shape, strict=True)):
        raise EPFail(f"the kernel of {node} returned the shape {list(result.shape)}, where {expected} is right")
    return result
