"""From a prepared graph to its schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule import debug
from ferrule.graph import DType, Graph, Node, TensorType, Value, dims, le
from ferrule.graph.nodes import READ_SHAPE, READ_SIZE, TYPED_IF, TYPED_WHILE
from ferrule.lowering.elements.reductions import CONVOLUTIONS, is_thin
from ferrule.lowering.ir.kernels import Step
from ferrule.lowering.ir.memory import STORED, LogicalBuffer, View
from ferrule.lowering.operators import SOFTMAX_PRODUCT
from ferrule.lowering.scheduling import control
from ferrule.lowering.scheduling.groups import PRODUCTS, Group, form_groups
from ferrule.lowering.scheduling.nests import lower_nest, node_rule
from ferrule.lowering.scheduling.products import lower_attention, lower_convolution, lower_product
from ferrule.lowering.scheduling.schedule import Backend, NodeRule, Schedule, Shared
from ferrule.lowering.scheduling.views import view_rule
from ferrule.module import Call, Copy, Operand, Work

# These may never reach memory, so no allocation refuses a size that one kernel would take hours over.
MOST_ELEMENTS = {"Range": 2**36, "Expand": 2**40, "Pad": 2**40}


@dataclass(frozen=True)
class Lowered:
    """A provider may still replace the kernels and operands of `steps`. `assemble` then makes the module."""

    schedule: Schedule
    inputs: list[LogicalBuffer]
    outputs: list[Operand]
    given: dict[int, LogicalBuffer]  # The outputs that kernels write into the caller's memory, by position.

    @property
    def steps(self) -> list[Step]:
        return self.schedule.shared.steps

    @property
    def called(self) -> list[Node]:
        return self.schedule.shared.called


def lower(graph: Graph, backend: Backend) -> Lowered:
    """Each node must be one that `can_lower`, or that the back end has a rule for or calls."""
    schedule = Schedule(graph, Shared(backend))
    inputs = [_hold(schedule, value) for value in graph.inputs]
    targets = [_given(schedule, value) for value in graph.outputs]
    lower_nodes(schedule, targets)
    outputs: list[Operand] = []
    for value, target in zip(graph.outputs, targets, strict=True):
        if target is None:
            outputs.append(_loose_output(schedule, value, outputs))
        else:
            outputs.append(Operand(schedule.shared.number(target.buffer), value.type))
    if debug.enabled("loops"):
        debug.show("loops", graph.name, "\n".join(f"{step.nodes[0]}: {step.kernel}" for step in schedule.shared.steps))
    given = {position: target.buffer for position, target in enumerate(targets) if target is not None}
    return Lowered(schedule, inputs, outputs, given)


def lower_nodes(schedule: Schedule, targets: Sequence[View | None]) -> None:
    """Lower a graph or a region whose inputs have their views, and leave its outputs in `targets`."""
    graph = schedule.graph
    backend = schedule.shared.backend
    schedule.aim(targets)
    rules = {node: rule for node in graph.nodes if (rule := _rule_for(node, backend)) is not None}
    groups = form_groups(graph.nodes, set(graph.outputs), rules, fuse=backend.fuse)
    for node in graph.nodes:
        if node.op in MOST_ELEMENTS:
            _limit_elements(schedule, node)
        if node in rules:
            schedule.views.update(zip(node.outputs, rules[node](schedule, node), strict=False))
        elif node in groups:
            own = backend.group_rule(schedule, groups[node])
            schedule.views[node.output] = own or _lower_group(schedule, groups[node])
    for value, target in zip(graph.outputs, targets, strict=True):
        if target is not None:
            schedule.copy(schedule.view(value), target, _author(value))


def _rule_for(node: Node, backend: Backend) -> NodeRule | None:
    if node.op in _CONTROL:
        return _CONTROL[node.op]
    if backend.is_called(node):
        return _call
    return backend.node_rule(node) or node_rule.get(node.op) or (_view if node.op in view_rule else None)


def _view(schedule: Schedule, node: Node) -> list[View]:
    return [view_rule[node.op](schedule, node)]


def _lower_group(schedule: Schedule, group: Group) -> View:
    heavy = group.heavy
    if group.root.op == SOFTMAX_PRODUCT:
        return lower_attention(schedule, group)
    if heavy is None or heavy.op not in PRODUCTS or is_thin(heavy):
        return lower_nest(schedule, group)
    return (lower_convolution if heavy.op in CONVOLUTIONS else lower_product)(schedule, group, heavy)


def _limit_elements(schedule: Schedule, node: Node) -> None:
    size = node.output.size
    symbols = dims.symbols(size)
    is_fed = isinstance(size, int) or any(symbol.lowest is None for symbol in symbols)
    if is_fed and not symbols & schedule.graph.constraints.unknown:
        problem = "its result of shape {} needs more memory than any machine has"
        schedule.check(node).require(le(size, MOST_ELEMENTS[node.op]), problem, node.output.shape)


def _hold(schedule: Schedule, value: Value) -> LogicalBuffer:
    """A value that comes from the host."""
    if isinstance(value.type, TensorType):
        buffer = LogicalBuffer(value.dtype, value.size, is_external=True)
        schedule.views[value] = View.dense(buffer, value.shape)
    else:
        buffer = LogicalBuffer(DType.UINT8, 0, is_external=True)
    schedule.objects[value] = buffer
    schedule.shared.number(buffer)
    return buffer


def _call(schedule: Schedule, node: Node) -> list[View]:
    shared = schedule.shared
    operands = tuple(schedule.operand(value, node) for value in node.operands)
    results = tuple(Operand(shared.number(_hold(schedule, value)), value.type) for value in node.outputs)
    defines = schedule.graph.revealed_sizes(node.outputs)
    schedule.block.append(Call(len(shared.called), operands, results, defines, Work(node.name, node.op, node.origins)))
    shared.called.append(node)
    return []


def _is_stored(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype in STORED


def _given(schedule: Schedule, value: Value) -> View | None:
    """The caller can give an output's memory if the prologue finds its size."""
    backend = schedule.shared.backend
    is_called = value.producer is not None and _rule_for(value.producer, backend) is _call
    if not backend.has_kernels or not _is_stored(value) or is_called:
        return None
    if schedule.graph.constraints.epoch(*value.shape) or schedule.graph.revealed_sizes([value]):
        return None
    return View.dense(LogicalBuffer(value.dtype, value.size, is_external=True), value.shape)


def _loose_output(schedule: Schedule, value: Value, earlier: Sequence[Operand]) -> Operand:
    """One that lies in the arena is copied out by the caller. What the host holds may be a view of anything."""
    operand = schedule.operand(value, _author(value))
    # A sequence shares its tensors with the one that it was made from, or appending would take quadratic time.
    is_new_container = value.producer is not None and not isinstance(value.type, TensorType) and operand not in earlier
    if operand.offset is not None or is_new_container:
        return operand
    copy = Operand(schedule.shared.number(LogicalBuffer(DType.UINT8, 0, is_external=True)), value.type)
    schedule.block.append(Copy(copy, operand, name=value.name))
    return copy


def _author(value: Value) -> Node:
    """The node to name for copying `value`."""
    return value.producer or Node("Identity", [], [], {}, value.name)


_CONTROL: dict[str, NodeRule] = {
    READ_SIZE: control.read_size,
    READ_SHAPE: control.read_shape,
    TYPED_IF: lambda schedule, node: control.branches(schedule, node, lower_nodes),
    TYPED_WHILE: lambda schedule, node: control.loop(schedule, node, lower_nodes),
}
