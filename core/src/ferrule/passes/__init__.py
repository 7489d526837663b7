"""Rewrites of typed graphs."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.graph import Graph
from ferrule.passes.driver import Rewrites, apply


def optimize(graph: Graph, level: int, extra: Sequence[Rewrites] = ()) -> None:
    if level:
        apply(graph, *extra)
