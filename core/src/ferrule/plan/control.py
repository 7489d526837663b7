"""Control flow that is no region, because its ranks or types depend on data, or because it spans providers.

A module calls it. Each body is a program of its own, compiled when it first runs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import Fail, InvalidGraph
from ferrule.graph import (
    Array,
    Expr,
    Graph,
    Node,
    OptionalType,
    SequenceType,
    Sizes,
    Table,
    TensorType,
    Type,
    Value,
    dims,
)
from ferrule.module import Callee, Run, record
from ferrule.plan.callees import PlacedNode
from ferrule.plan.program import Program
from ferrule.providers.devices import duplicate, move

UNTYPED_CONTROL: Table[type[Control]] = Table()

_BODIES = ("then_branch", "else_branch", "body")


@dataclass(eq=False)
class Control(Callee):
    node: PlacedNode
    attributes: dict[str, Any]  # Without the bodies.
    present: list[bool]  # For each of the node's own inputs.
    parameters: list[Type]  # What the first body declares its inputs to be,
    declared: list[Type]  # and its outputs.
    bodies: list[Program]

    @classmethod
    def of(cls, node: Node, make_program: Callable[[Graph], Program]) -> tuple[Control, list[Value]]:
        """With the values that a call gets: the node's own inputs, then the captures that are not constants."""
        split = len(node.inputs) - node.attributes["captures"]
        own = node.inputs[:split]
        captured = [value for value in node.inputs[split:] if value is not None]
        sources = [node.attributes[key] for key in _BODIES if key in node.attributes]
        step = cls(
            PlacedNode(node.name, node.op, node.origins, ()),
            {key: item for key, item in node.attributes.items() if key not in _BODIES},
            [value is not None for value in own],
            [value.type for value in sources[0].inputs],
            sources[0].declared,
            [],
        )
        step.bodies = [make_program(_bound(body, step.input_types(own), captured)) for body in sources]
        return step, [value for value in own if value] + [value for value in captured if value.constant is None]

    def __post_init__(self) -> None:
        self.subject = f"node '{self.node.name}' ({self.node.op})"

    def input_types(self, own: list[Value | None]) -> list[Type | None]:
        """What is known of the body's own inputs. It is a first guess: a run that differs gets a variant."""
        return []

    def __call__(self, inputs: list[Any], sizes: Sizes, run: Run | None, targets: list[Any] | None) -> Sequence[Any]:
        given = iter(inputs)
        own = [next(given) if present else None for present in self.present]
        return self.execute(own, list(given), run)

    def execute(self, own: list[Any], captured: list[Any], run: Run | None) -> Sequence[Any]:
        raise NotImplementedError

    def stack(self, items: list[Any], declared: Type, axis: int = 0) -> Array:
        items = [move(item, None) for item in items]
        if not items:
            shape = declared.shape if isinstance(declared, TensorType) else ()
            dtype = getattr(declared, "dtype", None)
            stacked = np.empty([0, *(0 if isinstance(d, Expr) else d for d in shape)], dtype.numpy if dtype else "f4")
        elif not all(isinstance(item, np.ndarray) for item in items):
            raise InvalidGraph(f"{self.subject}: an output that is collected over the iterations must be a tensor")
        elif len(shapes := {item.shape for item in items}) > 1:
            a, b = map(list, sorted(shapes)[:2])
            raise Fail(f"{self.subject}: an output has the shape {a} in one iteration and {b} in another")
        else:
            stacked = np.stack(items)
        if not -stacked.ndim <= axis < stacked.ndim:
            raise InvalidGraph(f"{self.subject}: axis {axis} is out of range for rank {stacked.ndim}")
        return np.ascontiguousarray(np.moveaxis(stacked, 0, axis))

    def is_true(self, condition: Any) -> bool:
        condition = move(condition, None)
        if not isinstance(condition, np.ndarray) or condition.size != 1 or condition.dtype != bool:
            raise InvalidGraph(f"{self.subject}: its condition must be one boolean")
        return bool(condition.item())


def _bound(body: Graph, types: list[Type | None], captured: list[Value]) -> Graph:
    """The body, with the captured constants inside it, where they are folded and packed like any weight."""
    changes = {}
    for inner, found in zip(body.inputs, [*types, *(value.type for value in captured)], strict=True):
        if found is None or isinstance(inner.type, OptionalType):
            found = inner.type
        elif isinstance(found, TensorType):
            # The body binds its own sizes, so each outer expression is a plain symbol here.
            found = TensorType(found.dtype, [dims.symbol(f"^{d}") if isinstance(d, Expr) else d for d in found.shape])
        changes[inner] = Value(inner.name, found)
    for inner, outer in zip(body.inputs[len(types) :], captured, strict=True):
        if outer.constant is not None:
            changes[inner] = Value.of(outer.constant, inner.name)
    return body.copy([value for value in body.inputs if changes[value].constant is None], body.outputs, changes)


@record
@UNTYPED_CONTROL("If")
class Branch(Control):
    def execute(self, own: list[Any], captured: list[Any], run: Run | None) -> Sequence[Any]:
        return self.bodies[not self.is_true(own[0])].run(captured, run)


