"""Types the bodies of If, Loop and Scan, which makes them *regions*: typed graphs that share their outer graph's sizes.

- `TYPED_IF(condition, *captured)` has two regions, whose inputs are the captured values.
- `TYPED_WHILE(limit, condition, *initial, *captured)` has one. Its inputs are the carried and the captured values.
  Its outputs are the next condition, the next carried values and an item for each stack. `counter` numbers the turns.
  `sizes` lists the (symbol, carried value, axis) whose size changes between turns.

A node stays untyped if its ranks or types depend on the path taken, or if it hands on anything but plain tensors. A
sequence that a loop only appends to becomes a stack, if its items have one shape.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule.errors import FerruleError
from ferrule.graph import dims
from ferrule.graph.appends import appended_items, stacking_body
from ferrule.graph.builder import Builder
from ferrule.graph.checker import NeedsValue
from ferrule.graph.constraints import Constraints
from ferrule.graph.dims import Dim, Symbol
from ferrule.graph.graphs import Graph
from ferrule.graph.nodes import TYPED_IF, TYPED_WHILE, Copies, Node, Value
from ferrule.graph.revealed import read_shape
from ferrule.graph.types import DType, SequenceType, TensorType, UnknownType

# `type_nodes(source, graph, arguments)` fills a typed graph, and returns what it could not type.
TypeNodes: TypeAlias = Callable[[Graph, Graph, Sequence[Value]], Graph | None]

# A loop's body is typed again when a size turns out to change, so the time grows exponentially with the nesting.
MAX_DEPTH = 6

_PLAIN = frozenset(dtype for dtype in DType if dtype <= DType.UINT64 or dtype is DType.BFLOAT16) - {DType.STRING}


class _Untypable(Exception):
    pass


def with_typed_bodies(g: Builder, results: list[Value], type_nodes: TypeNodes) -> list[Value]:
    """`results`, or what replaces them if they are those of control flow whose bodies can be typed."""
    node = g.nodes[-1] if g.nodes else None
    if node is None or node.op not in _RULES or _depth(g.graph.constraints) >= MAX_DEPTH:
        return results
    root = g.graph.constraints.root
    conditions = len(root.conditions)
    latest_guess = root.latest_guess
    try:
        typed = _RULES[node.op](g, node, type_nodes)
    except (_Untypable, NeedsValue, FerruleError):  # An error in a body counts only if a run gets there.
        root.conditions = dict(itertools.islice(root.conditions.items(), conditions))
        root.latest_guess = latest_guess
        return results
    g.nodes.remove(node)
    node.detach()
    return typed[: len(results)]


def _depth(constraints: Constraints) -> int:
    return 0 if constraints.parent is None else 1 + _depth(constraints.parent)


def _own_and_captured(node: Node) -> tuple[list[Value | None], list[Value]]:
    split = len(node.inputs) - node.attributes["captures"]
    return node.inputs[:split], [value for value in node.inputs[split:] if value is not None]


def _plain(value: Value) -> TensorType:
    if not isinstance(value.type, TensorType) or value.dtype not in _PLAIN:
        raise _Untypable
    return value.type


def _region(
    g: Builder, body: Graph, inner: Constraints, own: list[Value], captured: list[Value], type_nodes: TypeNodes
) -> Graph:
    """Known values go inside, where they are folded and packed like any weight."""
    arguments = [*own, *(Value(x.name, x.type, constant=x.constant, symbolic=x.symbolic) for x in captured)]
    region = Graph(body.name, [x for x in arguments if not x.is_known], constraints=inner, evaluator=g.graph.evaluator)
    if type_nodes(body, region, arguments) is not None:
        raise _Untypable
    for value in region.outputs:
        _plain(value)
    return region


def _is_local(dim: Dim, inner: Constraints) -> bool:
    return inner.epoch(dim) >= inner.entry or bool(dims.symbols(dim) & inner.unknown)


def _add(g: Builder, node: Node, op: str, inputs: list[Any], types: list[TensorType], **attributes: Any) -> list[Value]:
    typed = Node(op, inputs, [Value("", found) for found in types], attributes, node.name, node.origins, node.metadata)
    g.nodes.append(typed)
    return typed.outputs


def _branches(g: Builder, node: Node, type_nodes: TypeNodes) -> list[Value]:
    own, captured = _own_and_captured(node)
    regions = []
    for name in ("then_branch", "else_branch"):
        regions.append(_region(g, node.attributes[name], g.graph.constraints.region(), [], captured, type_nodes))
        regions[-1].set_outputs(regions[-1].outputs[: len(node.outputs)])
    types = []
    for a, b in zip(regions[0].outputs, regions[1].outputs, strict=True):
        if (a.dtype, a.rank) != (b.dtype, b.rank):
            raise _Untypable
        pairs = zip(a.shape, b.shape, strict=True)
        shape = [x if x == y and not _is_local(x, regions[0].constraints) else g.check.unknown() for x, y in pairs]
        types.append(TensorType(a.dtype, shape))
    return _add(g, node, TYPED_IF, [*own, *(x for x in captured if not x.is_known)], types, regions=regions)


def _loop(g: Builder, node: Node, type_nodes: TypeNodes) -> list[Value]:
    own, captured = _own_and_captured(node)
    limit, condition = [*own, None, None][:2]
    initial = [value for value in own[2:] if value is not None]
    body = node.attributes["body"]
    if not (items := appended_items(body, initial)):
        return _while(g, node, body, limit, condition, initial, captured, type_nodes)
    tensors = [value for position, value in enumerate(initial) if position not in items]
    found = _while(g, node, stacking_body(body, items), limit, condition, tensors, captured, type_nodes)
    results = found[: -len(items)]
    stacks = dict(zip(items, found[-len(items) :], strict=True))
    if any(initial[position].type != SequenceType(UnknownType(stack.dtype)) for position, stack in stacks.items()):
        g.nodes.pop().detach()
        raise _Untypable
    names: dict[Symbol, Dim] = {}
    for position, stack in stacks.items():
        sized = read_shape(g.nodes, g.graph.constraints, node, stack, names)
        results.insert(position, g.SplitToSequence(sized, keepdims=0))
    return results


def _while(
    g: Builder,
    node: Node,
    body: Graph,
    limit: Value | None,
    condition: Value | None,
    initial: list[Value],
    captured: list[Value],
    type_nodes: TypeNodes,
) -> list[Value]:
    changing: set[tuple[int, int]] = set()  # (carried value, axis)
    while True:
        inner = g.graph.constraints.region()
        counter, turn = inner.fresh(epoch=inner.entry)
        sizes: list[tuple[Symbol, int, int]] = []
        carried = []
        for position, value in enumerate(initial):
            shape = [g.graph.constraints.resolve(dim) for dim in _plain(value).shape]
            for axis in (axis for axis in range(value.rank) if (position, axis) in changing):
                symbol, shape[axis] = inner.fresh(epoch=inner.entry)
                sizes.append((symbol, position, axis))
            carried.append(Value(body.inputs[2 + position].name, TensorType(value.dtype, shape)))
        own = [_single(g, turn, body.inputs[0]), _single(g, True, body.inputs[1]), *carried]
        region = _region(g, body, inner, own, captured, type_nodes)
        found = _changing_axes(carried, region.outputs[1:])
        if found <= changing:
            break
        changing |= found
    goes_on = region.outputs[0]
    items = region.outputs[1 + len(initial) :]
    if goes_on.dtype is not DType.BOOL or goes_on.size != 1:
        raise _Untypable
    if any(_is_local(dim, inner) for item in items for dim in item.shape):
        raise _Untypable
    never_breaks = goes_on.scalar() is True and (condition is None or condition.scalar() is True)
    if never_breaks and limit is not None and limit.is_known:
        trips = dims.maximum(g.check.dims(limit)[0], 0)
    else:
        trips = g.check.unknown()
    types = [
        TensorType(x.dtype, [g.check.unknown() if (n, axis) in changing else d for axis, d in enumerate(x.shape)])
        for n, x in enumerate(initial)
    ]
    # With no turn, nothing has checked what the body requires of an item's sizes.
    types += [TensorType(item.dtype, [trips, *(dims.maximum(dim, 0) for dim in item.shape)]) for item in items]
    inputs = [limit, condition, *initial, *(x for x in captured if not x.is_known)]
    attributes = {"regions": [region], "counter": counter, "sizes": tuple(sizes), "carried": len(initial)}
    return _add(g, node, TYPED_WHILE, inputs, types, **attributes)


def _single(g: Builder, number: Dim | bool, parameter: Value) -> Value:
    """Some exporters declare the counter and the condition as vectors of one element."""
    is_vector = isinstance(parameter.type, TensorType) and parameter.rank == 1
    value = g.constant(np.full([1] if is_vector else [], number, bool if number is True else object))
    value.name = parameter.name
    return value


def _changing_axes(carried: Sequence[Value], following: Sequence[Value]) -> set[tuple[int, int]]:
    found = set()
    for position, (before, after) in enumerate(zip(carried, following, strict=False)):
        if (before.dtype, before.rank) != (after.dtype, after.rank):
            raise _Untypable
        found |= {(position, axis) for axis in range(before.rank) if before.shape[axis] != after.shape[axis]}
    return found


def _scan(g: Builder, node: Node, type_nodes: TypeNodes) -> list[Value]:
    """As a loop that gathers its items."""
    attributes = node.attributes
    if attributes["batched"]:
        raise _Untypable
    own, captured = _own_and_captured(node)
    values = [value for value in own if value is not None]
    states = values[: -attributes["num_scan_inputs"]]
    scanned = values[-attributes["num_scan_inputs"] :]
    axes = attributes["scan_input_axes"] or [0] * len(scanned)
    length = g.graph.constraints.resolve(scanned[0].shape[axes[0]])
    directions = attributes["scan_input_directions"] or [0] * len(scanned)
    body = _gathering_body(node, len(states), axes, directions)
    captured = [*scanned, g.constant(np.array(length - 1, object), DType.INT64), *captured]
    limit = g.constant(np.array(length, object), DType.INT64)
    results = _while(g, node, body, limit, None, states, captured, type_nodes)
    stacks = results[len(states) :]
    axes = attributes["scan_output_axes"] or [0] * len(stacks)
    directions = attributes["scan_output_directions"] or [0] * len(stacks)
    return results[: len(states)] + [_arranged(g, *entry) for entry in zip(stacks, axes, directions, strict=True)]


def _arranged(g: Builder, stack: Value, axis: int, is_reversed: int) -> Value:
    if is_reversed:
        stack = g.Slice(stack, [-1], [-dims.LARGEST_SIZE], [0], [-1])
    order = list(range(1, stack.rank))
    order.insert(g.check.axis(axis, stack.rank), 0)
    return stack if order == sorted(order) else g.Transpose(stack, perm=order)


def _gathering_body(node: Node, states: int, axes: Sequence[int], directions: Sequence[int]) -> Graph:
    """The untyped body of a Loop that captures the scanned tensors and their last position, before its own captures."""
    body: Graph = node.attributes["body"]
    copies = Copies()
    counter = Value("turn")
    condition = Value("condition")
    last = Value("last")
    backwards = Value("turn")
    items = body.inputs[states : states + len(axes)]
    wholes = [Value(item.name) for item in items]
    nodes = [Node("Sub", [last, counter], [backwards], {}, node.name, node.origins)]
    for item, whole, axis, is_reversed in zip(items, wholes, axes, directions, strict=True):
        position = backwards if is_reversed else counter
        nodes.append(Node("Gather", [whole, position], [copies[item]], {"axis": axis}, node.name, node.origins))
    nodes += map(copies.node, body.nodes)
    carried = [copies[value] for value in body.inputs[:states]]
    captured = [copies[value] for value in body.inputs[states + len(axes) :]]
    outputs = [condition, *(copies[value] for value in body.outputs)]
    return Graph(body.name, [counter, condition, *carried, *wholes, last, *captured], outputs, nodes)


_RULES = {"If": _branches, "Loop": _loop, "Scan": _scan}


def pass_constants_in(graph: Graph) -> None:
    """What a region captures may have been folded since it was typed. It then becomes a constant of the region."""
    for node in graph.nodes:
        for region in node.regions:
            first = node.attributes.get("carried", 0)
            pairs = zip(reversed(region.inputs[first:]), reversed(node.inputs), strict=False)
            for inner, outer in pairs:
                if outer is not None and outer.constant is not None:
                    region.replace(inner, Value.of(outer.constant, inner.name))
