"""Ferrule runs ONNX models, with the Python API of onnxruntime."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrule import errors
    from ferrule.compat import replace_onnxruntime
    from ferrule.providers.custom import register_operator
    from ferrule.providers.discovery import register_provider, unregister_provider
    from ferrule.providers.query import get_manifest, has_kernel
    from ferrule.providers.selection import get_available_providers
    from ferrule.session.binding import IOBinding
    from ferrule.session.environment import get_all_providers, get_device, set_default_logger_severity
    from ferrule.session.metadata import ModelMetadata, NodeArg
    from ferrule.session.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from ferrule.session.session import InferenceSession, load_model
    from ferrule.session.values import OrtValue

__version__ = "0.1.1"

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession", "ModelMetadata",
    "NodeArg", "OrtValue", "RunOptions", "SessionOptions", "errors", "get_all_providers", "get_available_providers",
    "get_device", "get_manifest", "has_kernel", "load_model", "register_operator", "register_provider",
    "replace_onnxruntime", "set_default_logger_severity", "unregister_provider",
]  # fmt: skip

# Each name is imported on first use, so that listing providers or printing help does not load the compiler.
_HOMES = {
    "compat": ("replace_onnxruntime",),
    "providers.query": ("get_manifest", "has_kernel"),
    "providers.custom": ("register_operator",),
    "providers.discovery": ("register_provider", "unregister_provider"),
    "providers.selection": ("get_available_providers",),
    "session.binding": ("IOBinding",),
    "session.environment": ("get_all_providers", "get_device", "set_default_logger_severity"),
    "session.metadata": ("ModelMetadata", "NodeArg"),
    "session.options": ("ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"),
    "session.session": ("InferenceSession", "load_model"),
    "session.values": ("OrtValue",),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("backend", "errors"):
            return importlib.import_module(f"ferrule.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = found = getattr(importlib.import_module(f"ferrule.{home}"), name)
                return found
        raise AttributeError(f"module 'ferrule' has no attribute '{name}'")
