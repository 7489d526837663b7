"""Ferrule runs ONNX models, with the Python API of onnxruntime."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ferrule.locks import no_fork

if TYPE_CHECKING:
    from ferrule import errors
    from ferrule.compat import replace_onnxruntime
    from ferrule.providers.custom import register_operator
    from ferrule.providers.discovery import register_provider, unregister_provider
    from ferrule.providers.query import get_manifest, has_kernel
    from ferrule.providers.selection import get_available_providers
    from ferrule.seeds import set_seed
    from ferrule.session.binding import IOBinding
    from ferrule.session.environment import (
        disable_telemetry_events,
        enable_telemetry_events,
        get_all_providers,
        get_build_info,
        get_device,
        get_version_string,
        has_collective_ops,
        preload_dlls,
        set_default_logger_severity,
        set_default_logger_verbosity,
        set_global_thread_pool_sizes,
    )
    from ferrule.session.metadata import ModelMetadata, NodeArg
    from ferrule.session.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from ferrule.session.session import InferenceSession, load_model
    from ferrule.session.values import OrtValue, copy_tensors

__version__ = "0.3.1"

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession", "ModelMetadata",
    "NodeArg", "OrtValue", "RunOptions", "SessionOptions", "copy_tensors", "disable_telemetry_events",
    "enable_telemetry_events", "errors", "get_all_providers", "get_available_providers", "get_build_info", "get_device",
    "get_manifest", "get_version_string", "has_collective_ops", "has_kernel", "load_model", "preload_dlls",
    "register_operator", "register_provider", "replace_onnxruntime", "set_default_logger_severity",
    "set_default_logger_verbosity", "set_global_thread_pool_sizes", "set_seed", "unregister_provider",
]  # fmt: skip

# Each name is imported on first use, so that listing providers or printing help does not load the compiler.
_HOMES = {
    "compat": ("replace_onnxruntime",),
    "providers.query": ("get_manifest", "has_kernel"),
    "providers.custom": ("register_operator",),
    "providers.discovery": ("register_provider", "unregister_provider"),
    "providers.selection": ("get_available_providers",),
    "session.binding": ("IOBinding",),
    "seeds": ("set_seed",),
    "session.environment": (
        "disable_telemetry_events",
        "enable_telemetry_events",
        "get_all_providers",
        "get_build_info",
        "get_device",
        "get_version_string",
        "has_collective_ops",
        "preload_dlls",
        "set_default_logger_severity",
        "set_default_logger_verbosity",
        "set_global_thread_pool_sizes",
    ),
    "session.metadata": ("ModelMetadata", "NodeArg"),
    "session.options": ("ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"),
    "session.session": ("InferenceSession", "load_model"),
    "session.values": ("OrtValue", "copy_tensors"),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("backend", "errors"):
            return importlib.import_module(f"ferrule.{name}")
        for home, names in _HOMES.items():
            if name in names:
                with no_fork:
                    globals()[name] = found = getattr(importlib.import_module(f"ferrule.{home}"), name)
                return found
        absent = importlib.import_module("ferrule.session.absent")
        if name in absent.ADVICE:
            raise absent.refusal(name)
        raise AttributeError(f"module 'ferrule' has no attribute '{name}'")
