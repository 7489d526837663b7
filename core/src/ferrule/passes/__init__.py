"""Rewrites of typed graphs. They produce only standard ONNX operators, so the result can be saved."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule import debug
from ferrule.graph import Graph
from ferrule.passes.cleanup import cleanup
from ferrule.passes.driver import ANY, Rewrites, apply, decompose
from ferrule.passes.duplicates import merge_duplicates
from ferrule.passes.folding import fold
from ferrule.passes.fusions import fusions
from ferrule.passes.half_precision import fits_narrow, stated_precision, wants_narrow
from ferrule.passes.matching import permutation
from ferrule.passes.narrowing import narrowing

__all__ = [
    "ANY",
    "Rewrites",
    "apply",
    "decompose",
    "fits_narrow",
    "fold",
    "optimize",
    "permutation",
    "simplify",
    "stated_precision",
    "wants_narrow",
]

# Merging duplicates exposes rewrites, and rewrites expose duplicates. Real graphs settle in two or three rounds.
MAX_ROUNDS = 6


def optimize(graph: Graph, level: int, extra: Sequence[Rewrites] = ()) -> None:
    """Level 1 folds constants and removes needless work. Level 2 and above also fuse."""
    if level >= 1:
        simplify(graph, *((fusions, narrowing) if level >= 2 else ()), *extra)


def simplify(graph: Graph, *groups: Rewrites) -> None:
    """Fold, clean up and merge, together with `groups`, until nothing changes."""
    budget = debug.rewrite_limit()
    budget -= merge_duplicates(graph, budget)
    for _ in range(MAX_ROUNDS):
        budget -= apply(graph, fold, cleanup, *groups, limit=budget)
        merged = merge_duplicates(graph, budget)
        if merged == 0:
            break
        budget -= merged
