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
    return get_manifest(provider).has_kernel(op, wanted) and (opset is None or exists_at(op_type, domain, opset))


def exists_at(op_type: str, domain: str, opset: int) -> bool:
    """One kernel serves every version of an operator, since the importer upgrades the old ones."""
    from onnx import defs

    if not defs.has(op_type, domain):
        return opset >= 1
    return 1 <= opset <= OPSETS.get(domain, opset) and defs.has(op_type, opset, domain)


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
        return "kernel" if types is None else f"kernel: {', '.join(map(str, sorted(types)))}"
    return "core" if op in CONTROL_FLOW else "decomposed" if op in decomposition else "none"


def known_operators() -> list[str]:
    """Those that a file may use."""
    return sorted(
        {*RENAMED, *(op for op in OPERATORS if not op.startswith("ferrule."))}, key=lambda op: ("." in op, op)
    )
