"""The options of a session and of a run, under onnxruntime's names."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.session.absent import with_advice


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@with_advice
@dataclass(slots=True, eq=False)
class SessionOptions:
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    enable_cpu_mem_arena: bool = True
    # These change nothing here.
    log_severity_level: int = -1
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, Any] = field(default_factory=dict, repr=False)
    _providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list, repr=False)
    _external_names: list[str] = field(default_factory=list, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _text(key, value)

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"SessionOptions does not have configuration with key: {key}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = _size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation.lower()] = _size(denotation, size)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replace an initializer by an `OrtValue` or an array."""
        self._initializers[name] = value.numpy() if hasattr(value, "numpy") else value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Supply initializers that the model keeps in external files. Those files need not exist."""
        if len(names) != len(values):
            raise InvalidArgument(f"there are {len(names)} names of initializers, but {len(values)} values")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
        self._external_names += names

    def add_provider(self, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        self._providers.append((provider_name, dict(provider_options)))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> None:
        raise Unsupported(
            f"'{path}' is a native library for onnxruntime, which Ferrule cannot load. "
            "Define its operators with ferrule.register_operator."
        )


class _StopFlag:
    """A boolean that lies in a word of its own, where native code can look at it during a run."""

    def __get__(self, options: RunOptions | None, owner: type | None = None) -> bool:
        return options is not None and bool(vars(options)["_stop"].value)

    def __set__(self, options: RunOptions, is_set: bool) -> None:
        word = vars(options).setdefault("_stop", ctypes.c_int64())
        word.value = bool(is_set)
        vars(options)["_stop_address"] = ctypes.addressof(word)


@dataclass(eq=False)
class RunOptions:
    terminate: bool = _StopFlag()  # type: ignore[assignment]
    # These change nothing here.
    only_execute_path_to_fetches: bool = False
    training_mode: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has a flag of its own."""
        return RunOptions, tuple(getattr(self, found.name) for found in fields(self))

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = _text(key, value)

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"RunOptions does not have configuration with key: {key}")
        return self._entries[key]

    def add_active_adapter(self, adapter: Any) -> None:
        raise Unsupported("Ferrule has no LoRA adapters. Feed the adapter's tensors as inputs, or merge them.")


def is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true")


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"the value of the entry '{key}' must be a string, such as '1', not {value!r}")
    return value


def _size(name: str, size: int) -> int:
    if not hasattr(size, "__index__") or size < 0:
        raise InvalidArgument(f"the dimension '{name}' cannot have the size {size!r}")
    return int(size)
