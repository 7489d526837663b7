"""What compiling providers share: `prepare` a graph, `lower` it to steps of kernels, and `assign_slots`."""

from ferrule.lowering import elementwise  # noqa: F401
from ferrule.lowering.body import Body
from ferrule.lowering.groups import Group
from ferrule.lowering.kernels import Attention, Matrix, Nest, Product, Step, Store, volume
from ferrule.lowering.lower import lower
from ferrule.lowering.memory import Buffer, View, estimate
from ferrule.lowering.rewrites import prepare
from ferrule.lowering.scalars import Loops, Scalar
from ferrule.lowering.schedule import Schedule
from ferrule.lowering.slots import Slots, assign_slots
from ferrule.lowering.support import can_lower

__all__ = [
    "Attention", "Body", "Buffer", "Group", "Loops", "Matrix", "Nest", "Product", "Scalar", "Schedule", "Slots", "Step",
    "Store", "View", "assign_slots", "can_lower", "estimate", "lower", "prepare", "volume",
]  # fmt: skip
