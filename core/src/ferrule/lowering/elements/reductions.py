"""The elements of operators that sum or compare many: reductions, row normalisations, pooling and thin products."""

from __future__ import annotations

from ferrule.graph import Dim, DType, Node, Value, dims
from ferrule.lowering.elements.body import Body, Index, element_rule
from ferrule.lowering.ir.kernels import volume
from ferrule.lowering.ir.maths import fma
from ferrule.lowering.ir.scalars import Loops, Scalar, apply, identity, reduce, select
from ferrule.lowering.operators import NARROW_CONV
from ferrule.ops.conv import Window, window
from ferrule.ops.reduce import reduced_axes

COMBINERS = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}
CONVOLUTIONS = ("Conv", NARROW_CONV)
ROW_OPERATORS = ("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization")


def stored_source(body: Body, x: Value) -> Value:
    """The value whose layout `x` follows: itself, or an operand of its own shape if it is computed in place."""
    while x.producer is not None and x.producer in body.inlined:
        alike = [operand for operand in x.producer.operands if operand.shape == x.shape]
        if not alike:
            break
        x = alike[0]
    return x


def layout_of(body: Body, x: Value) -> tuple[int, ...]:
    x = stored_source(body, x)
    return tuple(range(x.rank)) if x.producer in body.inlined else body.view(x).order


def _over_axes(body: Body, node: Node, axes: tuple[int, ...], index: Index) -> tuple[Loops, Index]:
    x = node.operands[0]
    kept = iter(index)
    loops, inner = body.loops([size if a in axes else 1 for a, size in enumerate(x.shape)], layout_of(body, x))
    outer = [next(kept) if node.attributes["keepdims"] or a not in axes else 0 for a in range(x.rank)]
    return loops, tuple(a + b for a, b in zip(outer, inner, strict=True))


@element_rule(*COMBINERS)
def reduction(body: Body, node: Node, index: Index) -> Scalar:
    x = node.operands[0]
    axes = reduced_axes(body.check(node), x, node.input(1), node.attributes["noop_with_empty_axes"])
    loops, source = _over_axes(body, node, axes, index)
    return reduce(COMBINERS[node.op], body.at(x, source), loops)


@element_rule("ArgMax", "ArgMin")
def arg_extremum(body: Body, node: Node, index: Index) -> Scalar:
    x = node.operands[0]
    axis = node.attributes["axis"] % x.rank
    loops, source = _over_axes(body, node, (axis,), index)
    best = reduce("max" if node.op == "ArgMax" else "min", body.at(x, source), loops)
    loops, source = _over_axes(body, node, (axis,), index)
    element = body.at(x, source)
    tie = "max" if node.attributes["select_last_index"] else "min"
    wins = element.equals(best) | ~element.equals(element)
    return reduce(tie, select(wins, body.index(source[axis]), identity(tie, DType.INT64)), loops)


def _row(body: Body, x: Value, index: Index) -> tuple[Scalar, Loops]:
    loops, (position,) = body.loops(x.shape[-1:])
    return body.at(x, (*index[:-1], position)), loops


@element_rule("Softmax", "LogSoftmax")
def softmax(body: Body, node: Node, index: Index) -> Scalar:
    x = node.operands[0]
    peak = reduce("max", *_row(body, x, index))
    other, loops = _row(body, x, index)
    total = reduce("add", apply("exp", other - peak), loops)
    shifted = body.at(x, index) - peak
    return apply("exp", shifted) * (1 / total) if node.op == "Softmax" else shifted - apply("log", total)


@element_rule("LayerNormalization", "RMSNormalization")
def normalization(body: Body, node: Node, index: Index) -> Scalar:
    x = node.operands[0]
    scale = node.operands[1]
    bias = node.input(2)
    count = body.index(x.shape[-1]).cast(x.dtype)
    element = body.at(x, index)
    other, loops = _row(body, x, index)
    if node.op == "LayerNormalization":
        mean = reduce("add", *_row(body, x, index)) / count
        element = element - mean
        other = other - mean
    inverse = 1 / apply("sqrt", reduce("add", other * other, loops) / count + node.attributes["epsilon"])
    if bias is None:
        return element * inverse * body.at(scale, index)
    return fma(element * inverse, body.at(scale, index), body.at(bias, index))


