"""Type rules and decompositions, by operator family. Importing this fills the tables in `ferrule.graph.rules`."""

from ferrule.graph.rules import OPERATORS, decomposition
from ferrule.ops import activation, conv, elementwise, index, linear, norm, reduce, shape  # noqa: F401

# The operators that have no decomposition. A provider that runs them all runs every model.
PRIMITIVES = frozenset(OPERATORS.keys() - decomposition.keys())

__all__ = ["PRIMITIVES"]
