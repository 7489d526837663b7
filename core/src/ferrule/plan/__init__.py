"""Compiles a graph for a set of providers, and picks the module for each run. A stored plan needs no `compiler`."""

from ferrule.plan.program import Program

__all__ = ["Program"]
