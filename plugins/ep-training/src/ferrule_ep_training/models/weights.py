"""Tells a model's weights from its other tensors, by how the graph uses them."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import DType, Node, Value

# These hand on a tensor's numbers, so its role is decided further on.
_PASSING = frozenset(
    {"Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice"}
)
# Inputs that are settings, statistics or tables of angles.
_FIXED = {
    "BatchNormalization": (3, 4),
    "RotaryEmbedding": (1, 2),
    "com.microsoft.RotaryEmbedding": (2, 3),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.MatMulNBits": (2, 3),
    "Attention": (3,),
    "Where": (0, 1, 2),
    "Trilu": (0,),
    **dict.fromkeys(("Resize", "Pow", "OneHot", "QuantizeLinear", "DequantizeLinear"), (1, 2)),
}
_TABLE_NAME = re.compile(r"(^|[._/])(cos|sin|inv_freq|running_mean|running_var)([._/]|$)")


def uses(value: Value) -> Iterator[tuple[Node, int]]:
    """The nodes that compute with `value`, and at which input."""
    pending = [value]
    while pending:
        x = pending.pop()
        for node in x.users:
            if node.op in _PASSING and node.inputs[0] is x:
                pending.append(node.output)
            elif node.op not in ("Shape", "Size", "CastLike"):
                yield from ((node, n) for n, operand in enumerate(node.inputs) if operand is x)


def _angles(model: Model) -> set[Value]:
    """Tensors that are the only floats behind a sine or cosine: the frequencies of position embeddings."""
    behind: dict[Value, frozenset[Value]] = {}
    for value in model.values.values():
        if value.constant is not None and value.constant.size > 1 and value.dtype.is_float:
            behind[value] = frozenset([value])
    found: set[Value] = set()
    for node in model.graph.nodes:
        sources = set[Value]().union(*(behind.get(x, ()) for x in node.operands if node.op not in ("Shape", "Size")))
        behind.update(dict.fromkeys(node.outputs, frozenset(list(sources)[:2])))
        if node.op in ("Sin", "Cos") and len(sources) == 1:
            found |= sources
    return found


def find_weights(model: Model) -> list[str]:
    angles = _angles(model)
    names = []
    for name, constant in model.initializers.items():
        roles = list(uses(model.values[name]))
        if constant.dtype is not DType.FLOAT or not roles or model.values[name] in angles or _TABLE_NAME.search(name):
            continue
        if any(position in _FIXED.get(node.op, ()) for node, position in roles):
            continue
        is_in_layer = any(node.op in ("MatMul", "Gemm", "Conv", "ConvTranspose", "PRelu") for node, _ in roles)
        if constant.size <= 1 and not (constant.size and (is_in_layer or name.endswith(("bias", "weight")))):
            continue
        if len(constant.shape) > 1 and all(node.op in ("Add", "Sub", "Mul") for node, _ in roles):
            data = constant.read()
            if not np.all(np.abs(data) < 1e4) or np.array_equal(np.unique(data), [0, 1]):
                continue  # A mask.
        names.append(name)
    return names


def matching(model: Model, names: Sequence[str], patterns: Sequence[str], what: str) -> set[str]:
    """Exporters leave some weights without a name, so the names of the nodes that use one count too."""
    found: set[str] = set()
    for pattern in patterns:
        glob = pattern if "*" in pattern or "?" in pattern else f"*{pattern}*"
        matches = {
            name
            for name in names
            for alias in [name, *(node.name.replace("/", ".") for node, _ in uses(model.values[name]) if "::" in name)]
            if fnmatch.fnmatchcase(alias, glob)
        }
        if not matches:
            shown = ", ".join(map(repr, names[:: max(len(names) // 4, 1)][:5]))
            raise InvalidArgument(f"{what} {pattern!r} matches no weight. Their names are like {shown}.")
        found |= matches
    return found
