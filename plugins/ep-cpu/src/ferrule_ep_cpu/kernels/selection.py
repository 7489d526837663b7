"""TopK, with a heap of the best so far. An entry is one int64: an element's rank above its inverted position."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import Dim, DType, Node
from ferrule.lowering import Loops, Scalar, Schedule, Store, View, scalars, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel, generates
from ferrule_ep_cpu.llvm.ir import Val

_GRAIN = 4096
_LOW = 2**32 - 1
_RANKED = (DType.FLOAT, DType.INT32, DType.INT16, DType.INT8, DType.UINT16, DType.UINT8)


@dataclass(frozen=True)
class TopK:
    rows: Loops
    along: Loops  # Its counter is a position in the input for `rank`, and in the results for `stores`.
    count: Dim
    rank: Scalar  # An int32 that is greater for an element that comes earlier.
    stores: tuple[Store, ...]  # Their `acc` is the chosen element's position.


def takes_top_k(node: Node) -> bool:
    x = node.operands[0]
    return x.dtype in _RANKED and len(node.outputs) == 2


def lower_top_k(schedule: Schedule, node: Node) -> list[View]:
    x, body = schedule.view(node.operands[0]), schedule.body()
    axis, targets = node.attributes["axis"] % len(x.shape), [schedule.destination(y) for y in node.outputs]
    rows, outer = body.loops([1 if n == axis else size for n, size in enumerate(x.shape)])
    along, position = body.loop(x.shape[axis])

    def index(at: Dim) -> tuple[Dim, ...]:
        return (*outer[:axis], at, *outer[axis + 1 :])

    # Positions are kept in 32 bits.
    length = body.index(x.shape[axis])
    element = body.load(x, index(position))
    element = scalars.select(body.checked(node, length, length <= _LOW, _LOW) > 0, element, element)
    if x.dtype is DType.FLOAT:
        bits = (element + 0.0).bitcast(DType.INT32)  # Adding zero makes -0.0 equal to 0.0.
        element = scalars.select(element.equals(element), scalars.select(bits < 0, bits ^ 2**31 - 1, bits), 2**31 - 1)
    rank, chosen = element.cast(DType.INT32), scalars.accumulator(DType.INT64)
    found = body.load(x, index(body.bind(chosen))), chosen
    stores = tuple(body.store(target, index(position), y) for target, y in zip(targets, found, strict=True))
    kernel = TopK(rows, along, node.output.shape[axis], rank if node.attributes["largest"] else ~rank, stores)
    schedule.add(body.step(kernel, [node], 32 * node.operands[0].size))
    return targets


@generates(TopK)
def generate_top_k(k: Kernel, top: TopK) -> None:
    rows, length, count = k.dim(volume(top.rows)), k.dim(volume(top.along)), k.dim(top.count)
    per_task = k.ceildiv(_GRAIN, length)
    first = k.tasks(k.select(count > 0, k.ceildiv(rows, per_task), 0)) * per_task
    heap, emitter, counter = k.scratch(8 * (top.count + 2)), Emitter(k), top.along[0][0]

    def entry(n: Val | int) -> Val:
        return k.load(heap.at(n, "i64"), "i64")

    def replace_worst(new: Val, size: Val) -> None:
        """The root is entry 1, and no entry is better than its children."""
        hole = k.variable(1)
        with k.forever() as stop_if:
            left = hole.get() * 2
            stop_if(left > size)
            child = left + ((left < size) & (entry(left + 1) < entry(left))).convert("zext", "i64")
            stop_if(entry(child) >= new)
            k.store(heap.at(hole.get(), "i64"), entry(child))
            hole.set(child)
        k.store(heap.at(hole.get(), "i64"), new)

    with k.points(top.rows, first, k.min(first + per_task, rows)) as (_, counters):
        with k.loop(1, count + 2) as n:
            k.store(heap.at(n, "i64"), -(2**63))
        with k.loop(0, length) as position:
            rank = emitter.value(top.rank, Point(counters).along(counter, position, 1))
            new = (rank.convert("sext", "i64") << 32) | ((position & _LOW) ^ _LOW)
            with k.when(new > entry(1)):
                replace_worst(new, count)
        with k.loop(0, count) as done:
            chosen, last = k.min(~entry(1) & _LOW, length - 1), count - done - 1
            for store in top.stores:
                emitter.store(store, Point(counters).along(counter, last, 1, chosen))
            replace_worst(entry(last + 1), last)
