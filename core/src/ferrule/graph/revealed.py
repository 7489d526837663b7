"""Sizes that only running a node reveals."""

from __future__ import annotations

from ferrule.graph import dims
from ferrule.graph.constraints import Constraints
from ferrule.graph.dims import Dim, Symbol
from ferrule.graph.nodes import READ_SHAPE, Node, Value
from ferrule.graph.types import TensorType, Type, UnknownType


def is_open(found: Type, constraints: Constraints) -> bool:
    if isinstance(found, TensorType):
        return bool(constraints.unknown) and any(dims.symbols(dim) & constraints.unknown for dim in found.shape)
    return isinstance(found, UnknownType)


def read_shape(
    nodes: list[Node], constraints: Constraints, node: Node, value: Value, names: dict[Symbol, Dim]
) -> Value:
    """`value`, with a symbol that type rules may use for each size that only running `node` reveals.

    The node keeps its own symbols, so that equalities and merging never change what its kernel defines. The reader
    joins `nodes`.
    """
    if not isinstance(value.type, TensorType) or not is_open(value.type, constraints):
        return value
    epoch = constraints.new_epoch()
    found: dict[Symbol, int] = {}  # With their axes.
    for axis, dim in enumerate(value.shape):
        own = dims.as_symbol(dim)
        if own is not None and own in constraints.unknown and own not in names:
            symbol, names[own] = constraints.fresh(epoch=epoch)
            found[symbol] = axis
    result = Value(value.name, TensorType(value.dtype, [dims.substitute(dim, names) for dim in value.shape]))
    attributes = {"symbols": tuple(found), "axes": tuple(found.values()), "epoch": epoch}
    nodes.append(Node(READ_SHAPE, [value], [result], attributes, node.name))
    return result
