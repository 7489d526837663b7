"""Steps that store a tensor with a border."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ferrule.graph import Dim, Node, Value, dims
from ferrule.lowering import COMPUTED, NARROW_CONV, Group, Schedule, View, by_cost, channels_last, scalars
from ferrule.ops import pad_amounts, with_size

_MIN_ROW = 16


def with_zeros(
    schedule: Schedule, node: Node, source: View, fronts: Sequence[Dim], sizes: Sequence[Dim], order: Sequence[int]
) -> View:
    """A copy in `order` whose spatial axes have `sizes`, in which `source` starts at `fronts`. It must fit."""
    whole = View.new(source.dtype, (*source.shape[:2], *sizes), order)
    schedule.copy(source, _fill_border(schedule, node, whole, (0, 0, *fronts), source.shape, None), node)
    return whole


def _fill_border(
    schedule: Schedule, node: Node, whole: View, fronts: Sequence[Dim], sizes: Sequence[Dim], fill: Value | None
) -> View:
    """Returns the part inside it."""
    inner = whole
    for axis, (front, size) in enumerate(zip(fronts, sizes, strict=True)):
        end = front + size
        for border in (inner.slice(axis, 0, front), inner.slice(axis, end, whole.shape[axis] - end)):
            if border.shape[axis] != 0:
                body = schedule.body()
                loops, index = body.loops(border.shape, whole.order)
                element = scalars.const(0, whole.dtype) if fill is None else body.at(fill, (0,) * fill.rank)
                schedule.add_nest(body, loops, [body.store(border, index, element)], [node])
        inner = inner.slice(axis, front, size)
    return inner


def lower_constant_pad(schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`. The border and the inside apart need no masks, which bytes lack, and one copy also turns it."""
    node = group.root
    if node.op != "Pad" or node.attributes["mode"] != "constant" or node.output.dtype not in COMPUTED:
        return None
    x = node.operands[0]
    source = schedule.view(x)
    user = node.output.only_user
    is_convolved = user is not None and user.op in ("Conv", NARROW_CONV) and user.attributes["group"] == 1
    order = channels_last(x.rank) if is_convolved else source.order
    amounts = pad_amounts(schedule.check(node), x, node.operands[1], node.input(3))
    if not x.rank or not all(dims.is_nonnegative(amount) for pair in amounts for amount in pair):
        return None
    masks_bytes = x.dtype.itemsize < 4 and amounts[order[-1]] != (0, 0)
    if order == source.order and not masks_bytes:
        return None
    whole = schedule.destination(node.output, order)
    inside = _fill_border(schedule, node, whole, [front for front, _ in amounts], x.shape, node.input(2))
    schedule.copy(source, inside, node)
    return whole


def lower_folded_pad(schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`. Where a border repeats the input, only the ends of a row need an address for each element."""
    node = group.root
    if node.op != "Pad" or node.attributes["mode"] == "constant":
        return None
    x = node.operands[0]
    source = schedule.view(x)
    axis = next((axis for axis in reversed(source.order) if x.shape[axis] != 1), None)
    if axis is None or dims.estimate(x.shape[axis]) < _MIN_ROW:
        return None
    front, back = pad_amounts(schedule.check(node), x, node.operands[1], node.input(3))[axis]
    if (front, back) == (0, 0) or not (dims.is_nonnegative(front) and dims.is_nonnegative(back)):
        return None
    target = schedule.destination(node.output, source.order)

    body = schedule.body(group.nodes)
    loops, index = body.loops(with_size(target.shape, axis, x.shape[axis]), target.order)
    # The offset walks along the row, and a stride of 0 drops the rule's own position on it.
    walking = replace(source.slice(axis, index[axis], 1), shape=x.shape)
    body.view = lambda value: walking if value is x else schedule.view(value)
    index = with_size(index, axis, front + index[axis])
    schedule.add_nest(body, loops, [body.store(target, index, body.at(node.output, index))], by_cost(group))

    for start, length in ((0, front), (front + x.shape[axis], back)):
        if length != 0:
            body = schedule.body(group.nodes)
            loops, index = body.loops(with_size(target.shape, axis, length), target.order)
            index = with_size(index, axis, start + index[axis])
            schedule.add_nest(body, loops, [body.store(target, index, body.at(node.output, index))], by_cost(group))
    return target
