"""Graphs as text, for debugging."""

from __future__ import annotations

import textwrap
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ferrule.graph.constants import Constant
from ferrule.graph.nodes import Node, Value
from ferrule.graph.rules import OPERATORS


@runtime_checkable
class Printable(Protocol):
    name: str
    inputs: list[Value]
    outputs: list[Value]
    nodes: list[Node]


def format_graph(graph: Printable) -> str:
    numbers: dict[Value, int] = {}

    def name(value: Value | None) -> str:
        if value is None:
            return "_"
        if value.symbolic is not None:
            return str(value.symbolic.tolist())
        if value.constant is not None:
            return _show(value.constant)
        return f"%{numbers.setdefault(value, len(numbers))}"

    lines = [f"graph {graph.name}({', '.join(f'{name(v)} {v.name!r}: {v.type}' for v in graph.inputs)}):"]
    for node in graph.nodes:
        defaults = OPERATORS[node.op].defaults if node.op in OPERATORS else {}
        shown = {key: _show(value) for key, value in node.attributes.items() if key != "regions"}
        changed = [
            f"{key}={text}" for key, text in shown.items() if key not in defaults or _show(defaults[key]) != text
        ]
        call = f"{node.op}({', '.join([*map(name, node.inputs), *changed])})"
        lines.append(f"  {', '.join(f'{name(v)}: {v.type}' for v in node.outputs)} = {call}  # {node.name}")
        lines += [textwrap.indent(format_graph(region), "    ") for region in node.regions]
    lines.append(f"  return {', '.join(map(name, graph.outputs))}")
    return "\n".join(lines)


def _show(item: Any) -> str:
    if isinstance(item, Constant):
        return str(item.read().tolist()) if item.size <= 8 else f"<{item.type}>"
    if isinstance(item, Printable):
        return f"<graph of {len(item.nodes)} nodes>"
    if isinstance(item, tuple | np.ndarray) and np.size(item) > 16:
        return f"<{np.size(item)} values>"
    return repr(item)
