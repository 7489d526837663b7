"""The nodes whose weights are worth quantizing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx

from ferrule.graph import DType
from ferrule_quantize.source import LARGE, SourceModel, Weight, attribute, bodies, weights_in

_FLOATS = (DType.FLOAT, DType.FLOAT16)
# For each operator: the inputs that may be weights, and the axis of a weight that has a scale for each element.
_WEIGHTS = {
    "MatMul": ((1,), -1), "Gemm": ((1,), -1), "Conv": ((1,), 0), "ConvTranspose": ((1,), 1), "Gather": ((0,), 0),
    "LSTM": ((1, 2), 1), "GRU": ((1, 2), 1), "RNN": ((1, 2), 1),
}  # fmt: skip


@dataclass(frozen=True)
class Layer:
    name: str  # The node's, or else that of its result.
    op: str
    result: str  # It tells the node from all others.
    operand: str  # What the weight is applied to.
    weights: Mapping[int, Weight]  # By input. That of a Gemm is [depth, columns], whatever transB says.
    axis: int
    is_in_body: bool

    @property
    def weight(self) -> Weight:
        return next(iter(self.weights.values()))

    @property
    def is_product(self) -> bool:
        return self.op in ("MatMul", "Gemm") and len(self.weight.shape) == 2

    @property
    def size(self) -> int:
        return sum(weight.constant.size for weight in self.weights.values())


def layer_of(node: onnx.NodeProto, weights: Mapping[str, Weight], *, is_in_body: bool, least: int) -> Layer | None:
    positions, axis = _WEIGHTS.get(node.op_type, ((), 0)) if node.domain in ("", "ai.onnx") else ((), 0)
    least = max(least, LARGE) if node.op_type == "Gather" else least  # A small table may hold exact constants.

    def is_worthwhile(weight: Weight) -> bool:
        return weight.constant.dtype in _FLOATS and len(weight.shape) > 1 and weight.constant.size >= least

    found = {n: weights[name] for n in positions if (name := node.input[n]) in weights and is_worthwhile(weights[name])}
    if not found or (node.op_type == "Gather" and (attribute(node, "axis", 0) != 0 or len(found[0].shape) != 2)):
        return None
    if node.op_type == "Gemm":
        if attribute(node, "transA", 0):
            return None
        found = {1: found[1].transposed()} if attribute(node, "transB", 0) else found
    result = next(filter(None, node.output))
    operand = node.input[1 if node.op_type == "Gather" else 0]
    return Layer(node.name or result, node.op_type, result, operand, found, axis, is_in_body)


def layers(source: SourceModel, least: int = LARGE) -> list[Layer]:
    """Those with a weight of `least` elements or more."""

    def walk(graph: onnx.GraphProto, outer: Mapping[str, Weight], is_in_body: bool) -> Iterator[Layer | None]:
        weights = weights_in(source, graph, outer)
        for node in graph.node:
            yield layer_of(node, weights, is_in_body=is_in_body, least=least)
            for body in bodies(node):
                yield from walk(body, weights, True)

    return list(filter(None, walk(source.proto.graph, {}, False)))
