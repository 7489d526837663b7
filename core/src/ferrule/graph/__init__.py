"""The graph that passes and providers work on."""

from ferrule.graph import dims
from ferrule.graph.builder import Builder
from ferrule.graph.checker import Checker, NeedsExample, is_static
from ferrule.graph.constants import Constant
from ferrule.graph.constraints import WrongGuess, eq, le, lt, ne
from ferrule.graph.dims import Dim, Expr, Shape, Sizes
from ferrule.graph.graphs import Evaluator, Graph
from ferrule.graph.nodes import Node, Value
from ferrule.graph.rules import OPERATORS, Table, composite, decomposition, type_rule, value_rule
from ferrule.graph.types import (
    UNKNOWN,
    Array,
    DType,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    UnknownType,
)

__all__ = [
    "OPERATORS",
    "UNKNOWN",
    "Array",
    "Builder",
    "Checker",
    "Constant",
    "DType",
    "Dim",
    "Evaluator",
    "Expr",
    "Graph",
    "MapType",
    "NeedsExample",
    "Node",
    "OptionalType",
    "SequenceType",
    "Shape",
    "Sizes",
    "Table",
    "TensorType",
    "Type",
    "UnknownType",
    "Value",
    "WrongGuess",
    "composite",
    "decomposition",
    "dims",
    "eq",
    "is_static",
    "le",
    "lt",
    "ne",
    "type_rule",
    "value_rule",
]
