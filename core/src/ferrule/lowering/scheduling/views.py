"""Operators that compute nothing. Their results are other views of the same memory wherever that is possible."""

from __future__ import annotations

from collections.abc import Callable

from ferrule.graph import Node, Table, dims
from ferrule.graph.dims import estimate
from ferrule.lowering.ir.memory import View
from ferrule.lowering.scheduling.schedule import Schedule
from ferrule.ops.shape import OPTIMIZATION_BARRIER, slice_ranges
from ferrule.passes.matching import permutation

view_rule: Table[Callable[[Schedule, Node], View]] = Table()
_LONGEST_STEP = 2**40  # A step past the end reads one element, and would overflow a stride.


@view_rule("Reshape")
def reshape(schedule: Schedule, node: Node) -> View:
    x = schedule.view(node.operands[0])
    shape = node.output.shape
    if (alias := x.reshape(shape)) is not None:
        return alias
    whole = schedule.destination(node.output)
    if (target := whole.reshape(x.shape)) is not None:
        schedule.copy(x, target, node)
        return whole
    dense = schedule.arranged(x, node)
    return View(dense.buffer, shape, dims.strides(shape), dense.offset)


@view_rule(OPTIMIZATION_BARRIER)
def barrier(schedule: Schedule, node: Node) -> View:
    return schedule.view(node.operands[0])


@view_rule("Transpose")
def transpose(schedule: Schedule, node: Node) -> View:
    return schedule.view(node.operands[0]).transpose(permutation(node))


@view_rule("Expand")
def expand(schedule: Schedule, node: Node) -> View:
    return schedule.view(node.operands[0]).expand(node.output.shape)


@view_rule("Slice")
def slice_(schedule: Schedule, node: Node) -> View:
    x, starts, ends = node.operands[:3]
    view = schedule.view(x)
    for axis, (first, step, _) in enumerate(slice_ranges(schedule.check(node), x, starts, ends, *node.inputs[3:])):
        view = view.slice(axis, first, node.output.shape[axis], step if abs(step) < _LONGEST_STEP else 0)
    return view


@view_rule("Concat")
def concat(schedule: Schedule, node: Node) -> View:
    order = schedule.view(max(node.operands, key=lambda x: estimate(x.size))).order
    for x, piece in zip(node.operands, schedule.pieces(node, order), strict=True):
        schedule.copy(schedule.view(x), piece, node)
    return schedule.destination(node.output)
