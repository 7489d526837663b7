"""Optimizes the bodies of If, Loop, Scan and SequenceMap for a saved model.

A session types a body when a run reaches it. A file must serve every run, so a body is typed only by what holds in
every iteration, and keeps no guess about its sizes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ferrule.errors import FerruleError
from ferrule.formats.size_nodes import SizeNodes
from ferrule.graph import (
    UNKNOWN,
    Checker,
    DType,
    Expr,
    Graph,
    NeedsExample,
    Node,
    TensorType,
    Type,
    Value,
    dims,
    type_rule,
)
from ferrule.graph.nodes import Copies
from ferrule.graph.specialize import Stage
from ferrule.ops.common import with_size
from ferrule.ops.control import CONTROL_FLOW

Item = TypeVar("Item")

# Types an untyped graph, and rewrites what it could type.
Optimizer = Callable[[Graph], Stage]

_UNTYPED = "ferrule.UntypedInput"


@type_rule(_UNTYPED, random=True)
def _untyped_input_type(check: Checker, *, position: int) -> Type:
    """Stands for a body's input whose type is not known, so that its readers are left as they are."""
    return UNKNOWN


def optimize_bodies(stage: Stage, optimize: Optimizer) -> None:
    for graph in filter(None, (stage.graph, stage.rest)):
        for node in graph.nodes:
            if node.op in CONTROL_FLOW:
                bodies = {key: item for key, item in node.attributes.items() if isinstance(item, Graph)}
                node.attributes = node.attributes | {key: _optimized(node, bodies[key], optimize) for key in bodies}
                _drop_unread_captures(node)
        graph.remove_dead_nodes()


def _optimized(node: Node, body: Graph, optimize: Optimizer) -> Graph:
    """Sizes read from integer inputs cause most guesses, so those inputs are the first to go untyped."""
    known = _input_types(node, body)
    if len(known) != len(body.inputs):
        return body
    floats = [found if isinstance(found, TensorType) and found.dtype.is_float else UNKNOWN for found in known]
    for types in (known, floats, [UNKNOWN] * len(known)):
        try:
            stage = _settled(node, body, list(types), optimize)
        except (FerruleError, NeedsExample):  # A branch need not fit the inputs for which it is not taken.
            continue
        if not stage.graph.constraints.assumptions():
            optimize_bodies(stage, optimize)
            return _joined(stage, body)
    return body


def _captured(node: Node) -> list[Value | None]:
    return node.inputs[len(node.inputs) - node.attributes["captures"] :]


def _input_types(node: Node, body: Graph) -> list[Type]:
    """In the first iteration."""
    types = [_inner_type(value) for value in node.inputs]
    own = len(types) - node.attributes["captures"]
    if node.op == "If":
        return types[1:]
    if node.op == "Loop":
        counters = [value.type for value in body.inputs[:2]]
        return [found if isinstance(found, TensorType) and found.size == 1 else UNKNOWN for found in counters] + types[
            2:
        ]
    if node.op == "SequenceMap" or node.attributes.get("batched"):
        return [UNKNOWN] * own + types[own:]
    count = node.attributes["num_scan_inputs"]
    for position, axis in zip(
        range(own - count, own), node.attributes.get("scan_input_axes") or [0] * count, strict=False
    ):
        found = types[position]
        types[position] = UNKNOWN
        if isinstance(found, TensorType) and -len(found.shape) <= axis < len(found.shape):
            types[position] = TensorType(found.dtype, with_size(found.shape, axis))
    return types


def _inner_type(value: Value | None) -> Type:
    """The body finds its own sizes, so each outer expression is a plain symbol there."""
    if value is None or not isinstance(value.type, TensorType):
        return UNKNOWN
    return TensorType(value.dtype, [dims.symbol(f"^{dim}") if isinstance(dim, Expr) else dim for dim in value.shape])


def _carried(node: Node, body: Graph) -> list[tuple[int, int]]:
    """The position of each input that the previous iteration gives, and of the output that gives it."""
    own = len(body.inputs) - node.attributes["captures"]
    if node.op == "Loop":
        return [(position, position - 1) for position in range(2, own)]
    if node.op == "Scan":
        return [(position, position) for position in range(own - node.attributes["num_scan_inputs"])]
    return []


