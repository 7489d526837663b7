"""RMSNormalization and LayerNormalization, recognised in steps: the division, the centring, the scale, the bias."""

from __future__ import annotations

import numpy as np

from ferrule.graph import Builder, DType, Node, Value, is_static
from ferrule.ops.reduce import reduced_axes
from ferrule.passes.fusions.group import fusions
from ferrule.passes.matching import either_order, private_producer

# The scale that stands in until the real one is found is a tensor of ones, which must stay small.
MAX_ROW = 1 << 16


@fusions("Div", "Mul")
def fuse_rms_norm(g: Builder, node: Node) -> Value | None:
    """x / Sqrt(ReduceMean(x * x) + epsilon) -> RMSNormalization(x, 1)"""
    if node.output.dtype is not DType.FLOAT:
        return None
    quotients = [node.operands] if node.op == "Div" else [[x, _inverted(y)] for x, y in either_order(node)]
    for x, divisor in quotients:
        root = divisor.made_by("Sqrt") if divisor else None
        add = root.operands[0].made_by("Add") if root else None
        if x is None or add is None or x.type != node.output.type:
            continue
        for mean, epsilon in either_order(add):
            found = _trailing_mean(g, mean)
            if found is None or epsilon.scalar() is None or not _is_square(found[0], x):
                continue
            row = x.shape[found[1] :]
            if is_static(row) and 0 < np.prod(row) <= MAX_ROW:  # type: ignore[arg-type]
                ones = g.constant(np.broadcast_to(np.float32(1), row))  # type: ignore[arg-type]
                return g.RMSNormalization(x, ones, axis=found[1] - x.rank, epsilon=epsilon.scalar())
    return None


@fusions("RMSNormalization")
def fuse_centring(g: Builder, node: Node) -> Value | None:
    """RMSNormalization(x - ReduceMean(x)) -> LayerNormalization(x)"""
    centred, scale = node.operands
    sub = centred.made_by("Sub")
    axis = node.attributes["axis"]
    if sub is None or {centred.dtype, scale.dtype} != {DType.FLOAT}:
        return None
    x, mean = sub.operands
    if _trailing_mean(g, mean) != (x, axis % centred.rank):
        return None
    return g.LayerNormalization(x, scale, axis=axis, epsilon=node.attributes["epsilon"])


@fusions("Mul")
def fuse_scale(g: Builder, node: Node) -> Value | None:
    for y, scale in either_order(node):
        norm = private_producer(y, "RMSNormalization", "LayerNormalization")
        if norm and _takes_row(norm, scale) and norm.input(2) is None and _is_ones(norm.operands[1]):
            return g.emit(norm.op, norm.operands[0], scale, **norm.attributes)[0]
    return None


@fusions("Add")
def fuse_bias(g: Builder, node: Node) -> Value | None:
    for y, bias in either_order(node):
        norm = private_producer(y, "LayerNormalization")
        if norm and _takes_row(norm, bias) and norm.input(2) is None:
            return g.LayerNormalization(*norm.operands, bias, **norm.attributes)
    return None


def _takes_row(norm: Node, row: Value) -> bool:
    x = norm.operands[0]
    is_row = row.shape == x.shape[norm.attributes["axis"] :]
    return is_row and len(norm.outputs) == 1 and x.dtype is DType.FLOAT and row.dtype is DType.FLOAT


def _is_ones(value: Value) -> bool:
    return value.constant is not None and value.constant.size <= MAX_ROW and bool((value.read({}) == 1).all())


def _inverted(value: Value) -> Value | None:
    node = value.made_by("Reciprocal", "Div")
    return node.operands[-1] if node and (node.op == "Reciprocal" or node.operands[0].scalar() == 1) else None


def _is_square(value: Value, x: Value) -> bool:
    node = value.made_by("Mul", "Pow")
    if node is None or node.operands[0] is not x or value.shape != x.shape:
        return False
    return node.operands[1] is x if node.op == "Mul" else node.operands[1].scalar() == 2


def _trailing_mean(g: Builder, value: Value) -> tuple[Value, int] | None:
    """`(x, axis)` if `value` is the mean of `x` over `axis` and all later ones, with those axes kept."""
    node = value.made_by("ReduceMean")
    if node is None or not node.attributes["keepdims"]:
        return None
    x = node.operands[0]
    axes = reduced_axes(g.check, x, node.input(1), node.attributes["noop_with_empty_axes"])
    return (x, axes[0]) if axes and axes == tuple(range(axes[0], x.rank)) else None
