"""LabelEncoder and OneHotEncoder of numbers, as loop nests that look their input up in a constant table."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from ferrule.graph import Array, Builder, Constant, DType, Node, Value
from ferrule.lowering import COMPUTED, Body, Scalar, Schedule, View, scalars
from ferrule.ops import label_table
from ferrule.passes import Rewrites
from ferrule_ep_cpu.kernels.elements import sort_key
from ferrule_ep_cpu.numpy_ops.table import checker

LABEL_ENCODER = "ai.onnx.ml.LabelEncoder"
ONE_HOT_ENCODER = "ai.onnx.ml.OneHotEncoder"

# Keys that span at most this many numbers for each one index the table themselves.
_DENSE_SPAN = 8
_MAX_EVICTIONS = 200

string_categories = Rewrites("string categories")


@string_categories(ONE_HOT_ENCODER)
def number_the_strings(g: Builder, node: Node) -> Value | None:
    """Only the look-up stays in Python. An error must name the string, so a node that can fail stays whole."""
    names = node.attributes["cats_strings"]
    if not names or not node.attributes["zeros"]:
        return None
    numbers = range(len(names))
    (positions,) = g.emit(LABEL_ENCODER, node.operands[0], keys_strings=names, values_int64s=numbers, default_int64=-1)
    return g.emit(ONE_HOT_ENCODER, positions, cats_int64s=numbers)[0]


def takes_labels(node: Node) -> bool:
    dtype = node.operands[0].dtype
    if dtype not in COMPUTED or node.output.dtype not in COMPUTED:
        return False
    keys, _ = label_table(checker(node), node.attributes)
    are_whole = all(found.kind == "i" for found in (dtype.numpy, keys.dtype))
    return len(keys) > 0 and (are_whole or (dtype.is_float and keys.dtype == dtype.numpy))


def takes_categories(node: Node) -> bool:
    return node.operands[0].dtype in COMPUTED


def lower_labels(schedule: Schedule, node: Node) -> list[View]:
    (x,) = node.operands
    keys, values = label_table(checker(node), node.attributes)
    target = schedule.destination(node.output, schedule.view(x).order)
    body = schedule.body()
    loops, index = body.loops(x.shape, target.order)
    value = _look_up(body, sort_key(body.at(x, index)).cast(DType.INT64), _sort_keys(keys), values)
    schedule.add_nest(body, loops, [body.store(target, index, value)], [node])
    return [target]


def lower_categories(schedule: Schedule, node: Node) -> list[View]:
    (x,) = node.operands
    categories = node.attributes["cats_int64s"]
    positions = View.new(DType.INT32, x.shape)
    body = schedule.body()
    loops, index = body.loops(x.shape)
    number = body.at(x, index)
    key = number.cast(DType.INT64)
    if x.dtype.is_float:  # What a cast makes of NaN or of a huge number is undefined.
        key = scalars.select(abs(number) < 2.0**63, key, -(2**63))
    position = _look_up(body, key, categories, np.arange(len(categories) + 1, dtype=np.int32))
    if not node.attributes["zeros"]:
        check = body.checked(node, "category", key, position < len(categories), operand=0)
        position = scalars.make("after", position.dtype, (check, position))
    schedule.add_nest(body, loops, [body.store(positions, index, position)], [node])

    target = schedule.destination(node.output)
    body = schedule.body()
    loops, index = body.loops(node.output.shape)
    columns = View.of(Constant.of(np.arange(len(categories), dtype=np.int32)))
    is_hot = body.load(positions, index[:-1]).equals(body.load(columns, index[-1:]))
    schedule.add_nest(body, loops, [body.store(target, index, scalars.select(is_hot, 1, 0))], [node])
    return [target]


def _sort_keys(keys: Array) -> list[int]:
    """What `sort_key` gives for signed integers, float32 and float64."""
    if keys.dtype.kind == "f":
        whole = f"i{keys.itemsize}"
        nan = np.array(np.inf, keys.dtype).view(whole) + 1
        size = np.abs(keys).view(whole)
        keys = np.where(np.isnan(keys), nan, np.where(np.signbit(keys), -size, size))
    return [int(key) for key in keys.tolist()]


def _look_up(body: Body, x: Scalar, keys: Sequence[int], values: Array) -> Scalar:
    """The value of the last key that equals `x`. The one value past the keys is the default."""
    positions = {key: position for position, key in enumerate(keys)}
    default = len(keys)
    lowest = min(positions)
    span = max(positions) - lowest + 1
    if span <= _DENSE_SPAN * len(positions):
        table = np.full(span + 1, default)
        table[[key - lowest for key in positions]] = list(positions.values())
        distance = (x - lowest).bitcast(DType.UINT64)  # Below the lowest key, it wraps around.
        return _entry(body, values[table], scalars.apply("min", distance, span))
    multipliers, shift, slots = _cuckoo_table(list(positions))
    stored = np.array(slots, np.int64)
    slot = scalars.const(len(slots), DType.UINT64)
    for multiplier in multipliers:
        candidate = (x.bitcast(DType.UINT64) * multiplier) >> shift
        slot = scalars.select(_entry(body, stored, candidate).equals(x), candidate, slot)
    return _entry(body, values[[*map(positions.__getitem__, slots), default]], slot)


def _entry(body: Body, table: Array, position: Scalar) -> Scalar:
    return body.load(View.of(Constant.of(table)), [body.bind(position)])


def _cuckoo_table(keys: list[int]) -> tuple[tuple[int, int], int, list[int]]:
    """Two multipliers, a shift and the slots. Each key is in a slot that the top bits of one of its products name."""
    draw = random.Random(0)
    attempt = 0
    while True:
        bits = (3 * len(keys)).bit_length() + attempt // 8
        multipliers = draw.getrandbits(64) | 1, draw.getrandbits(64) | 1
        if (taken := _place(keys, multipliers, 64 - bits)) is not None:
            # A spare slot repeats a key, so no number has to mean "empty".
            return multipliers, 64 - bits, [taken.get(slot, keys[0]) for slot in range(1 << bits)]
        attempt += 1


def _place(keys: list[int], multipliers: tuple[int, int], shift: int) -> dict[int, int] | None:
    """The key in each slot that has one, or None if keys keep evicting each other."""
    taken: dict[int, int] = {}
    for key in keys:
        homeless = key
        slot = -1
        for _ in range(_MAX_EVICTIONS):
            first, second = (homeless * multiplier % 2**64 >> shift for multiplier in multipliers)
            slot = second if slot == first else first
            if slot not in taken:
                taken[slot] = homeless
                break
            homeless, taken[slot] = taken[slot], homeless
        else:
            return None
    return taken
