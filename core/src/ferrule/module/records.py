"""The dataclasses that a stored module may hold. Reading one can build nothing else."""

from __future__ import annotations

from typing import TypeVar

Class = TypeVar("Class", bound=type)

RECORDS: dict[str, type] = {}


def record(kind: Class) -> Class:
    """Let a dataclass be stored, by the arguments of its constructor."""
    if RECORDS.setdefault(kind.__name__, kind) is not kind:
        raise ValueError(f"two records are named {kind.__name__}")
    return kind
