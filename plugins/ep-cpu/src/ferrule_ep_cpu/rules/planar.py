"""Convolution with vectors along the rows of an image, for groups whose few channels would not fill them."""

from __future__ import annotations

import itertools
import math

from ferrule.graph import dims
from ferrule.lowering import Group, Schedule, View, by_cost, maths, reduced_count, window_of
from ferrule_ep_cpu.rules.padding import with_zeros

_SUMS = 4  # Computed together, so that they share loads and hide each other's latency.
_MIN_ROW = 16
_MAX_WIDTH = 4  # Output channels in a group. With more, a matrix kernel is as fast.
# Each is written out for every sum.
_MAX_TERMS = 64
_MAX_EPILOGUE = 24  # Nodes.


def lower_planar(schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`."""
    node = group.heavy
    result = group.root.output
    if node is None or node.op != "Conv" or len(group.nodes) > _MAX_EPILOGUE:
        return None
    x, weight = node.operands[:2]
    bias = node.input(2)
    body = schedule.body(group.nodes)
    found = window_of(body, node)
    groups = node.attributes["group"]
    width, depth = (body.check(node).concrete(n) for n in (weight.shape[0] // groups, weight.shape[1]))
    source = schedule.view(x)
    if groups == 1 or width > _MAX_WIDTH or not 1 < depth * math.prod(found.kernel) <= _MAX_TERMS:
        return None
    if found.strides[-1] != 1 or dims.estimate(result.shape[-1]) < _MIN_ROW:
        return None
    if width == depth == 1 and source.strides[-1] != 1:  # Depthwise convolution is as fast in the layout that it has.
        return None

    # What the channels of a group leave of the sums goes to neighbouring rows.
    has_rows = result.rank > 3 and dims.estimate(result.shape[-2]) >= _SUMS
    rows = _SUMS // width if has_rows else 1
    extents = list(found.output)
    sizes = [a + size + b for a, size, b in zip(found.pads_begin, x.shape[2:], found.pads_end, strict=True)]
    is_ragged = rows > 1 and extents[-2] % rows != 0
    if rows > 1:
        extents[-2] = dims.ceildiv(extents[-2], rows)
    if is_ragged:
        sizes[-2] += (rows - 1) * found.strides[-2]
    order = range(result.rank)
    if tuple(sizes) != x.shape[2:] or source.strides[-1] != 1:
        source = with_zeros(schedule, node, source, found.pads_begin, sizes, order)
    target = schedule.workplace(result, order)
    loops, (image, which, *position) = body.loops((result.shape[0], groups, *extents))
    # Down each column of taps, so that the rows are soon done with the loads that they share.
    taps = sorted(itertools.product(*map(range, found.kernel)), key=lambda tap: tap[-1])
    stores = []
    # A row past the edge lands on the edge, where the right one overwrites it later.
    for row, member in itertools.product(reversed(range(rows)), range(width)):
        channel = which * width + member
        output = list(position)
        if rows > 1:
            output[-2] = position[-2] * rows + row
        total = None if bias is None else body.at(bias, (channel,))
        for k, tap in itertools.product(range(depth), taps):
            place = (o * s + t * d for o, s, t, d in zip(output, found.strides, tap, found.dilations, strict=True))
            element = body.load(source, (image, which * depth + k, *place))
            factor = body.at(weight, (channel, k, *tap))
            total = element * factor if total is None else maths.fma(element, factor, total)
        assert total is not None
        if is_ragged:
            output[-2] = dims.minimum(output[-2], found.output[-2] - 1)
        index = (image, channel, *output)
        stores.append(body.store(target, index, body.given(node.output, total, result, index)))
    schedule.add_nest(body, loops, stores, by_cost(group)).flops = 2 * result.size * reduced_count(node)
    return target
