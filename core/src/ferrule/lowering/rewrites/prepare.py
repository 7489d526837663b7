"""Rewrites that shape a graph for kernels. Their results need not be standard ONNX."""

from __future__ import annotations

import itertools
import math

from ferrule.graph import OPERATORS, Builder, Graph, Node, Value, dims
from ferrule.lowering.rewrites.attention import attention_fusions, whole_attention
from ferrule.lowering.rewrites.coded_weights import coded_weights
from ferrule.lowering.rewrites.integer_matmul import wide_products
from ferrule.lowering.support import can_lower
from ferrule.ops.common import expand, move_axis, reshape, section, transpose
from ferrule.ops.conv import Window, transposed_window, window
from ferrule.passes import Rewrites, apply
from ferrule.passes.cleanup import cleanup
from ferrule.passes.duplicates import merge_duplicates
from ferrule.passes.folding import fold
from ferrule.passes.matching import private_producer

required = Rewrites("lowering")
optional = Rewrites("kernel fusions")

FEW_CHANNELS = 16
_MAX_CHAIN = 16
_MAX_SEPARATE_PHASES = 8  # Each is a kernel to compile.


def prepare(graph: Graph, *extra: Rewrites, fuse: bool = True) -> None:
    """Rewrite `graph` for `lower`. `extra` are a provider's own rewrites, which are tried first."""
    if apply(
        graph,
        *extra,
        coded_weights,
        wide_products,
        required,
        whole_attention,
        *([attention_fusions, optional] if fuse else []),
    ):
        apply(graph, fold, cleanup)
        merge_duplicates(graph, len(graph.nodes))


@required("MatMul")
def vectors_as_matrices(g: Builder, node: Node) -> Value | None:
    a, b = node.operands
    if min(a.rank, b.rank) > 1 or not can_lower(node):
        return None
    a = reshape(g, a, (1, *a.shape)) if a.rank == 1 else a
    b = reshape(g, b, (*b.shape, 1)) if b.rank == 1 else b
    return reshape(g, a @ b, node.output.shape)


