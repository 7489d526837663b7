"""Questions that several rewrites ask."""

from __future__ import annotations

from collections.abc import Iterator

from ferrule.graph import Node, Value

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def either_order(node: Node) -> Iterator[tuple[Value, Value]]:
    """The two operands of a commutative node, both ways round."""
    if len(node.operands) == 2:
        a, b = node.operands
        yield a, b
        yield b, a


def private_producer(value: Value, *ops: str) -> Node | None:
    """The producer, if it is one of `ops` and only one node reads `value`."""
    return value.made_by(*ops) if value.only_user is not None else None


def permutation(transpose: Node) -> tuple[int, ...]:
    rank = transpose.output.rank
    return tuple(axis % rank for axis in transpose.attributes.get("perm") or range(rank)[::-1])


def scaled(value: Value) -> tuple[Value, float] | None:
    """`(x, c)` if `value` is the floating-point `x * c` or `x / (1 / c)`, and has the shape of `x`."""
    node = value.made_by("Mul", "Div")
    if node is None or not value.dtype.is_float:
        return None
    for x, other in either_order(node):
        factor = other.scalar()
        if factor and x.shape == value.shape and (node.op == "Mul" or x is node.inputs[0]):
            return x, factor if node.op == "Mul" else 1 / factor
    return None
