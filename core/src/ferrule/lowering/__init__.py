"""What compiling providers share: `prepare` a graph, `lower` it to steps of kernels, and `assemble` a module."""

from ferrule.lowering import elementwise  # noqa: F401
from ferrule.lowering.assemble import Arguments, assemble, constants_of
from ferrule.lowering.body import Body
from ferrule.lowering.canonical import canonical
from ferrule.lowering.groups import Group
from ferrule.lowering.kernels import Attention, Matrix, Nest, Product, Step, Store, volume
from ferrule.lowering.lower import Lowered, lower
from ferrule.lowering.memory import Buffer, View, estimate
from ferrule.lowering.rewrites import prepare
from ferrule.lowering.scalars import Loops, Scalar
from ferrule.lowering.schedule import Backend, NodeRule, Schedule
from ferrule.lowering.support import can_lower

__all__ = [
    "Arguments",
    "Attention",
    "Backend",
    "Body",
    "Buffer",
    "Group",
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
    "assemble",
    "can_lower",
    "canonical",
    "constants_of",
    "estimate",
    "lower",
    "prepare",
    "volume",
]  # fmt: skip
