"""Decides which provider runs each node, and groups the nodes into segments."""

from ferrule.partition.outcome import Outcome
from ferrule.partition.placement import ENGINE, RUN_BY_CORE, Placement, place, widen_for
from ferrule.partition.segments import Segment, segments

__all__ = ["ENGINE", "RUN_BY_CORE", "Outcome", "Placement", "Segment", "place", "segments", "widen_for"]
