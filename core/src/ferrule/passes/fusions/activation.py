"""GELU, in whatever order its factors and terms were written."""

from __future__ import annotations

import math

from ferrule.graph import Builder, DType, Node, Value
from ferrule.passes.fusions.group import fusions
from ferrule.passes.matching import either_order, scaled

Polynomial = dict[int, float]  # Coefficients by power.

_ARGUMENTS: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("none", {1: math.sqrt(0.5)}),
    "Tanh": ("tanh", {1: math.sqrt(2 / math.pi), 3: math.sqrt(2 / math.pi) * 0.044715}),
}


@fusions("Mul", "Div")
def fuse_gelu(g: Builder, node: Node) -> Value | None:
    """0.5 * x * (1 + Erf(x / sqrt(2))) -> Gelu(x), and likewise with Tanh"""
    if node.output.dtype is not DType.FLOAT:
        return None
    outer, product = _without_factor(node.output)
    if product is None:
        return None
    for left, right in either_order(product):
        gate, right_factor = scaled(right) or (right, 1.0)
        curve = _one_plus(gate)
        if curve is None:
            continue
        approximate, argument = _ARGUMENTS[curve.op]
        for x, left_factor in dict.fromkeys([(left, 1.0), scaled(left) or (left, 1.0)]):
            is_half = outer * left_factor * right_factor == 0.5
            if is_half and x.type == node.output.type and _is_close(_polynomial(curve.operands[0], x), argument):
                return g.Gelu(x, approximate=approximate)
    return None


def _without_factor(value: Value) -> tuple[float, Node | None]:
    value, factor = scaled(value) or (value, 1.0)
    return factor, value.made_by("Mul")


def _one_plus(value: Value) -> Node | None:
    add = value.made_by("Add")
    pairs = either_order(add) if add else ()
    return next((a.producer for a, b in pairs if a.made_by(*_ARGUMENTS) and b.scalar() == 1), None)


def _polynomial(value: Value, x: Value, depth: int = 6) -> Polynomial | None:
    if value is x:
        return {1: 1.0}
    if (number := value.scalar()) is not None:
        return {0: number}
    node = value.made_by("Add", "Mul", "Div", "Pow")
    if node is None or depth == 0:
        return None
    a, b = (_polynomial(operand, x, depth - 1) for operand in node.operands)
    if a is None or b is None:
        return None
    if node.op == "Add":
        return {power: a.get(power, 0) + b.get(power, 0) for power in a.keys() | b.keys()}
    if node.op == "Pow":
        return {int(b[0]): 1.0} if a == {1: 1.0} and b in ({0: 2}, {0: 3}) else None
    if node.op == "Div":
        return {power: c / b[0] for power, c in a.items()} if b.keys() == {0} and b[0] else None
    return {n: sum(c * b.get(n - p, 0) for p, c in a.items()) for n in {p + q for p in a for q in b}}


def _is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    """Equal but for the rounding of float32 constants."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[power], c, rel_tol=3e-7) for power, c in wanted.items())
