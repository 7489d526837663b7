"""Softmax and normalisation along an axis that is not the innermost in memory, as after a convolution.

Each statistic is a step of its own, which reads neighbouring rows side by side, and the result keeps the layout.
"""

from __future__ import annotations

from ferrule.graph import dims
from ferrule.lowering import ROW_OPERATORS, Group, Schedule, View, by_cost, layout_of, scalars

_MIN_NEIGHBOURS = 8


def lower_strided_rows(schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`."""
    node = group.heavy
    result = group.root.output
    if node is None or node.op not in ROW_OPERATORS or result.shape[-1] == 1:
        return None
    body = schedule.body(group.nodes)
    order = layout_of(body, node.operands[0])
    innermost = next(axis for axis in reversed(order) if result.shape[axis] != 1)
    if innermost == result.rank - 1 or dims.estimate(result.shape[innermost]) < _MIN_NEIGHBOURS:
        return None
    target = schedule.destination(result, order)
    if target.strides[innermost] != 1:
        return None
    loops, index = body.loops(result.shape, order)
    element = body.at(result, index)
    rows = (*result.shape[:-1], 1)
    across = tuple(loop for loop in loops if loop[0] not in body.index(index[-1]).free)
    while (statistic := next((x for x in scalars.walk([element]) if x.op == "reduce"), None)) is not None:
        stored = View.new(statistic.dtype, rows, order)
        schedule.add_nest(body, across, [body.store(stored, index, statistic)], [node])
        element = scalars.replace(element, statistic, body.load(stored, index))
    schedule.add_nest(body, loops, [body.store(target, index, element)], by_cost(group))
    return target
