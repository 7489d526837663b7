"""Turns groups into loop nests."""

from __future__ import annotations

from ferrule.graph import DType, Node, Table, dims
from ferrule.lowering.elements.body import Body
from ferrule.lowering.elements.indexing import after_checks, index_tuple
from ferrule.lowering.elements.reductions import ROW_OPERATORS, layout_of, reduced_count
from ferrule.lowering.ir.kernels import Store
from ferrule.lowering.ir.memory import View
from ferrule.lowering.ir.scalars import apply, select
from ferrule.lowering.scheduling.groups import Group
from ferrule.lowering.scheduling.schedule import NodeRule, Schedule

node_rule: Table[NodeRule] = Table()

_SCATTER_COMBINERS = {"add": ("add", "or"), "mul": ("mul", "and"), "max": ("max", "or"), "min": ("min", "and")}


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def by_cost(group: Group) -> list[Node]:
    first = group.heavy or group.root
    return [first, *(node for node in reversed(group.nodes) if node is not first)]


def lower_nest(schedule: Schedule, group: Group) -> View:
    result = group.root.output
    heavy = group.heavy
    body = schedule.body(group.nodes)
    if heavy is not None and heavy.op == "Conv":
        order = channels_last(result.rank)
        arranged = {x: schedule.arranged(schedule.view(x), heavy, order) for x in heavy.operands[:1]}
        # Output channels lie side by side, as they do in the result.
        weight = heavy.operands[1]
        taps_first = (*range(2, result.rank), *((1, 0) if weight.shape[1] == 1 else (0, 1)))
        arranged[weight] = schedule.arranged(schedule.view(weight), heavy, taps_first)
        body.view = lambda value: arranged.get(value) or schedule.view(value)
    else:
        order = _natural_order(body, group)
    is_by_row = heavy is not None and heavy.op in ROW_OPERATORS
    target = schedule.destination(result, _last_innermost(order) if is_by_row else order)
    loops, index = body.loops(result.shape, _last_innermost(target.order) if is_by_row else target.order)
    step = schedule.add_nest(body, loops, [body.store(target, index, body.at(result, index))], by_cost(group))
    if heavy is not None and heavy.op in ("Conv", "MatMul"):
        step.flops = 2 * result.size * reduced_count(heavy)
    return target


def _last_innermost(order: tuple[int, ...]) -> tuple[int, ...]:
    """A row's statistics are computed once only if the row is the innermost loop."""
    return (*(axis for axis in order if axis != len(order) - 1), len(order) - 1)


def _natural_order(body: Body, group: Group) -> tuple[int, ...]:
    """The layout of the operand that has most to say about it."""
    result = group.root.output
    candidates = [x for node in reversed(group.nodes) for x in node.operands if x.rank == result.rank]
    if group.heavy is not None and group.heavy.operands[0].rank == result.rank:
        return layout_of(body, group.heavy.operands[0])
    stored = [body.view(x) for x in candidates if x.producer not in group.nodes]
    if not stored:
        return tuple(range(result.rank))
    best = max(stored, key=lambda view: sum(stride != 0 for stride in view.strides))
    moving = sum(stride != 0 for stride in best.strides)
    return best.order if moving == sum(size != 1 for size in result.shape) else tuple(range(result.rank))


@node_rule("ScatterElements", "ScatterND")
def scatter(schedule: Schedule, node: Node) -> list[View]:
    x, indices, updates = node.operands
    target = schedule.destination(node.output, schedule.view(x).order)
    schedule.copy(schedule.view(x), target, node)
    body = schedule.body()
    is_nd = node.op == "ScatterND"
    # Updates that may meet at one element are applied in order.
    meeting = range(indices.rank - 1) if is_nd else [node.attributes["axis"] % x.rank]
    ordered, first = body.loops([size if a in meeting else 1 for a, size in enumerate(updates.shape)])
    order = target.order
    if is_nd:  # The updates end in the axes that the indices leave whole.
        depth = x.rank - (updates.rank - len(meeting))
        order = (*meeting, *(axis - depth + len(meeting) for axis in order if axis >= depth))
    loops, second = body.loops([1 if a in meeting else size for a, size in enumerate(updates.shape)], order)
    index = tuple(a + b for a, b in zip(first, second, strict=True))
    if is_nd:
        chosen = index_tuple(body, node, index[: len(meeting)], 0)
        where = (*chosen, *index[len(meeting) :])
    else:
        chosen = [body.position(node, body.at(indices, index), x.shape[meeting[0]])]
        where = (*index[: meeting[0]], *chosen, *index[meeting[0] + 1 :])
    source = schedule.view(updates)
    inner = next((axis for axis in reversed(order) if updates.shape[axis] != 1), None)
    if inner is not None and inner not in meeting and source.strides[inner] not in (0, 1, -1):
        # A copy turns them in blocks. The ordered loops would fetch each cache line once for every element in it.
        source = schedule.arranged(source, node, order)
    value = body.load(source, index)
    if (combiners := _SCATTER_COMBINERS.get(node.attributes["reduction"])) is not None:
        value = apply(combiners[x.dtype is DType.BOOL], body.load(target, where, op="reload"), value)
    store = body.store(target, where, value)
    store = Store(store.slot, store.address, after_checks(body, value, chosen, store.address))
    schedule.add_nest(body, loops, [store], [node], ordered)
    return [target]


@node_rule("CumSum", "CumProd")
def running_total(schedule: Schedule, node: Node) -> list[View]:
    x = node.operands[0]
    axis = schedule.check(node).ints(node.operands[1])[0] % x.rank
    source = schedule.view(x)
    whole = target = schedule.destination(node.output, source.order)
    if node.attributes["reverse"]:
        source, target = (view.slice(axis, x.shape[axis] - 1, x.shape[axis], -1) for view in (source, target))
    body = schedule.body()
    ordered, position = body.loop(x.shape[axis])
    loops, outer = body.loops([1 if a == axis else size for a, size in enumerate(x.shape)], target.order)
    index, previous = ((*outer[:axis], at, *outer[axis + 1 :]) for at in (position, position - 1))
    has_previous = body.index(position) > 0
    before = body.load(target, previous, has_previous, op="reload")
    op = "add" if node.op == "CumSum" else "mul"
    if node.attributes["exclusive"]:
        total = select(has_previous, apply(op, before, body.load(source, previous, has_previous)), op == "mul")
    else:
        total = select(has_previous, apply(op, before, body.load(source, index)), body.load(source, index))
    step = schedule.add_nest(body, loops, [body.store(target, index, total)], [node], ordered)
    step.flops = dims.product(x.shape)
    return [whole]
