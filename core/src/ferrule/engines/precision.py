"""Moves the products of a float32 segment, and the harmless nodes between them, to a 16-bit type."""

from __future__ import annotations

from ferrule.graph import Constant, DType, Graph, Node, TensorType, Value
from ferrule.passes.half_precision import fits_narrow, wants_narrow


def narrow(graph: Graph, dtype: DType) -> None:
    """The graph's inputs and outputs keep their type."""
    narrowed: dict[Value, Value] = {}
    born_narrow: set[Value] = set()
    nodes: list[Node] = []
    for node in graph.nodes:
        floats = [value for value in node.operands if _is_float(value)]
        computed = [value in born_narrow for value in floats if value.constant is None]
        constants = (value.constant.read() for value in floats if value.constant is not None)
        is_wanted = _is_float(node.output) and wants_narrow(node.op, computed)
        if not is_wanted or not all(fits_narrow(data, dtype) for data in constants):
            nodes.append(node)
            continue
        for value in floats:
            if value not in narrowed:
                narrowed[value] = _narrowed(value, dtype, node, nodes)
        node.detach()
        inputs = [value and narrowed.get(value, value) for value in node.inputs]
        outputs = [_like(value, dtype) if _is_float(value) else value for value in node.outputs]
        nodes.append(Node(node.op, inputs, outputs, node.attributes, node.name, node.origins))
        for wide, result in zip(node.outputs, outputs, strict=True):
            if result is not wide:
                narrowed[wide] = result
                born_narrow.add(wide)
                nodes.append(_cast(result, wide, node))
    graph.nodes = nodes
    graph.remove_dead_nodes()


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype is DType.FLOAT


def _like(value: Value, dtype: DType) -> Value:
    return Value(f"{value.name}/{dtype}", TensorType(dtype, value.shape))


def _narrowed(value: Value, dtype: DType, reader: Node, nodes: list[Node]) -> Value:
    result = _like(value, dtype)
    if (wide := value.constant) is not None:
        result.constant = Constant(dtype, wide.shape, lambda: wide.read().astype(dtype.numpy), (wide.key, dtype))
    else:
        nodes.append(_cast(value, result, reader))
    return result


def _cast(source: Value, target: Value, beside: Node) -> Node:
    return Node("Cast", [source], [target], {"to": target.dtype}, f"{beside.name}/Cast", beside.origins)
