"""Says a node in an older opset, where that has the means."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import defs

from ferrule.errors import InvalidGraph
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.upgrades import OPSETS, upgrade
from ferrule.graph import OPERATORS, Constant, Node, TensorType, Value
from ferrule.ops.control import CONTROL_FLOW

_AXES_AS_INPUT = 18  # The opset from which all reductions take their axes so, and Split counts its outputs.


class NotStandard(Unsupported):
    """The graph holds something that only Ferrule would understand."""


def downgraded(node: Node, opset: int) -> Node | None:
    """A node that means at `opset` what `node` means today. It may be `node` itself, and no value learns of it."""
    domain, _, op_type = node.op.rpartition(".")
    if domain == "ferrule" or not (domain or defs.has(op_type)):
        return None
    if not defs.has(op_type, domain):
        return node
    version = OPSETS.get(domain, 1) if domain else opset
    try:
        if fits(node, version):
            return node
    except NotStandard:
        return None
    older = _older_spelling(node) if not domain and opset < _AXES_AS_INPUT else None
    return older if older is not None and _fits_schema(older, version) else None


def _older_spelling(node: Node) -> Node | None:
    inputs = node.inputs[:1]
    attributes = dict(node.attributes)
    if node.op.startswith("Reduce"):
        axes = node.input(1)
        if axes is not None and axes.constant is None:
            return None
        attributes["axes"] = None if axes is None else tuple(axes.read({}).tolist()) or None
        if attributes.pop("noop_with_empty_axes", 0) and attributes["axes"] is None:
            return None
    elif node.op == "Split":
        sizes = [value.shape[attributes["axis"]] for value in node.outputs]
        if not all(isinstance(size, int) for size in sizes):
            return None
        inputs.append(Value.of(Constant.of(np.array(sizes, np.int64)), "split"))
        attributes.pop("num_outputs", None)
    else:
        return None
    older = Node(node.op, [], [], attributes, node.name, node.origins, node.metadata)
    older.inputs = inputs
    older.outputs = node.outputs
    return older


def written_attributes(node: Node, schema: defs.OpSchema | None) -> dict[str, Any]:
    """Those that differ from their defaults, or that the schema requires."""
    defaults = OPERATORS[node.op].defaults if node.op in OPERATORS else {}
    required = {key for key, found in schema.attributes.items() if found.required} if schema else set()
    kept = {
        key: item
        for key, item in node.attributes.items()
        if item is not None and (key in required or key not in defaults or item != defaults[key])
    }
    if node.op in CONTROL_FLOW:
        kept.pop("captures", None)
    if node.op == "Split" and node.input(1) is None:
        kept.setdefault("num_outputs", len(node.outputs))
    if node.op in ("LpPool", "GlobalLpPool") and kept.get("p", 2) % 1:  # Opset 1.
        raise NotStandard(f"{node} takes a norm that today's ONNX lacks")
    if node.op == "Resize" and kept.get("mode", "nearest") != "nearest":
        kept.pop("nearest_mode", None)
    if kept.get("nearest_mode") == "floor_up_ceil_down":  # Resize before opset 11.
        scales = node.input(2)
        if scales is None or scales.constant is None or (scales.read({}) < 1).any():
            raise NotStandard(f"{node} rounds in a way that today's ONNX lacks")
        kept["nearest_mode"] = "floor"
    return kept


def _fits_schema(node: Node, version: int) -> bool:
    domain, _, op_type = node.op.rpartition(".")
    if not defs.has(op_type, version, domain):
        return False
    schema = defs.get_schema(op_type, version, domain)
    count = len(node.inputs) - node.attributes.get("captures", 0)
    if (
        not schema.min_input <= count <= schema.max_input
        or not written_attributes(node, schema).keys() <= schema.attributes.keys()
    ):
        return False
    allowed = {found.type_param_str: found.allowed_type_strs for found in schema.type_constraints}
    for parameters, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        for parameter, value in zip(parameters, values, strict=False):
            spelt = f"tensor({value.dtype})" if value is not None and isinstance(value.type, TensorType) else None
            if spelt is not None and spelt not in allowed.get(parameter.type_str, [spelt]):
                return False
    return True


def fits(node: Node, version: int) -> bool:
    """Whether the node means at `version` of its domain what it means today."""
    if not _fits_schema(node, version):
        return False
    probe = Node(
        node.op, [value and Value() for value in node.inputs], [Value() for _ in node.outputs], node.attributes
    )
    try:
        return upgrade(probe, version) == [probe]
    except InvalidGraph:
        return False
