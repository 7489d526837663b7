"""The CPU provider."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.graph import DType, Evaluator, Graph, Node, Sizes
from ferrule.providers.contract import Executable, Provider
from ferrule_ep_cpu.numpy_ops import KERNELS, numpy_kernel


def kernel_list() -> dict[str, frozenset[DType] | None]:
    return dict.fromkeys(KERNELS)


class Interpreter(Executable):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.steps = [(node, numpy_kernel(node)) for node in graph.nodes]

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        data = dict(zip(self.graph.inputs, inputs, strict=True))
        for node, kernel in self.steps:
            operands = [v and (v.read(sizes) if v.is_known else data[v]) for v in node.inputs]
            data.update(zip(node.outputs, kernel(operands), strict=True))
        results = [np.array(data[v], order="C") if isinstance(data[v], np.ndarray) else data[v] for v in self.graph.outputs]
        for position, target in enumerate(outputs or ()):
            if target is not None:
                target[...] = results[position]
                results[position] = target
        return results


class CpuProvider(Provider):
    def supports(self, node: Node) -> str | None:
        return None if node.op in KERNELS else "it has no kernel for this operator"

    def compile(self, graph: Graph) -> Executable:
        return Interpreter(graph)

    @property
    def evaluator(self) -> Evaluator:
        return numpy_kernel
