"""A node on its way to today's meaning, and the table of the steps that take it there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ferrule.errors import InvalidGraph
from ferrule.graph import Constant, DType, Node, Value

ALWAYS = 2**63  # Later than any version.


class Draft:
    """Starts as a copy of the node."""

    def __init__(self, node: Node, version: int) -> None:
        self.op = node.op
        self.inputs = list(node.inputs)
        self.outputs = list(node.outputs)
        self.attributes = dict(node.attributes)
        self.version = version
        self._subject = str(node)

    def set_input(self, position: int, value: Value | None) -> None:
        self.inputs += [None] * (position + 1 - len(self.inputs))
        self.inputs[position] = value

    def move(self, name: str, position: int, dtype: DType = DType.INT64) -> None:
        """An attribute became an input."""
        if name not in self.attributes:
            return
        if position < len(self.inputs) and self.inputs[position] is not None:
            self.refuse(f"it has '{name}' both as an attribute and as an input")
        self.set_input(position, constant(self.attributes.pop(name), dtype))

    def take(self, name: str) -> Any:
        """Remove an attribute that the version requires."""
        if name not in self.attributes:
            self.refuse(f"the attribute '{name}' is missing")
        return self.attributes.pop(name)

    def wrap(self, op: str) -> None:
        """Become an operator that takes the present one's name as its attribute `op`."""
        self.attributes["op"] = self.op
        self.op = op

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidGraph(f"{self._subject}, in opset {self.version}: {problem}")


Step: TypeAlias = Callable[[Draft], None]


@dataclass(frozen=True)
class _Change:
    version: int
    step: Step
    when: Callable[[Node], bool] | None


_CHANGES: dict[str, list[_Change]] = {}


def before(version: int, *ops: str, when: Callable[[Node], bool] | None = None) -> Callable[[Step], Step]:
    """Enter a step for nodes that are older than `version`, or for those of them that `when` picks."""

    def register(step: Step) -> Step:
        for op in ops:
            changes = _CHANGES.setdefault(op, [])
            changes.append(_Change(version, step, when))
            changes.sort(key=lambda change: change.version)
        return step

    return register


def steps_for(node: Node, version: int) -> list[Step]:
    """From the oldest change to the newest."""
    later = [change for change in _CHANGES.get(node.op, ()) if version < change.version]
    return [change.step for change in later if change.when is None or change.when(node)]


def constant(data: Any, dtype: DType) -> Value:
    return Value.of(Constant.of(np.array(data, dtype.numpy)))
