"""Runs float16 and bfloat16 nodes in float32 where a provider has no kernel for them, and says which may go back."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ferrule.graph import Array, Builder, DType, Graph, Node, TensorType, Value, dims
from ferrule.ops.common import HALVES
from ferrule.ops.control import CONTROL_FLOW
from ferrule.passes.driver import finish

# Their meaning is the type itself.
_KEPT = frozenset({"Cast", "CastLike", "BitCast", *CONTROL_FLOW})
# These are widened in parts, so that a step does not convert their whole cache there and back.
WITH_CACHE = frozenset({"com.microsoft.GroupQueryAttention"})
_PRECISION = "ferrule.precision"  # In a widened node's metadata.
# These only move elements, so they follow their operand: between two widened nodes, they need no cast.
MOVES = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose",
     "Unsqueeze", "Where"}
)  # fmt: skip
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
# Their results are of the size of their operands. Sums of many elements, powers and quotients are not.
_HARMLESS = frozenset(
    {"Add", "AveragePool", "Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "MaxPool", "Min",
     "Neg", "PRelu", "Relu", "Sigmoid", "Sub", "Tanh", *MOVES}
)  # fmt: skip
_FLOAT16_RANGE = (6.1e-5, 65504.0)  # Of normal numbers.


def wants_narrow(op: str, computed: Sequence[bool]) -> bool:
    """Whether a float32 node should run in 16 bits. `computed` says which of its computed operands have those."""
    return op in _PRODUCTS or (op in _HARMLESS and bool(computed) and all(computed))


def fits_narrow(constant: Array, dtype: DType) -> bool:
    """Whether the largest finite element neither overflows nor vanishes."""
    largest = np.abs(constant).max(initial=0, where=np.isfinite(constant))
    return dtype is not DType.FLOAT16 or largest == 0 or _FLOAT16_RANGE[0] <= largest <= _FLOAT16_RANGE[1]


def stated_precision(node: Node) -> DType | None:
    """The 16-bit type that the model has for a node that now runs in float32."""
    stated = (node.metadata or {}).get(_PRECISION)
    return next((dtype for dtype in HALVES if str(dtype) == stated), None)


def half_type(node: Node) -> DType | None:
    types = (value.type for value in node.operands)
    return next((found.dtype for found in types if isinstance(found, TensorType) and found.dtype in HALVES), None)


def widen_halves(graph: Graph, should: Callable[[Node], bool]) -> int:
    """Put the nodes that `should` picks between casts, and return their number.

    A widened node reads its widened neighbour's float32 result. The model's own casts and its outputs read the
    rounded one.
    """
    wide: dict[Value, Value] = {}
    exact: set[Value] = set()  # Half values that are only the rounding of a float32 result.
    placed: list[Node] = []
    count = 0
    for node in graph.nodes:
        follows = node.op in MOVES and any(value in exact for value in node.operands)
        if half_type(node) is None or not can_widen(graph, node) or not (follows or should(node)):
            placed.append(node)
            continue
        count += 1
        g = Builder(graph, node)
        for value in node.operands:
            if value.dtype in HALVES and value not in wide:
                wide[value] = _cast(g, value, DType.FLOAT)
        inputs = [value and wide.get(value, value) for value in node.inputs]
        with g:
            results = g.add(node.op, inputs, node.attributes, len(node.outputs))
        for made in (made for made in g.nodes if made.op != "Cast"):
            made.metadata = {**(made.metadata or {}), _PRECISION: str(half_type(node))}
        node.detach()
        for old, result in zip(node.outputs, results, strict=True):
            result.name = result.name or (old.name if result.dtype == old.dtype else f"{old.name}/float")
            new = result
            if result.dtype != old.dtype:
                new = _cast(g, result, old.dtype)
                new.name = old.name
                wide[new] = result
                exact.add(new)
            graph.replace(old, new)
        placed += g.nodes
    if count:
        graph.nodes = placed
        graph.remove_dead_nodes()
        finish(graph, "widening half precision")
    return count


def _cast(g: Builder, value: Value, dtype: DType) -> Value:
    result = g.Cast(value, to=dtype)
    result.name = result.name or f"{value.name}/{dtype}"
    if result.producer is not None and result is not value:
        result.producer.name += "/Cast"
    return result


def can_widen(graph: Graph, node: Node) -> bool:
    if node.op in _KEPT or not all(isinstance(value.type, TensorType) for value in (*node.operands, *node.outputs)):
        return False
    # No cast can follow, in this stage, a result whose size depends on data.
    return not any(dims.symbols(dim) & graph.constraints.unknown for value in node.outputs for dim in value.shape)
