"""Compiles a graph for a set of providers, and runs it. A stored plan runs without importing `compiler`."""

from ferrule.plan.program import Program
from ferrule.plan.steps import Run

__all__ = ["Program", "Run"]
