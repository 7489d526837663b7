"""Asks what a provider can run, from its manifest alone: no node, model or device is needed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats.upgrades import OPSETS
from ferrule.graph import OPERATORS, DType, decomposition
from ferrule.ops.control import CONTROL_FLOW
from ferrule.providers.manifest import Manifest, parse_type
from ferrule.providers.selection import require_provider

# Operators that are gone from ONNX, or whose name the importer changes.
RENAMED = {"Upsample": "Resize", "Scatter": "ScatterElements"}


def get_manifest(provider: str) -> Manifest:
    return require_provider(provider).manifest


def has_kernel(
    provider: str, op_type: str, domain: str = "", opset: int | None = None, types: Iterable[Any] | str = ()
) -> bool:
    """Whether the provider has a kernel of its own for this operator on each of these element types.

    `types` are those of the operator's data, as names, NumPy types or ONNX's codes. Without a kernel, a node may
    still run: in float32 between casts, or as the simpler operators that it decomposes into.
    """
    domain = "" if domain == "ai.onnx" else domain
    wanted = [element_type(found) for found in ([types] if isinstance(types, str) else types)]
    op = f"{domain}.{op_type}" if domain else RENAMED.get(op_type, op_type)
    return get_manifest(provider).has_kernel(op, wanted) and _is_defined(op_type, domain, opset, wanted)


def _is_defined(op_type: str, domain: str, opset: int | None, types: list[DType]) -> bool:
    """Whether ONNX has such a node. One kernel serves every version, since the importer upgrades the old ones."""
    if opset is None and not types:
        return True
    from onnx import defs

    newest = OPSETS.get(domain, 2**30)
    version = newest if opset is None else opset
    if version < 1 or not defs.has(op_type, domain):
        return version >= 1
    if version > newest or not defs.has(op_type, version, domain):
        return False
    schema = defs.get_schema(op_type, version, domain)
    data = schema.inputs[op_type == "Where"] if schema.inputs else schema.outputs[0]
    allowed = next((c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == data.type_str), None)
    return all(any(f"({dtype})" in spelt for spelt in allowed or [data.type_str]) for dtype in types)


def element_type(given: Any) -> DType:
    try:
        if isinstance(given, str):
            return parse_type(given)
        return DType(given) if isinstance(given, int) else DType.from_numpy(np.dtype(given))
    except (KeyError, TypeError, ValueError):
        raise InvalidArgument(f"{given!r} is not an element type, such as 'float', 'float16' or 'int64'") from None


def support(manifest: Manifest, op: str) -> str:
    """How an operator runs, as the tables of operators say it."""
    op = RENAMED.get(op, op)
    if op in manifest.kernels:
        types = manifest.kernels[op]
        if types is None:
            return "kernel"
        others = frozenset(DType) - types
        if 0 < len(others) < len(types):
            return f"kernel: all but {', '.join(map(str, sorted(others)))}"
        return f"kernel: {', '.join(map(str, sorted(types)))}"
    return "core" if op in CONTROL_FLOW else "decomposed" if op in decomposition else "none"


def known_operators() -> list[str]:
    """Those that a file may use."""
    return sorted(
        {*RENAMED, *(op for op in OPERATORS if not op.startswith("ferrule."))}, key=lambda op: ("." in op, op)
    )
