"""Loops that only append to a sequence, as exporters write `outputs.append(y)`. They can stack the items instead."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.graph.graphs import Graph
from ferrule.graph.nodes import Value


def appended_items(body: Graph, initial: Sequence[Value]) -> dict[int, Value]:
    """For each carried sequence that starts empty, and that the untyped `body` only appends to: what it appends."""
    items = {}
    for position, start in enumerate(initial):
        before = body.inputs[2 + position]
        after = body.outputs[1 + position]
        insert = after.made_by("SequenceInsert")
        if not start.made_by("SequenceEmpty") or insert is None or insert.input(0) is not before:
            continue
        reads = [*body.outputs, *(value for node in body.nodes for value in node.operands)]
        if (item := insert.input(1)) and len(insert.operands) == 2 and reads.count(before) == reads.count(after) == 1:
            items[position] = item
    return items


def stacking_body(body: Graph, items: dict[int, Value]) -> Graph:
    """`body` without those sequences. Their items are its last outputs."""
    inputs = [value for position, value in enumerate(body.inputs, -2) if position not in items]
    outputs = [value for position, value in enumerate(body.outputs, -1) if position not in items]
    return body.copy(inputs, [*outputs, *items.values()], {})
