"""Closes a later stage over its sizes, so that it runs on nothing but its inputs."""

from __future__ import annotations

import numpy as np

from ferrule.graph import DType, Graph, TensorType, Value, dims


def hand_over(graph: Graph, rest: Graph) -> list[int]:
    """Change what `graph` gives and `rest` takes. Returns the inputs of `graph` that `rest` takes as they are.

    The sizes that no shape tells become the elements of a first input.
    """
    positions = {value: position for position, value in enumerate(graph.inputs)}
    pairs = list(zip(graph.outputs, rest.inputs, strict=True))
    made = [pair for pair in pairs if pair[0] not in positions]
    forwarded = [pair for pair in pairs if pair[0] in positions]
    if symbols := _untold_sizes(graph, rest):
        contents = np.array([dims.of_atom(symbol) for symbol in symbols], object)
        given, taken = (Value("sizes", TensorType(DType.INT64, contents.shape), symbolic=contents) for _ in range(2))
        made.insert(0, (given, taken))
    graph.set_outputs(given for given, _ in made)
    rest.inputs = [taken for _, taken in (*made, *forwarded)]
    return [positions[given] for given, _ in forwarded]


def _untold_sizes(graph: Graph, rest: Graph) -> list[dims.Symbol]:
    sizes = [dim for value in rest.inputs if isinstance(value.type, TensorType) for dim in value.shape]
    told = set(map(dims.as_symbol, sizes))
    contents = (dim for value in rest.values() if value.symbolic is not None for dim in value.symbolic.flat)
    untold = {symbol for dim in contents for symbol in dims.symbols(dim)} - told
    untold.update(symbol for dim in sizes if dims.as_symbol(dim) is None for symbol in dims.symbols(dim))
    return sorted(untold - graph.constraints.unknown, key=lambda symbol: symbol.order)
