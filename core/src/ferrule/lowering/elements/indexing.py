"""The elements of operators that read their input somewhere else: gathers, padding and ranges."""

from __future__ import annotations

from ferrule.graph import Dim, DType, Node, dims
from ferrule.lowering.elements.body import Body, Index, element_rule
from ferrule.lowering.ir.scalars import Scalar, select
from ferrule.ops.shape import pad_amounts


@element_rule("Gather")
def gather(body: Body, node: Node, index: Index) -> Scalar:
    x, indices = node.operands
    axis = node.attributes["axis"] % x.rank
    chosen = body.position(node, body.at(indices, index[axis : axis + indices.rank]), x.shape[axis])
    return after_checks(body, body.at(x, (*index[:axis], chosen, *index[axis + indices.rank :])), [chosen])


@element_rule("GatherElements")
def gather_elements(body: Body, node: Node, index: Index) -> Scalar:
    x, indices = node.operands
    axis = node.attributes["axis"] % x.rank
    chosen = body.position(node, body.at(indices, index), x.shape[axis])
    return after_checks(body, body.at(x, (*index[:axis], chosen, *index[axis + 1 :])), [chosen])


def index_tuple(body: Body, node: Node, outer: Index, first_axis: int) -> list[Dim]:
    """The checked positions that GatherND or ScatterND reads from its indices at `outer`."""
    x, indices = node.operands[:2]
    depth = body.check(node).concrete(indices.shape[-1])
    return [body.position(node, body.at(indices, (*outer, i)), x.shape[first_axis + i]) for i in range(depth)]


@element_rule("GatherND")
def gather_nd(body: Body, node: Node, index: Index) -> Scalar:
    x, indices = node.operands
    batch = node.attributes["batch_dims"]
    outer = indices.rank - 1
    chosen = index_tuple(body, node, index[:outer], batch)
    return after_checks(body, body.at(x, (*index[:batch], *chosen, *index[outer:])), chosen)


def after_checks(body: Body, element: Scalar, positions: list[Dim], address: Scalar | None = None) -> Scalar:
    """An axis of size 1, or a broadcast one, drops its position from the address. It must still be checked."""
    address = element.args[0] if address is None and element.op == "load" else address
    for position in positions:
        if address is None or dims.as_symbol(position) not in address.detail[1]:
            element = select(body.index(position) >= 0, element, element)
    return element


@element_rule("Range")
def range_(body: Body, node: Node, index: Index) -> Scalar:
    start, _, delta = (body.at(x, (0,) * x.rank) for x in node.operands)
    return start + body.index(index[0]).cast(node.output.dtype) * delta


@element_rule("Pad")
def pad(body: Body, node: Node, index: Index) -> Scalar:
    x = node.operands[0]
    mode = node.attributes["mode"]
    fill = node.input(2)
    amounts = pad_amounts(body.check(node), x, node.operands[1], node.input(3))
    source = []
    bounds = []
    for position, size, (before, after) in zip(index, x.shape, amounts, strict=True):
        if dims.is_nonnegative(-before) and dims.is_nonnegative(-after):
            source.append(position - before)
        elif mode == "constant":
            source.append(position - before)
            bounds.append((position - before, size))
        else:
            cropped = dims.maximum(-before, 0)
            kept = size - cropped + dims.minimum(after, 0)
            source.append(cropped + _fold(position - dims.maximum(before, 0), kept, mode))
    mask = body.inside(bounds)
    element = body.load(body.view(x), source, mask)
    if mask is None or fill is None:
        return element
    filler = body.at(fill, (0,) * fill.rank)
    is_zero = filler.op == "const" and repr(filler.detail) in ("0", "0.0") and x.dtype is not DType.BOOL
    return element if is_zero else select(mask, element, filler)


def _fold(position: Dim, size: Dim, mode: str) -> Dim:
    if mode == "edge":
        return dims.minimum(dims.maximum(position, 0), size - 1)
    period = dims.maximum(size if mode == "wrap" else 2 * size - 2, 1)
    phase = position % period
    return phase if mode == "wrap" else dims.minimum(phase, period - phase)