@record
@UNTYPED_CONTROL("Loop")
class Loop(Control):
    def input_types(self, own: list[Value | None]) -> list[Type | None]:
        return [None, None, *(value.type if value else None for value in own[2:])]

    def execute(self, own: list[Any], captured: list[Any], run: Run | None) -> Sequence[Any]:
        count, condition = [*own, None, None][:2]
        (body,) = self.bodies
        carried = own[2:]
        # Some exporters declare the counter and the condition as vectors of one element.
        shapes = [(1,) if isinstance(x, TensorType) and len(x.shape) == 1 else () for x in self.parameters[:2]]
        goes_on = condition is None or self.is_true(condition)
        collected: list[list[Any]] = [[] for _ in self.declared[1 + len(carried) :]]
        has_run = False
        for iteration in itertools.count() if count is None else range(move(count, None).item()):
            if not goes_on:
                break
            if run is not None:
                run.check()
            counters = [np.full(shapes[0], iteration, np.int64), np.ones(shapes[1], bool)]
            first, *results = body.run(counters + carried + captured, run)
            goes_on = self.is_true(first)
            carried = results[: len(carried)]
            has_run = True
            for items, result in zip(collected, results[len(carried) :], strict=True):
                items.append(result)
        stacks = map(self.stack, collected, self.declared[1 + len(carried) :])
        return [*(carried if has_run else duplicate(carried)), *stacks]


@record
@UNTYPED_CONTROL("Scan")
class Scan(Control):
    def input_types(self, own: list[Value | None]) -> list[Type | None]:
        if self.attributes["batched"]:
            return [None] * (len(own) - 1)
        values = [value for value in own if value]
        count = self.attributes["num_scan_inputs"]
        types: list[Type | None] = [value.type for value in values[:-count]]
        for value, axis in zip(values[-count:], self._each("scan_input_axes"), strict=False):
            types.append(TensorType(value.dtype, (d for i, d in enumerate(value.shape) if i != axis % value.rank)))
        return types

    def _each(self, name: str) -> Any:
        return self.attributes[name] or itertools.repeat(0)

    def execute(self, own: list[Any], captured: list[Any], run: Run | None) -> Sequence[Any]:
        own = [move(item, None) for item in own]
        if self.attributes["batched"]:
            return self._scan_batch(own[0], own[1:], captured, run)
        return self._scan(own, self._each("scan_input_directions"), captured, run)

    def _scan(self, own: list[Any], directions: Any, captured: list[Any], run: Run | None) -> list[Any]:
        count = self.attributes["num_scan_inputs"]
        states, ways = (
            duplicate(own[:-count]),
            zip(own[-count:], self._each("scan_input_axes"), directions, strict=False),
        )
        scanned = [np.moveaxis(x, axis, 0)[:: -1 if backwards else 1] for x, axis, backwards in ways]
        collected: list[list[Any]] = [[] for _ in self.declared[len(states) :]]
        for position in range(len(scanned[0])):
            if run is not None:
                run.check()
            results = self.bodies[0].run(states + [duplicate(x[position, ...]) for x in scanned] + captured, run)
            states = results[: len(states)]
            for items, result in zip(collected, results[len(states) :], strict=True):
                items.append(result)
        axes = self._each("scan_output_axes")
        turns = self._each("scan_output_directions")
        outputs = zip(collected, self.declared[len(states) :], axes, turns, strict=False)
        return states + [self.stack(items[:: -1 if turn else 1], found, axis) for items, found, axis, turn in outputs]

    def _scan_batch(self, lengths: Array | None, own: list[Any], captured: list[Any], run: Run | None) -> list[Any]:
        states = len(own) - self.attributes["num_scan_inputs"]
        batch, longest = own[-1].shape[:2]
        rows = []
        for row, length in enumerate([longest] * batch if lengths is None else lengths.tolist()):
            if not 0 < length <= longest:
                raise Fail(f"{self.subject}: the length {length} is not between 1 and {longest}")
            inputs = [x[row, ...] for x in own[:states]] + [x[row, :length] for x in own[states:]]
            results = self._scan(inputs, self._each("directions"), captured, run)
            padded = [np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[states:]]
            rows.append(results[:states] + padded)
        return [self.stack([row[position] for row in rows], found) for position, found in enumerate(self.declared)]


@record
@UNTYPED_CONTROL("SequenceMap")
class SequenceMap(Control):
    def input_types(self, own: list[Value | None]) -> list[Type | None]:
        return [None if value is None or isinstance(value.type, SequenceType) else value.type for value in own]

    def execute(self, own: list[Any], captured: list[Any], run: Run | None) -> Sequence[Any]:
        lengths = [len(item) for item in own if isinstance(item, list)]
        if len(set(lengths)) != 1:
            raise Fail(f"{self.subject}: its sequences have the lengths {lengths}, which must be equal")
        rows = [
            self.bodies[0].run([item[position] if isinstance(item, list) else item for item in own] + captured, run)
            for position in range(lengths[0])
        ]
        return [[move(row[position], None) for row in rows] for position in range(len(self.declared))]
