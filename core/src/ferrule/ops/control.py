"""Operators with bodies. These rules serve where `graph/regions.py` cannot type the bodies.

A body is an untyped graph. What it reads from the scopes around it are its last `captures` inputs, and also the
last inputs of its node.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from ferrule.graph import UNKNOWN, Checker, DType, Graph, SequenceType, TensorType, Type, UnknownType, Value
from ferrule.graph.nodes import SIZE_READERS, TYPED_IF, TYPED_WHILE
from ferrule.graph.rules import type_rule
from ferrule.ops.common import Ints

# No provider is asked about these.
CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap", TYPED_IF, TYPED_WHILE, *SIZE_READERS})


@type_rule(TYPED_IF, TYPED_WHILE, *SIZE_READERS, random=True)
def made_by_specializing(check: Checker, *inputs: Value | None, **attributes: object) -> NoReturn:
    check.fail("only Ferrule itself makes this operator")


def _check_body(check: Checker, name: str, body: Graph, inputs: int, outputs: int, captures: int) -> None:
    if not isinstance(body, Graph):
        check.fail(f"the attribute '{name}' must be a graph")
    if len(body.inputs) != inputs:
        check.fail(f"its {name} takes {len(body.inputs) - captures} inputs, but gets {inputs - captures}")
    if len(body.outputs) < outputs:
        check.fail(f"its {name} has {len(body.outputs)} outputs, but needs {outputs}")


def _present(check: Checker, values: Sequence[Value | None]) -> list[Value]:
    if None in values:
        check.fail("one of the inputs that it needs is left out")
    return [value for value in values if value is not None]


def _results(declared: Sequence[Type]) -> list[Type]:
    """A file's word on a shape is not trusted: the next stage sees the tensor itself."""
    return [UnknownType(found.dtype) if isinstance(found, TensorType) else found for found in declared]


@type_rule("If")
def if_type(
    check: Checker, condition: Value, *captured: Value, then_branch: Graph, else_branch: Graph, captures: int = 0
) -> list[Type]:
    check.dtype(condition, among=[DType.BOOL])
    check.single(condition)
    for name, branch in (("then_branch", then_branch), ("else_branch", else_branch)):
        _check_body(check, name, branch, len(_present(check, captured)), check.output_count, captures)
    pairs = zip(_results(then_branch.declared), _results(else_branch.declared), strict=False)
    return [a if a == b else UNKNOWN for a, b in pairs]


@type_rule("Loop")
def loop_type(
    check: Checker, count: Value | None = None, condition: Value | None = None, *rest: Value,
    body: Graph, captures: int = 0,
) -> list[Type]:  # fmt: skip
    for value, dtype in ((count, DType.INT64), (condition, DType.BOOL)):
        if value is not None:
            check.dtype(value, among=[dtype])
            check.single(value)
    carried = len(_present(check, rest)) - captures
    _check_body(check, "body", body, 2 + len(rest), 1 + max(carried, check.output_count), captures)
    return _results(body.declared[1:])


@type_rule("Scan")
def scan_type(
    check: Checker, *inputs: Value | None, body: Graph, num_scan_inputs: int,
    scan_input_axes: Ints = (), scan_input_directions: Ints = (),
    scan_output_axes: Ints = (), scan_output_directions: Ints = (),
    captures: int = 0, batched: int = 0, directions: Ints = (),
) -> list[Type]:  # fmt: skip
    """With `batched`, opset 8's meaning: the first input holds lengths, and all others have a batch axis."""
    values = _present(check, inputs[bool(batched) :])
    states = len(values) - captures - num_scan_inputs
    if num_scan_inputs < 1 or states < 0:
        check.fail(f"it cannot scan {num_scan_inputs} of its {len(values) - captures} inputs")
    _check_body(check, "body", body, len(values), max(states, check.output_count), captures)
    for lists, count in (
        ((scan_input_axes, scan_input_directions, directions), num_scan_inputs),
        ((scan_output_axes, scan_output_directions), len(body.outputs) - states),
    ):
        if any(len(given) not in (0, count) for given in lists):
            check.fail("its axes and directions must have one entry for each scanned input or output")
    scanned = values[states : states + num_scan_inputs]
    axes = scan_input_axes or [int(bool(batched))] * num_scan_inputs
    lengths = [value.shape[check.axis(axis, value.rank)] for value, axis in zip(scanned, axes, strict=True)]
    for length in lengths:
        check.equal(length, lengths[0], "the scanned inputs have the lengths {}, which must be equal", lengths)
    if batched:
        for value in values[: states + num_scan_inputs]:
            size = value.shape[check.axis(0, value.rank)]
            check.equal(size, scanned[0].shape[0], "'{}' has another batch size than the other inputs", value.name)
        if inputs[0] is not None:
            check.dtype(inputs[0], among=[DType.INT64])
            check.shape(inputs[0], scanned[0].shape[0])
    return _results(body.declared)


@type_rule("SequenceMap")
def sequence_map_type(check: Checker, sequence: Value, *others: Value, body: Graph, captures: int = 0) -> list[Type]:
    if not isinstance(sequence.type, SequenceType):
        check.fail(f"'{sequence.name}' is {sequence.type}, but must be a sequence")
    _check_body(check, "body", body, 1 + len(_present(check, others)), check.output_count, captures)
    return [SequenceType(found) for found in _results(body.declared)]
