"""Engines answer an index out of range or a division by zero with some number, so the core looks for those."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule.errors import division_error, index_error
from ferrule.graph import Array, Graph, Node, Shape, Sizes, Value, dims


@dataclass(frozen=True)
class OperandCheck:
    node: str
    value: Value
    limits: Shape | None  # The size of each axis that the indices address. None for a divisor.

    def verify(self, data: Array, sizes: Sizes) -> None:
        if self.limits is None:
            if not data.all():
                raise division_error(self.node)
            return
        limits = dims.evaluate_shape(self.limits, sizes)
        if not data.size or (-min(limits) <= data.min() and data.max() < min(limits)):
            return
        bounds = np.array(limits if len(limits) > 1 else limits[0])
        for position in np.argwhere((data < -bounds) | (data >= bounds))[:1].tolist():
            limit = limits[position[-1] if len(limits) > 1 else 0]
            raise index_error(self.node, self.value.name, int(data[tuple(position)]), limit, tuple(position))


def checks_of(segment: Graph) -> list[OperandCheck]:
    found = filter(None, map(_check, segment.nodes))
    return list({(check.value, check.limits): check for check in found}.values())


def _check(node: Node) -> OperandCheck | None:
    if node.op in ("Div", "Mod") and node.output.dtype.is_integer:
        return OperandCheck(node.name, node.operands[1], None)
    if node.op in ("Gather", "GatherElements", "ScatterElements"):
        data, indices = node.operands[:2]
        return OperandCheck(node.name, indices, (data.shape[node.attributes["axis"]],))
    if node.op in ("GatherND", "ScatterND"):
        data, indices = node.operands[:2]
        first = node.attributes.get("batch_dims", 0)
        limits = data.shape[first : first + dims.estimate(indices.shape[-1])]
        return OperandCheck(node.name, indices, limits) if limits else None
    return None
