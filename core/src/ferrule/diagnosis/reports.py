"""The parts of an explanation."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.plan.callees import PlacedNode
from ferrule.providers.contract import KernelTime


@dataclass(frozen=True)
class SegmentReport:
    provider: str  # "core" for control flow.
    nodes: list[PlacedNode]
    kernels: list[KernelTime]  # What the provider launches, if it tells.


@dataclass(frozen=True)
class CopyReport:
    value: str
    source: str
    target: str
    before: int  # The number of the segment that reads it, or the one after the last for an output.


@dataclass(frozen=True)
class NodeReport:
    """One of the user's nodes. `providers` is empty if nothing runs for it."""

    name: str
    op: str
    providers: tuple[str, ...]
    segments: tuple[int, ...]
    runs_as: str
    reason: str
