"""Whether a claim does enough work to pay for passing its inputs and outputs."""

from __future__ import annotations

from ferrule.graph import Graph, Node, dims

# Starting an engine from Python costs about as much as passing this many elements.
_ELEMENTS_FOR_A_CALL = 1 << 18
_MOVES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Expand"})
_PRODUCTS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


def is_worthwhile(segment: Graph, copy_cost: float) -> bool:
    passed = sum(dims.estimate(value.size) for value in (*segment.inputs, *segment.outputs))
    return sum(map(_operations, segment.nodes)) >= copy_cost * (passed + _ELEMENTS_FOR_A_CALL)


def _operations(node: Node) -> float:
    if node.op in _MOVES:
        return 0
    result = dims.estimate(node.output.size)
    if len(node.operands) < 2 or not any(word in node.op for word in _PRODUCTS):
        return result
    # Factors of m*k and k*n elements with a result of m*n take m*n*k products. This is near for the others too.
    first, second = sorted(dims.estimate(value.size) for value in node.operands)[-2:]
    return 2 * (result * first * second) ** 0.5
