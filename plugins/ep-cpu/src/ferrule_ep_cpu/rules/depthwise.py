"""Depthwise convolution a few neighbouring outputs at a time, which share their weights and most of their inputs."""

from __future__ import annotations

import itertools
import math

from ferrule.graph import DType, dims
from ferrule.lowering import (
    Group,
    Schedule,
    View,
    by_cost,
    channels_last,
    maths,
    reduced_count,
    window_of,
    window_source,
)

_OUTPUTS = 4
_MIN_CHANNELS = 8
# Each is written out for every output.
_MAX_TAPS = 49
_MAX_EPILOGUE = 24  # Nodes.


def lower_depthwise(schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`."""
    node = group.heavy
    result = group.root.output
    if node is None or node.op != "Conv" or result.dtype is not DType.FLOAT or len(group.nodes) > _MAX_EPILOGUE:
        return None
    x, weight = node.operands[:2]
    bias = node.input(2)
    body = schedule.body(group.nodes)
    channels = node.attributes["group"]
    found = window_of(body, node)
    is_depthwise = weight.shape[:2] == (channels, 1) and channels >= _MIN_CHANNELS
    if not is_depthwise or not 1 < math.prod(found.kernel) <= _MAX_TAPS or dims.estimate(result.shape[-1]) < _OUTPUTS:
        return None
    order = channels_last(result.rank)
    width = result.shape[-1]
    source = schedule.arranged(schedule.view(x), node, order)
    taps_first = schedule.arranged(schedule.view(weight), node, (*range(2, result.rank), 1, 0))
    target = schedule.workplace(result, order)
    extents = (result.shape[0], *result.shape[2:-1], dims.ceildiv(width, _OUTPUTS), channels)
    loops, (image, *outer, block, channel) = body.loops(extents)
    is_ragged = width % _OUTPUTS != 0
    stores = []
    # An output past the edge lands on the edge, where the right one overwrites it later.
    for column in (block * _OUTPUTS + n for n in reversed(range(_OUTPUTS))):
        total = None if bias is None else body.at(bias, (channel,))
        for tap in itertools.product(*map(range, found.kernel)):
            place, bounds = window_source(found, x.shape[2:], (*outer, column), tap, may_overhang=is_ragged)
            element = body.load(source, (image, channel, *place), body.inside(bounds))
            factor = body.load(taps_first, (channel, 0, *tap))
            total = element * factor if total is None else maths.fma(element, factor, total)
        assert total is not None
        index = (image, channel, *outer, dims.minimum(column, width - 1) if is_ragged else column)
        stores.append(body.store(target, index, body.given(node.output, total, result, index)))
    schedule.add_nest(body, loops, stores, by_cost(group)).flops = 2 * result.size * reduced_count(node)
    return target
