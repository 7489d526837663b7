"""Closes a segment over its sizes, so that it is a model of its own."""

from __future__ import annotations

import numpy as np

from ferrule.engines.sizes import SegmentSizes
from ferrule.formats.size_nodes import SizeNodes
from ferrule.graph import Constant, Dim, DType, Expr, Graph, TensorType, Value, dims
from ferrule.graph.dims import Sizes
from ferrule.graph.nodes import Copies


def closed(segment: Graph, sizes: SegmentSizes, pinned: Sizes) -> Graph:
    """A copy with no symbolic constant, in which each free size is a plain symbol.

    The `pinned` symbols become numbers. If sizes are left that no shape tells, a last input lists them.
    """
    names: dict[Dim, Dim] = {}

    def number(dim: Dim) -> int | None:
        return dims.evaluate(dim, pinned) if dims.symbols(dim) <= pinned.keys() else None

    def plain(dim: Dim) -> Dim:
        known = number(dim)
        if known is None and dim not in names:
            is_named = dims.as_symbol(dim) is not None and str(dim).isidentifier()
            names[dim] = dims.symbol(str(dim) if is_named else f"ferrule_size_{len(names)}")
        return names[dim] if known is None else known

    copies = Copies()
    symbolic = []
    for value in segment.values():
        if value.symbolic is None:
            copies[value] = Value(value.name, TensorType(value.dtype, map(plain, value.shape)), constant=value.constant)
        else:
            symbolic.append(value)
    inputs = [copies[value] for value in segment.inputs]
    untold = [dim for dim in sizes.untold if number(dim) is None]
    nodes = SizeNodes(sizes.definitions)
    for original, copy in zip(segment.inputs, inputs, strict=True):
        nodes.tell_shape(copy, original.shape)
    if untold:
        inputs.append(Value("sizes", TensorType(DType.INT64, [len(untold)])))
        nodes.tell_content(inputs[-1], untold)
    for value in symbolic:
        assert value.symbolic is not None
        items = [dim if (known := number(dim)) is None else known for dim in value.symbolic.flat]
        content = Value(value.name, value.type, symbolic=np.array(items, object).reshape(value.symbolic.shape))
        is_free = any(isinstance(item, Expr) for item in items)
        copies[value] = nodes.value(content) if is_free else Value.of(Constant.of(content.read({})), value.name)
    graph = Graph(segment.name, inputs, nodes=[*nodes.nodes, *map(copies.node, segment.nodes)])
    graph.set_outputs(copies[value] for value in segment.outputs)
    return graph