@required("ConvTranspose")
def convolve_each_phase(g: Builder, node: Node) -> Value | None:
    """Outputs that are a stride apart use the same taps. Each such phase is more channels of a plain Conv."""
    if not can_lower(node):
        return None
    x = node.operands[0]
    weight = node.operands[1]
    bias = node.input(2)
    groups = node.attributes["group"]
    found = transposed_window(g.check, x.shape[2:], weight.shape[2:], **node.attributes)
    count = x.rank - 2
    strides = found.strides
    width = weight.shape[1]
    taps = [-(-k // s) for k, s in zip(found.kernel, strides, strict=True)]
    spare = [t * s - k for t, s, k in zip(taps, strides, found.kernel, strict=True)]
    weight = g.Pad(weight, [0] * (x.rank + 2) + spare) if any(spare) else weight
    pairs = [size for pair in zip(taps, strides, strict=True) for size in pair]
    weight = reshape(g, weight, [groups, x.shape[1] // groups, width, *pairs])
    tap_axes = range(3, 3 + 2 * count, 2)
    weight = g.Slice(weight, [-1] * count, [-dims.LARGEST_SIZE] * count, list(tap_axes), [-1] * count)
    weight = transpose(g, weight, 0, *(axis + 1 for axis in tap_axes), 2, 1, *tap_axes)
    channels = groups * math.prod(strides) * width
    only_crops = all(map(dims.is_nonnegative, (*found.pads_begin, *found.pads_end)))
    tiled = None
    if bias is not None and only_crops:
        tiled = expand(g, reshape(g, bias, [groups, 1, width]), [groups, math.prod(strides), width])
        tiled = reshape(g, tiled, [channels])
        bias = None
    weight = reshape(g, weight, [channels, x.shape[1] // groups, *taps])
    pads = [(t - 1) * dilation for t, dilation in zip(taps, found.dilations, strict=True)]
    is_wide = groups == 1 and dims.estimate(width) >= FEW_CHANNELS
    if is_wide and any(spare) and math.prod(strides) <= _MAX_SEPARATE_PHASES and min(taps) > 1:
        y = _separate_phases(g, x, weight, tiled, found)
    else:
        y = g.Conv(x, weight, tiled, group=groups, pads=pads * 2, dilations=found.dilations)
    lengths = y.shape[2:]
    y = reshape(g, y, [x.shape[0], groups, *strides, width, *lengths])
    spatial = [axis for i in range(count) for axis in (3 + count + i, 2 + i)]
    sizes = [n * s for n, s in zip(lengths, strides, strict=True)]
    if dims.estimate(width) >= FEW_CHANNELS:  # Whole pixels move, and stay as the next convolution wants them.
        y = reshape(g, transpose(g, y, 0, *spatial, 1, 2 + count), [x.shape[0], *sizes, groups * width])
        y = move_axis(g, y, -1, 1)
    else:
        y = reshape(g, transpose(g, y, 0, 1, 2 + count, *spatial), [x.shape[0], groups * width, *sizes])
    if not only_crops:
        ends = [-end - extra for end, extra in zip(found.pads_end, spare, strict=True)]
        y = g.Pad(y, [0, 0, *(-begin for begin in found.pads_begin), 0, 0, *ends])
        return y if bias is None else y + reshape(g, bias, [groups * width] + [1] * count)
    for axis, (begin, length) in enumerate(zip(found.pads_begin, found.output, strict=True), 2):
        y = section(g, y, axis, begin, begin + length)
    return y


def _separate_phases(g: Builder, x: Value, weight: Value, bias: Value | None, found: Window) -> Value:
    """A Conv for each phase, without the zeros that fill up the taps of the later ones."""
    taps = weight.shape[2:]
    width = weight.shape[0] // math.prod(found.strides)
    ends = [(n - 1) * dilation for n, dilation in zip(taps, found.dilations, strict=True)]
    results = []
    for number, phase in enumerate(itertools.product(*map(range, found.strides))):
        own = section(g, weight, 0, number * width, (number + 1) * width)
        begins = []
        for axis, (offset, size, stride) in enumerate(zip(phase, found.kernel, found.strides, strict=True)):
            real = -(-(size - offset) // stride)
            own = section(g, own, 2 + axis, taps[axis] - real, taps[axis])
            begins.append((real - 1) * found.dilations[axis])
        own_bias = bias and section(g, bias, 0, 0, width)
        results.append(g.Conv(x, own, own_bias, pads=begins + ends, dilations=found.dilations))
    return g.Concat(*results, axis=1)


@optional("Conv")
def pad_few_channels(g: Builder, node: Node) -> Value | None:
    """With the padding stored, a row of taps is one run of memory, which makes up for the few channels."""
    x, weight = node.operands[:2]
    if not can_lower(node) or node.attributes["group"] != 1 or weight.shape[-1] == 1:
        return None
    found = window(g.check, x.shape[2:], weight.shape[2:], **node.attributes)
    is_few = dims.is_nonnegative(FEW_CHANNELS - 1 - weight.shape[1])
    if not is_few or found.dilations[-1] != 1 or (found.pads_begin[-1], found.pads_end[-1]) == (0, 0):
        return None
    padded = g.Pad(x, [0, 0, *found.pads_begin, 0, 0, *found.pads_end])
    return g.Conv(padded, *node.inputs[1:], **node.attributes | {"pads": None, "auto_pad": "NOTSET"})


@optional("Gather")
def gather_as_view(g: Builder, node: Node) -> Value | None:
    """One fixed position is a slice, which takes no kernel of its own."""
    x, index = node.operands
    position = index.scalar() if index.size == 1 else None
    if position is None or x.is_known or not can_lower(node):
        return None
    axis = node.attributes["axis"] % x.rank
    if not dims.is_nonnegative(x.shape[axis] - max(position + 1, -position)):
        return None
    start = position if position >= 0 else x.shape[axis] + position
    return reshape(g, section(g, x, axis, start, start + 1), node.output.shape)


@optional("Transpose")
def swap_factors(g: Builder, node: Node) -> Value | None:
    """Transpose(a @ b) -> Transpose(b) @ Transpose(a), for an output, which would be written across its rows"""
    product = private_producer(node.operands[0], "MatMul")
    if product is None or not node.output.is_output or any(x.rank != 2 or x.is_known for x in product.operands):
        return None
    return g.Transpose(product.operands[1]) @ g.Transpose(product.operands[0])


@optional("Reshape")
def reshape_before_product(g: Builder, node: Node) -> Value | None:
    """Exporters flatten rows for Gemm and restore them after. Without that, what follows fuses with the product."""
    x = node.operands[0]
    shape = node.output.shape
    if len(shape) < 2 or x.rank < 2 or x.shape[-1] != shape[-1] or not dims.is_nonnegative(shape[-1] - 1):
        return None
    chain: list[Node] = []
    while x.only_user is not None and x.producer is not None and len(chain) < _MAX_CHAIN:
        chain.append(x.producer)
        if x.producer.op == "MatMul":
            a, b = x.producer.operands
            if b.rank != 2:
                return None
            y = reshape(g, a, (*shape[:-1], a.shape[-1])) @ b
            for link in reversed(chain[:-1]):
                y = g.add(link.op, [y if v is x else v for v in link.inputs], link.attributes, 1)[0]
                x = link.output
            return y
        wide = {operand for operand in chain[-1].operands if operand.rank > 1}
        if not OPERATORS[chain[-1].op].elementwise or [operand.shape for operand in wide] != [x.shape]:
            return None
        x = wide.pop()
    return None
