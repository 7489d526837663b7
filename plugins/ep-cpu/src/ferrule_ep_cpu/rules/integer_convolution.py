"""ConvInteger as a direct convolution, so that no patches are stored and requantizing joins its kernel."""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value, dims, is_static
from ferrule.lowering import FEW_CHANNELS, NARROW_CONV
from ferrule.ops import along, cast, reshape, window
from ferrule.passes import Rewrites
from ferrule_ep_cpu.rules.int8_matmul import as_bytes


def is_direct(node: Node) -> bool:
    """Whether `integer_convolutions` rewrites this ConvInteger."""
    weight = node.operands[1]
    zero = node.input(3)
    is_fixed = weight.constant is not None and weight.size != 0 and (zero is None or zero.constant is not None)
    return is_fixed and node.attributes["group"] == 1 and is_static(node.operands[0].shape[1:2])


def integer_convolutions(left: DType | None) -> Rewrites:
    """`left` is as for `byte_products`, if the device has such an instruction."""
    rewrites = Rewrites("integer convolutions")

    @rewrites("ConvInteger")
    def convolve_directly(g: Builder, node: Node) -> Value | None:
        if not is_direct(node):
            return None
        x, w = node.operands[:2]
        p, q = (zero and cast(g, zero, DType.INT32) for zero in (node.input(2), node.input(3)))
        p = p and reshape(g, p, [])
        signed, rest = as_bytes(g, w, q, DType.INT8)
        if left is None or rest is not None:  # In 16 bits, both zero points can be taken off first.
            x = cast(g, x, DType.INT16)
            w = cast(g, w, DType.INT16)
            x = x if p is None else x - cast(g, p, DType.INT16)
            w = w if q is None else w - along(g, reshape(g, cast(g, q, DType.INT16), [-1]), 0, w.rank)
            return _convolve(g, node, x, w, None)
        x, p = as_bytes(g, x, p, left)
        y = _convolve(g, node, x, signed, p and cast(g, p, left))
        sums = g.ReduceSum(cast(g, signed, DType.INT32), list(range(1, w.rank)), keepdims=0)
        return y if p is None else y - along(g, p * sums, 1, y.rank)

    return rewrites


def _convolve(g: Builder, node: Node, x: Value, w: Value, fill: Value | None) -> Value:
    found = window(g.check, x.shape[2:], w.shape[2:], **node.attributes)
    channels = g.check.concrete(w.shape[1])
    spare = -channels % (4 // x.dtype.itemsize)
    pads = [*found.pads_begin, *found.pads_end]
    # The kernel pads with zeros. With the padding stored, a row of taps is also one run of memory.
    if fill is not None or spare or channels < FEW_CHANNELS or any(isinstance(pad, dims.Expr) for pad in pads):
        x = g.Pad(x, [0, 0, *found.pads_begin, 0, spare, *found.pads_end], fill)
        pads = [0] * len(pads)
    w = g.Pad(w, [0, spare], None, [1]) if spare else w
    return g.emit(NARROW_CONV, x, w, dilations=found.dilations, pads=pads, strides=found.strides)[0]
