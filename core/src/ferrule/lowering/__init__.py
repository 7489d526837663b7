"""For providers that generate code: `prepare` a graph, `lower` it to steps of kernels, and `assemble` a module.

A provider's own rule for a node or a `Group` adds steps to the `Schedule`, and writes their expressions with a `Body`.
"""

from ferrule.lowering.elements.body import Body, element_rule
from ferrule.lowering.elements.indexing import after_checks
from ferrule.lowering.elements.reductions import (
    COMBINERS,
    ROW_OPERATORS,
    layout_of,
    reduced_count,
    window_of,
    window_source,
)
from ferrule.lowering.ir import maths, scalars
from ferrule.lowering.ir.canonical import canonical
from ferrule.lowering.ir.kernels import Attention, Matrix, Nest, Product, Step, Store, volume
from ferrule.lowering.ir.memory import LogicalBuffer, View
from ferrule.lowering.ir.scalars import Loops, Scalar
from ferrule.lowering.operators import NARROW_CONV, NARROW_PRODUCT, SOFTMAX_PRODUCT
from ferrule.lowering.rewrites.coded_weights import CodedMatrix
from ferrule.lowering.rewrites.integer_matmul import narrow_matmul, zero_point_of
from ferrule.lowering.rewrites.prepare import FEW_CHANNELS, prepare
from ferrule.lowering.scheduling.assemble import Arguments, assemble, constants_of
from ferrule.lowering.scheduling.groups import Group
from ferrule.lowering.scheduling.lower import MOST_ELEMENTS, Lowered, lower
from ferrule.lowering.scheduling.nests import by_cost, channels_last, lower_nest
from ferrule.lowering.scheduling.products import lower_product, multiply
from ferrule.lowering.scheduling.schedule import Backend, NodeRule, Schedule
from ferrule.lowering.support import COMPUTED, LOWERED, MOVERS, STORED, can_lower

__all__ = [
    "COMBINERS",
    "COMPUTED",
    "FEW_CHANNELS",
    "LOWERED",
    "MOST_ELEMENTS",
    "MOVERS",
    "NARROW_CONV",
    "NARROW_PRODUCT",
    "ROW_OPERATORS",
    "SOFTMAX_PRODUCT",
    "STORED",
    "Arguments",
    "Attention",
    "Backend",
    "Body",
    "CodedMatrix",
    "Group",
    "LogicalBuffer",
    "Loops",
    "Lowered",
    "Matrix",
    "Nest",
    "NodeRule",
    "Product",
    "Scalar",
    "Schedule",
    "Step",
    "Store",
    "View",
    "after_checks",
    "assemble",
    "by_cost",
    "can_lower",
    "canonical",
    "channels_last",
    "constants_of",
    "element_rule",
    "layout_of",
    "lower",
    "lower_nest",
    "lower_product",
    "maths",
    "multiply",
    "narrow_matmul",
    "prepare",
    "reduced_count",
    "scalars",
    "volume",
    "window_of",
    "window_source",
    "zero_point_of",
]
