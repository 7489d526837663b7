"""Folds a convolution's neighbours into it."""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value, is_static
from ferrule.ops.common import reshape
from ferrule.ops.conv import window
from ferrule.ops.shape import pad_amounts
from ferrule.passes.fusions.group import fusions
from ferrule.passes.matching import private_producer


@fusions("BatchNormalization")
def fuse_batch_norm(g: Builder, node: Node) -> Value | None:
    """BatchNormalization(Conv(x, w, b)) -> Conv(x, w', b')"""
    y, scale, shift, mean, variance = node.operands
    conv = private_producer(y, "Conv")
    if conv is None or node.attributes["training_mode"] or len(node.outputs) != 1 or scale.rank != 1:
        return None
    x = conv.operands[0]
    weight = conv.operands[1]
    bias = conv.input(2)
    if any(v.constant is None or v.dtype is not DType.FLOAT for v in (*conv.operands[1:], *node.operands[1:])):
        return None
    factor = scale / g.Sqrt(variance + node.attributes["epsilon"])
    new_bias = (-mean if bias is None else bias - mean) * factor + shift
    new_weight = weight * reshape(g, factor, (*factor.shape, *[1] * (weight.rank - 1)))
    return g.Conv(x, new_weight, new_bias, **conv.attributes)


@fusions("Conv")
def fuse_padding(g: Builder, node: Node) -> Value | None:
    """Conv(Pad(x, zeros)) -> Conv(x) with more padding"""
    padded, weight = node.operands[:2]
    pad = padded.made_by("Pad")
    if pad is None or pad.attributes["mode"] != "constant" or ((fill := pad.input(2)) and fill.scalar() != 0):
        return None
    amounts = pad_amounts(g.check, pad.operands[0], pad.operands[1], pad.input(3))
    own = window(g.check, padded.shape[2:], weight.shape[2:], **node.attributes)
    extra = [amount[side] for side in (0, 1) for amount in amounts[2:]]
    pads = [a + b for a, b in zip(extra, (*own.pads_begin, *own.pads_end), strict=True)]
    if any(tuple(amount) != (0, 0) for amount in amounts[:2]) or not is_static(pads):
        return None
    if not all(isinstance(amount, int) and amount >= 0 for amount in extra):
        return None
    return g.Conv(pad.operands[0], *node.inputs[1:], **node.attributes | {"pads": pads, "auto_pad": "NOTSET"})