def window_of(body: Body, node: Node) -> Window:
    kernel = node.operands[1].shape[2:] if node.op in CONVOLUTIONS else node.attributes["kernel_shape"]
    return window(body.check(node), node.operands[0].shape[2:], kernel, **node.attributes)


def window_source(
    found: Window, sizes: Index, output: Index, taps: Index, *, may_overhang: bool = False
) -> tuple[list[Dim], list[tuple[Dim, Dim]]]:
    """Where `taps` of `output` read the input, and the (position, size) pairs that may fall in the padding."""
    source = []
    bounds = []
    for axis, size in enumerate(sizes):
        source.append(output[axis] * found.strides[axis] + taps[axis] * found.dilations[axis] - found.pads_begin[axis])
        if may_overhang or (found.pads_begin[axis], found.pads_end[axis]) != (0, 0):
            bounds.append((source[-1], size))
    return source, bounds


@element_rule("MaxPool", "AveragePool")
def pool(body: Body, node: Node, index: Index) -> Scalar:
    x = node.operands[0]
    found = window_of(body, node)
    overhangs = bool(node.attributes["ceil_mode"])
    loops, taps = body.loops(found.kernel)
    source, bounds = window_source(found, x.shape[2:], index[2:], taps, may_overhang=overhangs)
    mask = body.inside(bounds)
    element = body.load(body.view(x), (*index[:2], *source), mask)
    if node.op == "MaxPool":
        return reduce("max", element if mask is None else select(mask, element, identity("max", x.dtype)), loops)
    if node.attributes["count_include_pad"]:
        padding = zip(source, x.shape[2:], found.pads_begin, found.pads_end, strict=True)
        bounds = [(i + a, size + a + b) for i, size, a, b in padding if overhangs]
    # The taps that count form a box, so each axis is counted alone, outside the loops over the others.
    sides = [(tuple(loop for loop in loops if loop[0] in dims.symbols(bound[0])), bound) for bound in bounds]
    unbounded = tuple(loop for loop in loops if all(loop not in side for side, _ in sides))
    count = body.index(volume(unbounded)).cast(x.dtype)
    for side, bound in sides:
        inside = body.inside([bound])
        assert inside is not None
        count = count * reduce("add", inside.cast(x.dtype), side)
    return reduce("add", element, loops) / count


@element_rule("Conv")
def thin_convolution(body: Body, node: Node, index: Index) -> Scalar:
    """For one output channel in each group, which would leave a matrix kernel's vectors empty."""
    x = node.operands[0]
    weight = node.operands[1]
    bias = node.input(2)
    found = window_of(body, node)
    loops, (*taps, channel) = body.loops((*found.kernel, weight.shape[1]))
    source, bounds = window_source(found, x.shape[2:], index[2:], tuple(taps))
    element = body.load(body.view(x), (index[0], index[1] * weight.shape[1] + channel, *source), body.inside(bounds))
    total = reduce("add", element * body.at(weight, (index[1], channel, *taps)), loops)
    return total if bias is None else total + body.at(bias, index[1:2])


@element_rule("MatMul")
def thin_product(body: Body, node: Node, index: Index) -> Scalar:
    a, b = node.operands
    loops, (k,) = body.loops(a.shape[-1:])
    return reduce("add", body.at(a, (*index[:-1], k)) * body.at(b, (*index[:-2], k, index[-1])), loops)


def is_thin(node: Node) -> bool:
    """Whether a product or convolution is a loop nest rather than a `Product`."""
    if node.op == "Conv":
        return node.operands[1].shape[0] == node.attributes["group"]
    return node.op == "MatMul" and (node.output.shape[-1] == 1 or node.operands[0].shape[-1] in (0, 1))


def reduced_count(node: Node) -> Dim:
    """How many elements go into one result."""
    return dims.product(node.operands[1].shape[1:]) if node.op in CONVOLUTIONS else node.operands[0].shape[-1]
