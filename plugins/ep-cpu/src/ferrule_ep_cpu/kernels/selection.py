"""TopK, with a heap of the best so far, whose root is the worst of them."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import Dim, DType, Node
from ferrule.lowering import Loops, Scalar, Schedule, Store, View, scalars, volume
from ferrule.ops import with_size
from ferrule_ep_cpu.kernels.elements import sort_key
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.sorting import Heap, key_of, make_entry, position_of, ranked_length
from ferrule_ep_cpu.llvm.ir import Val

_GRAIN = 4096


@dataclass(frozen=True)
class TopK:
    rows: Loops
    along: Loops  # Its counter is a position in the input for `key`, and in the results for `stores`.
    length: Scalar  # Of `along`, checked.
    count: Dim
    key: Scalar  # Less for an element that comes earlier.
    stores: tuple[Store, ...]  # Their `acc` is the chosen element's position.


def lower_top_k(schedule: Schedule, node: Node) -> list[View]:
    x = schedule.view(node.operands[0])
    axis = node.attributes["axis"] % len(x.shape)
    targets = [schedule.destination(y) for y in node.outputs]
    body = schedule.body()
    rows, outer = body.loops(with_size(x.shape, axis, 1))
    along, position = body.loop(x.shape[axis])
    index = with_size(outer, axis, position)
    key = sort_key(body.load(x, index))
    chosen = scalars.accumulator(DType.INT64)
    found = body.load(x, with_size(outer, axis, body.bind(chosen))), chosen
    stores = tuple(body.store(target, index, y) for target, y in zip(targets, found, strict=False))
    length = ranked_length(body, node, x.shape[axis])
    kernel = TopK(rows, along, length, targets[0].shape[axis], ~key if node.attributes["largest"] else key, stores)
    schedule.add(body.step(kernel, [node], 32 * node.operands[0].size))
    return targets


def generate_top_k(k: Kernel, top: TopK) -> None:
    rows = k.dim(volume(top.rows))
    count = k.dim(top.count)
    per_task = k.ceildiv(_GRAIN, k.dim(volume(top.along)))
    first = k.tasks(k.select(count > 0, k.ceildiv(rows, per_task), 0)) * per_task
    emitter = Emitter(k)
    length = emitter.value(top.length, Point())
    heap = Heap(k, top.count, top.key.dtype)
    counter = top.along[0][0]

    with k.points(top.rows, first, k.min(first + per_task, rows)) as (_, counters):

        def keys(position: Val, lanes: int = 1) -> Val:
            return emitter.value(top.key, Point(counters).along(counter, position, lanes)).splat(lanes)

        with k.loop(0, count) as position:
            heap.entries[position + 1] = make_entry(keys(position), position)
        heap.arrange(count)
        for start, lanes in k.vectors(count, length, k.target.lanes):
            with k.true_lanes(keys(start, lanes) < key_of(heap.entries[1])) as lane:
                new = make_entry(keys(start + lane), start + lane)
                with k.when(new < heap.entries[1]):
                    heap.sink(new, count)
        with k.loop(0, count) as done:
            chosen = position_of(heap.pop(count - done))
            for store in top.stores:
                emitter.store(store, Point(counters).along(counter, count - done - 1, 1, chosen))
