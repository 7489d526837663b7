"""A Range of floats whose length only data tells. Like the NumPy kernel, it computes in float64."""

from __future__ import annotations

import math

from ferrule.graph import Dim, DType, Node, dims
from ferrule.lowering import COMPUTED, MOST_ELEMENTS, Body, Scalar, Schedule, View, can_lower, scalars


def takes_range(node: Node) -> bool:
    return node.output.dtype in COMPUTED and not can_lower(node)


def _operands(body: Body, node: Node) -> list[Scalar]:
    elements = (body.at(x, (0,) * x.rank) for x in node.operands)
    return [x.cast(DType.DOUBLE) if x.dtype.is_float else x for x in elements]


def _read_length(schedule: Schedule, node: Node, length: Dim) -> None:
    body = schedule.body()
    start, limit, delta = _operands(body, node)
    distance = limit - start
    is_finite = abs(distance / delta) < math.inf
    bits = body.checked(node, "range", distance.bitcast(DType.INT64), is_finite, delta.bitcast(DType.INT64))
    steps = scalars.apply("ceil", bits.bitcast(DType.DOUBLE) / delta)
    steps = scalars.select(steps > 0, steps, 0)
    bits = body.checked(node, "length", steps.bitcast(DType.INT64), steps <= MOST_ELEMENTS["Range"])
    found = View.new(DType.INT64, ())
    schedule.add_nest(body, (), [body.store(found, (), bits.bitcast(DType.DOUBLE).cast(DType.INT64))], [node])
    schedule.read_size(length, found, node)


def lower_range(schedule: Schedule, node: Node) -> list[View]:
    (length,) = node.output.shape
    if dims.as_symbol(length) in schedule.graph.constraints.unknown:
        _read_length(schedule, node, length)
    target = schedule.destination(node.output)
    body = schedule.body()
    start, _, delta = _operands(body, node)
    loops, index = body.loops([length])
    element = start + body.index(index[0]).cast(start.dtype) * delta
    schedule.add_nest(body, loops, [body.store(target, index, element.cast(target.dtype))], [node])
    return [target]
