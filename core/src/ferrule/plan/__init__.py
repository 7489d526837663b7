"""Compiles a graph for a set of providers, and runs it."""

from ferrule.plan.compiler import Compiler
from ferrule.plan.program import Program
from ferrule.plan.steps import Run

__all__ = ["Compiler", "Program", "Run"]
