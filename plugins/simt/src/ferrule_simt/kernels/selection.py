"""TopK. A group takes a row, and in each round finds the best element after the last round's."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import Dim, DType, Node, dims
from ferrule.lowering import Loops, Scalar, Schedule, Store, View, scalars, volume
from ferrule_simt.calls import Algorithm
from ferrule_simt.expressions import Team, replace_sum, store, value, variable, with_sum
from ferrule_simt.source import Source
from ferrule_simt.target import SimtTarget

RANKED = frozenset({DType.FLOAT, DType.INT32, DType.INT16, DType.INT8, DType.UINT16, DType.UINT8})
_LONGEST = 2**32 - 2  # A position takes the low half of a key.
_SHORT = 64  # One work-item takes a row of up to this length alone.
_LARGEST_RANK = 2**31 - 1  # That of NaN.
_POSITION_MASK = 2**32 - 1


@dataclass(frozen=True)
class SimtTopK:
    rows: Loops
    places: Loops
    length: Dim
    best: Scalar  # The greatest key under `acc`. A key is an element's rank above its position from the end.
    stores: tuple[Store, ...]  # Their `acc` is the chosen key.


def takes_top_k(node: Node) -> bool:
    return node.operands[0].dtype in RANKED and len(node.outputs) == 2


def lower_top_k(schedule: Schedule, node: Node) -> list[View]:
    x = schedule.view(node.operands[0])
    body = schedule.body()
    axis = node.attributes["axis"] % len(x.shape)
    targets = [schedule.destination(y) for y in node.outputs]
    rows, outer = body.loops([1 if n == axis else size for n, size in enumerate(x.shape)])
    along, position = body.loop(x.shape[axis])
    places, place = body.loop(node.output.shape[axis])

    def index(at: Dim) -> tuple[Dim, ...]:
        return (*outer[:axis], at, *outer[axis + 1 :])

    element = body.load(x, index(position))
    length = body.index(x.shape[axis])
    if x.dtype is DType.FLOAT:
        bits = scalars.select(element.equals(0), 0, element.bitcast(DType.INT32))  # -0.0 ranks as 0.0.
        element = scalars.select(
            element.equals(element), scalars.select(bits < 0, bits ^ _LARGEST_RANK, bits), _LARGEST_RANK
        )
    rank = element.cast(DType.INT32)
    earlier = scalars.accumulator(DType.INT64)
    key = ((rank if node.attributes["largest"] else ~rank).cast(DType.INT64) << 32) | body.index(_LONGEST - position)
    best = scalars.reduce("max", scalars.select(key < earlier, key, scalars.identity("max", DType.INT64)), along)
    is_short = body.checked(node, "ranking", length, length <= _LONGEST, _LONGEST).equals(length)
    chosen = scalars.select(is_short, _LONGEST - (earlier & _POSITION_MASK), 0)
    found = body.load(x, index(body.bind(chosen))), chosen
    stores = tuple(body.store(target, index(place), y) for target, y in zip(targets, found, strict=True))
    kernel = SimtTopK(rows, places, x.shape[axis], best, stores)
    schedule.add(body.step(kernel, [node], node.operands[0].size * volume(places)))
    return targets


def top_k_algorithms(top: SimtTopK, target: SimtTarget) -> list[Algorithm]:
    k = Source(target, "top", target.group_size)
    rows = volume(top.rows)
    count = volume(top.places)
    is_alone = dims.is_nonnegative(_SHORT - top.length)
    row = k.let("i64", f"group * {k.group_size} + lane" if is_alone else "group", "row")
    if is_alone:
        k.line(f"if ({row} >= {k.dim(rows)}) return;")
    at = k.decode(top.rows, row)
    earlier = k.let("wide", value(k, scalars.identity("min", DType.INT64), at), "earlier")
    with k.loop(0, k.dim(count)) as place:
        best = value(k, replace_sum(top.best, variable(earlier, DType.INT64)), at, None if is_alone else Team())
        k.line(f"{earlier} = {best};")
        with k.block("" if is_alone else "if (lane == 0)"):
            store(k, [with_sum(s, variable(best, DType.INT64)) for s in top.stores], at | {top.places[0][0]: place})
    groups = dims.ceildiv(rows, k.group_size) if is_alone else rows
    return [Algorithm("selection", (k.finish(groups * dims.minimum(count, 1)),))]
