"""Gathers that read the same positions of many planes, as GridSample does. Each position is then one run of memory."""

from __future__ import annotations

from ferrule.graph import dims
from ferrule.lowering import Group, Schedule, View, by_cost

_MIN_PLANES = 16
_MIN_READS = 2  # Of each element, on average, to pay for turning the source and the result.


def lower_plane_gathers(schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`."""
    result = group.root.output
    gathers = [node for node in group.nodes if node.op == "GatherElements"]
    if not gathers or group.heavy is not None or any(node.output.shape != result.shape for node in gathers):
        return None
    sources = dict.fromkeys(node.operands[0] for node in gathers)
    if len(gathers) * dims.estimate(result.size) < _MIN_READS * sum(dims.estimate(x.size) for x in sources):
        return None
    others = [
        schedule.view(x).expand((1,) * (result.rank - x.rank) + x.shape)
        for node in group.nodes
        for x in (node.operands[1:] if node in gathers else node.operands)
        if x.producer not in group.nodes and x.rank <= result.rank
    ]
    gathered = {node.attributes["axis"] % result.rank for node in gathers}
    planes = [
        axis
        for axis, size in enumerate(result.shape[:-1])
        if axis not in gathered and dims.estimate(size) >= _MIN_PLANES and all(x.strides[axis] == 0 for x in others)
    ]
    if not planes or result.rank - 1 not in gathered:
        return None
    order = (*(axis for axis in range(result.rank) if axis != planes[-1]), planes[-1])
    arranged = {x: schedule.arranged(schedule.view(x), gathers[0], order) for x in sources}
    body = schedule.body(group.nodes)
    body.view = lambda value: arranged.get(value) or schedule.view(value)
    target = schedule.workplace(result, order)
    loops, index = body.loops(result.shape, order)
    schedule.add_nest(body, loops, [body.store(target, index, body.at(result, index))], by_cost(group))
    return target
