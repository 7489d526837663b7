"""Regions, and the nodes that read sizes, as statements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from ferrule.graph import Dim, Graph, Node, Value, dims
from ferrule.lowering.ir.memory import LogicalBuffer, View
from ferrule.lowering.scheduling.schedule import Guards, Schedule
from ferrule.module import Alloc, Block, If, Let, ReadSize, While

LowerNodes: TypeAlias = Callable[[Schedule, Sequence[View | None]], None]


def read_size(schedule: Schedule, node: Node) -> list[View]:
    source = schedule.dense(schedule.view(node.operands[0]), node)
    schedule.block.append(ReadSize(node.attributes["symbols"], source))
    schedule.block.append(Guards(schedule.graph, node.attributes["epoch"]))
    return []


def read_shape(schedule: Schedule, node: Node) -> list[View]:
    (x,) = node.operands
    for symbol, axis in zip(node.attributes["symbols"], node.attributes["axes"], strict=True):
        schedule.block.append(Let(symbol, x.shape[axis]))
    schedule.block.append(Guards(schedule.graph, node.attributes["epoch"]))
    if x in schedule.objects:
        schedule.objects[node.output] = schedule.objects[x]
    view = schedule.view(x)
    names = {dims.as_symbol(old): new for old, new in zip(x.shape, node.output.shape, strict=True) if old != new}
    strides = tuple(dims.substitute(stride, names) for stride in view.strides)
    return [View(view.buffer, node.output.shape, strides, view.offset)]


def branches(schedule: Schedule, node: Node, lower_nodes: LowerNodes) -> list[View]:
    condition = _number(schedule, node.operands[0], node)
    results = [View.new(y.dtype, y.shape) for y in node.outputs]
    blocks = []
    for region in node.regions:
        inner = _enter(schedule, region, node.operands[1:])
        targets = [View.new(y.dtype, y.shape) for y in region.outputs]
        for target, result in zip(targets, results, strict=True):
            schedule.shared.numbers[target.buffer] = schedule.shared.number(result.buffer)
        lower_nodes(inner, targets)
        for outer, y in zip(node.outputs, region.outputs, strict=True):
            inner.block += _revealed(schedule.graph, outer.shape, y.shape)
        blocks.append(_block(inner))
    schedule.block.append(If(condition, (blocks[0], blocks[1])))
    return results


def loop(schedule: Schedule, node: Node, lower_nodes: LowerNodes) -> list[View]:
    (region,) = node.regions
    number = schedule.shared.number
    count = node.attributes["carried"]
    counter = node.attributes["counter"]
    turn = dims.of_atom(counter)
    operands = [x for x in node.inputs[2:] if x is not None]
    limit, start = (None if x is None else _number(schedule, x, node) for x in (node.input(0), node.input(1)))
    arguments = [View.new(x.dtype, x.shape) for x in operands[:count]]
    for x, argument in zip(operands, arguments, strict=False):
        schedule.copy(schedule.view(x), argument, node)
    following = region.outputs[1 : 1 + count]
    items = region.outputs[1 + count :]
    stacks = [LogicalBuffer(item.dtype, 0) for item in items]
    schedule.block += [Alloc(number(stack), 0) for stack in stacks]

    inner = _enter(schedule, region, operands[count:])
    for x, argument in zip(region.inputs, arguments, strict=False):
        inner.views[x] = View.dense(argument.buffer, x.shape)
    results = [View.new(y.dtype, y.shape) for y in following]
    places = []
    for item, stack in zip(items, stacks, strict=True):
        inner.block.append(Alloc(number(stack), (turn + 1) * item.size * item.dtype.itemsize, grows=True))
        places.append(View(stack, item.shape, dims.strides(item.shape), turn * item.size))
    lower_nodes(inner, [None, *results, *places])

    goes_on, condition = region.constraints.fresh(epoch=region.constraints.entry)
    sizes = [(counter, 0, turn + 1), (goes_on, 1 if start is None else start, _number(inner, region.outputs[0], node))]
    sizes += [
        (symbol, operands[n].shape[axis], following[n].shape[axis]) for symbol, n, axis in node.attributes["sizes"]
    ]
    pairs = tuple((number(a.buffer), number(b.buffer)) for a, b in zip(arguments, results, strict=True))
    remaining = condition if limit is None else dims.minimum(condition, limit - turn)
    schedule.block.append(While(tuple(sizes), pairs, remaining, _block(inner)))
    for symbol, n, axis in node.attributes["sizes"]:
        schedule.block += _revealed(schedule.graph, [node.outputs[n].shape[axis]], [dims.of_atom(symbol)])
    if items:
        schedule.block += _revealed(schedule.graph, node.outputs[count].shape[:1], [turn])
    buffers = [*(argument.buffer for argument in arguments), *stacks]
    return [View.dense(buffer, y.shape) for buffer, y in zip(buffers, node.outputs, strict=True)]


def _enter(schedule: Schedule, region: Graph, captured: Sequence[Value]) -> Schedule:
    inner = Schedule(region, schedule.shared)
    inner.block.append(Guards(region, region.constraints.entry))
    for x, outer in zip(region.inputs[len(region.inputs) - len(captured) :], captured, strict=True):
        if outer in schedule.objects:
            inner.objects[x] = schedule.objects[outer]
        if outer in schedule.views or outer.is_known:
            view = schedule.view(outer)
            inner.views[x] = View(view.buffer, x.shape, view.strides, view.offset)
    return inner


def _number(schedule: Schedule, value: Value, node: Node) -> Dim:
    """The one element of an integer or boolean tensor."""
    if (contents := schedule.check(node).contents(value)) is not None:
        return contents.flat[0]
    symbol, number = schedule.graph.constraints.fresh(signed=value.dtype.is_integer)
    schedule.read_size(symbol, schedule.view(value), node)
    return number


def _revealed(graph: Graph, shape: Sequence[Dim], actual: Sequence[Dim]) -> list[Let]:
    symbols = map(dims.as_symbol, shape)
    return [Let(s, size) for s, size in zip(symbols, actual, strict=True) if s and s in graph.constraints.unknown]


def _block(schedule: Schedule) -> Block:
    return cast(Block, tuple(schedule.block))