def _settled(node: Node, body: Graph, types: list[Type], optimize: Optimizer) -> Stage:
    """Loosen the types of the carried values until an iteration gives back what it takes."""
    while True:
        stage = optimize(_bound(body, types, _captured(node)))
        outputs = (stage.rest or stage.graph).outputs
        before = list(types)
        for position, result in _carried(node, body):
            given_back = outputs[result].type if result < len(outputs) else UNKNOWN
            types[position] = _loosened(types[position], given_back, f"@{position}")
        if types == before:
            return stage


def _loosened(taken: Type, given_back: Type, name: str) -> Type:
    if not isinstance(taken, TensorType) or not isinstance(given_back, TensorType):
        return UNKNOWN
    if (taken.dtype, len(taken.shape)) != (given_back.dtype, len(given_back.shape)):
        return UNKNOWN
    pairs = enumerate(zip(taken.shape, given_back.shape, strict=True))
    return TensorType(taken.dtype, [a if a == b else dims.symbol(f"{name}[{axis}]") for axis, (a, b) in pairs])


def _bound(body: Graph, types: Sequence[Type], captured: Sequence[Value | None]) -> Graph:
    """A copy of the body with these types, and with the captured constants inside it."""
    outer = dict(zip(body.inputs[len(body.inputs) - len(captured) :], captured, strict=True))
    stand_ins = []
    changes = {}
    inputs = []
    for position, (value, found) in enumerate(zip(body.inputs, types, strict=True)):
        source = outer.get(value)
        # An input that is not read through its own value only holds its place.
        inputs.append(Value(value.name, TensorType(DType.BOOL, ())))
        if source is not None and source.constant is not None:
            changes[value] = Value.of(source.constant, value.name)
        elif isinstance(found, TensorType):
            changes[value] = inputs[position] = Value(value.name, found)
        else:
            changes[value] = Value(value.name)
            stand_ins.append(Node(_UNTYPED, [], [changes[value]], {"position": position}))
    graph = body.copy([], body.outputs, changes)
    graph.inputs = inputs
    graph.nodes = stand_ins + graph.nodes
    return graph


def _joined(stage: Stage, body: Graph) -> Graph:
    """The typed part and the rest as one graph without symbols, which takes and declares what `body` does."""
    typed = stage.graph
    inputs = [Value(value.name, value.type) for value in body.inputs]
    copies = Copies(zip(typed.inputs, inputs, strict=True))
    later = stage.rest.nodes if stage.rest else []
    outputs = (stage.rest or typed).outputs
    sizes = SizeNodes.of_whole(typed)
    nodes = [
        copies.node(node) for node in sizes.for_all([*typed.nodes, *later], [*typed.outputs, *outputs], typed.inputs)
    ]
    for graph in filter(None, (typed, stage.rest)):
        if graph is not typed:
            copies.update(zip(graph.inputs, [copies[value] for value in typed.outputs], strict=True))
        for value in graph.values():
            if value.symbolic is not None and value not in copies:
                copies[value] = copies[sizes.value(value)]
        for node in graph.nodes:
            if node.op == _UNTYPED:
                copies[node.output] = inputs[node.attributes["position"]]
            else:
                nodes.append(copies.node(node))
    joined = Graph(body.name, inputs, nodes=nodes, declared=body.declared)
    joined.set_outputs(copies[value] for value in outputs)
    joined.remove_dead_nodes()
    return joined


def _drop_unread_captures(node: Node) -> None:
    """A captured weight that a body has folded would otherwise be saved twice."""
    bodies = {key: item for key, item in node.attributes.items() if isinstance(item, Graph)}
    count = node.attributes["captures"]
    is_read = [any(_is_read(body, body.inputs[n - count]) for body in bodies.values()) for n in range(count)]

    def kept(values: Sequence[Item]) -> list[Item]:
        own = len(values) - count
        return [*values[:own], *itertools.compress(values[own:], is_read)]

    node.detach()
    node.inputs = kept(node.inputs)
    for value in node.operands:
        value.users[node] = None
    node.attributes |= {key: replace(body, inputs=kept(body.inputs)) for key, body in bodies.items()}
    node.attributes["captures"] = sum(is_read)


def _is_read(body: Graph, value: Value) -> bool:
    return bool(value.users) or value in body.outputs
