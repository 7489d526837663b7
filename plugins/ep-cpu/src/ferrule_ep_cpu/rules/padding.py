"""Steps that store a tensor with a border."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ferrule.graph import Dim, Node, dims
from ferrule.lowering import Group, Schedule, View, by_cost, scalars
from ferrule.ops import pad_amounts, with_size

_MIN_ROW = 16


def with_zeros(
    schedule: Schedule, node: Node, source: View, fronts: Sequence[Dim], sizes: Sequence[Dim], order: Sequence[int]
) -> View:
    """A copy in `order` whose spatial axes have `sizes`, in which `source` starts at `fronts`. It must fit."""
    whole = View.new(source.dtype, (*source.shape[:2], *sizes), order)
    inner = whole
    for axis, front in enumerate(fronts, 2):
        end = front + source.shape[axis]
        for border in (inner.slice(axis, 0, front), inner.slice(axis, end, whole.shape[axis] - end)):
            if border.shape[axis] != 0:
                body = schedule.body()
                loops, index = body.loops(border.shape, order)
                schedule.add_nest(body, loops, [body.store(border, index, scalars.const(0, source.dtype))], [node])
        inner = inner.slice(axis, front, source.shape[axis])
    schedule.copy(source, inner, node)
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
