"""Decides which provider runs each node, and groups the nodes into segments."""

from ferrule.partition.placement import Placement, place, widen_for
from ferrule.partition.segments import Segment, segments

__all__ = ["Placement", "Segment", "place", "segments", "widen_for"]
