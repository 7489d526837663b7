"""Estimates the memory that a pass needs, from its typed graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ferrule.graph import OPERATORS, Graph, Node, TensorType, Value, dims
from ferrule.ops import OPTIMIZATION_BARRIER

_VIEWS = (
    "Reshape",
    "Transpose",
    "Expand",
    "Identity",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Slice",
    "Split",
    OPTIMIZATION_BARRIER,
)


def _is_stored(node: Node, value: Value) -> bool:
    """A view is its source. What only one elementwise node reads is computed inside that node's kernel."""
    readers = list(value.users)
    is_fused = len(readers) == 1 and OPERATORS[readers[0].op].elementwise
    return node.op not in _VIEWS and not (is_fused and OPERATORS[node.op].elementwise)


def peak_bytes(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> int:
    """The most that is alive at once, with inputs of these shapes. Results are written to buffers that exist."""
    sizes = {
        symbol: size
        for value, shape in zip(graph.inputs, shapes, strict=True)
        for dim, size in zip(value.shape, shape, strict=True)
        if (symbol := dims.as_symbol(dim)) is not None
    }
    results = set(graph.outputs)
    last_use: dict[Value, int] = {}
    change = np.zeros(len(graph.nodes) + 1)
    for position, node in reversed(list(enumerate(graph.nodes))):
        until = position
        for value in node.outputs:
            end = last_use.get(value, position)
            if not _is_stored(node, value):
                until = max(until, end)
            elif isinstance(value.type, TensorType) and value not in results:
                size = dims.evaluate(value.size, sizes) * value.dtype.numpy.itemsize
                change[position] += size
                change[end + 1] -= size
        last_use |= {value: max(last_use.get(value, 0), until) for value in node.operands}
    return int(change.cumsum().max())
