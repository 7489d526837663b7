"""Type rules and decompositions, by operator family. Importing this fills the tables in `ferrule.graph.rules`."""

from ferrule.graph.rules import OPERATORS, decomposition
from ferrule.ops import (  # noqa: F401
    activation,
    attention,
    control,
    conv,
    elementwise,
    experimental,
    index,
    linear,
    microsoft,
    ml,
    norm,
    old_opsets,
    optimizers,
    packing,
    quant,
    random,
    recurrent,
    reduce,
    resize,
    sequence,
    shape,
    signal,
    text,
    vision,
)

# The operators that have no decomposition and no body. A provider that runs them all runs every model.
PRIMITIVES = frozenset(OPERATORS.keys() - decomposition.keys() - control.CONTROL_FLOW)

__all__ = ["PRIMITIVES"]
