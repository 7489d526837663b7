"""Which of a run's inputs and targets share memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def overlapping(spans: Sequence[tuple[Any, Any] | None]) -> list[list[int]]:
    """For each (start, end), the positions of all those that a chain of overlaps joins it to."""
    clusters = [[n] for n in range(len(spans))]
    cluster: list[int] = []
    end = None
    for (start, stop), n in sorted((span, n) for n, span in enumerate(spans) if span is not None):
        if end is None or start >= end:
            cluster = []
        cluster.append(n)
        clusters[n] = cluster
        end = stop if end is None else max(end, stop)
    return clusters
