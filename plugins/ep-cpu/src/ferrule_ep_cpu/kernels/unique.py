"""Unique. A hash table groups equal rows in the order of their first appearance, and only the groups are sorted."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import Dim, DType, Node, dims
from ferrule.lowering import Schedule, View
from ferrule_ep_cpu.kernels.elements import sort_key
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.masks import flattened, gather_along
from ferrule_ep_cpu.kernels.sorting import Array, key_of, make_entry, merge_sort, position_of
from ferrule_ep_cpu.llvm.ir import Val

_SPREAD = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio.
_FIRST_BITS = 8  # The table grows with the groups, so that a few of them stay in the cache.


@dataclass(frozen=True)
class GroupRows:
    """Its slots are dense int64s: keys [rows, width]; first rows, inverse and counts [rows]; the total."""

    rows: Dim
    width: Dim
    is_sorted: bool


def lower_unique(schedule: Schedule, node: Node) -> list[View]:
    x = schedule.view(node.operands[0])
    axis = node.attributes["axis"]
    if axis is None:
        x = flattened(schedule, x, node)
    axis = (axis or 0) % len(x.shape)
    others = [n for n in range(len(x.shape)) if n != axis]
    rows = x.shape[axis]
    count = node.outputs[0].shape[axis]

    keys = View.new(DType.INT64, x.shape, [axis, *others])
    body = schedule.body()
    loops, index = body.loops(x.shape, keys.order)
    schedule.add_nest(body, loops, [body.store(keys, index, sort_key(body.load(x, index)).cast(DType.INT64))], [node])

    first, inverse, counts = (View.new(DType.INT64, [rows]) for _ in range(3))
    total = View.new(DType.INT64, ())
    body = schedule.body()
    for view in (keys, first, inverse, counts, total):
        body.locate(view, [0] * len(view.shape))
    kernel = GroupRows(rows, dims.product(x.shape[n] for n in others), bool(node.attributes["sorted"]))
    schedule.add(body.step(kernel, [node], 32 * dims.product(x.shape)))
    schedule.read_size(count, total, node)

    first, counts = (View.dense(view.buffer, [count]) for view in (first, counts))
    return [gather_along(schedule, node, x, first, axis, is_checked=False), first, inverse, counts]


class _Grouping:
    def __init__(self, k: Kernel, kernel: GroupRows) -> None:
        self._k = k
        self._kernel = kernel
        self._rows = k.dim(kernel.rows)
        self._width = k.dim(kernel.width)
        self._keys, self._first, self._inverse, self._counts = (Array(k.slot(n)) for n in range(4))
        # At most half full. The sort uses the same memory afterwards, for two arrays of 128-bit entries.
        self._table = Array.scratch(k, 4 * kernel.rows + 2**_FIRST_BITS)

    def _difference(self, a: Val, b: Val) -> tuple[Val, Val]:
        """The first keys in which two rows differ, or two equal ones."""
        k = self._k
        if self._kernel.width == 1:
            return self._keys[a], self._keys[b]
        left, right, column = (k.variable(0) for _ in range(3))
        with k.forever() as stop_if:
            position = column.get()
            stop_if((position >= self._width) | left.get().differs(right.get()))
            left.set(self._keys[a * self._width + position])
            right.set(self._keys[b * self._width + position])
            column.set(position + 1)
        return left.get(), right.get()

    def _place(self, row: Val, bits: Val) -> Val:
        """Where the table holds the group of `row`, or else the free place for it."""
        k = self._k
        mixed = k.variable(0)
        with k.loop(0, self._width) as column:
            product = (mixed.get() ^ self._keys[row * self._width + column]) * _SPREAD
            mixed.set((product ^ (product >> 32)) * _SPREAD)
        place = k.variable(mixed.get() >> (64 - bits))
        with k.forever() as stop_if:
            group = self._table[place.get()]
            stop_if(group < 0)
            mine, theirs = self._difference(row, self._first[group])
            stop_if(mine.equals(theirs))
            place.set((place.get() + 1) & ((k.const(1) << bits) - 1))
        return place.get()

    def _refill(self, bits: Val, groups: Val) -> None:
        k = self._k
        with k.loop(0, k.const(1) << bits) as place:
            self._table[place] = -1
        with k.loop(0, groups) as group:
            self._table[self._place(self._first[group], bits)] = group

    def group(self) -> Val:
        """Returns the number of groups."""
        k = self._k
        groups = k.variable(0)
        bits = k.variable(_FIRST_BITS)
        self._refill(bits.get(), k.const(0))
        with k.loop(0, self._rows) as row:
            with k.when(groups.get() * 2 >= k.const(1) << bits.get()):
                bits.set(bits.get() + 1)
                self._refill(bits.get(), groups.get())
            place = self._place(row, bits.get())
            with k.when(self._table[place] < 0):
                new = groups.get()
                self._table[place] = new
                self._first[new] = row
                self._counts[new] = 0
                groups.set(new + 1)
            group = self._table[place]
            self._inverse[row] = group
            self._counts[group] = self._counts[group] + 1
        return groups.get()

    def _precedes(self, a: Val, b: Val) -> Val:
        if self._kernel.width == 1:
            return key_of(a) < key_of(b)
        left, right = self._difference(self._first[position_of(a)], self._first[position_of(b)])
        return left < right

    def sort(self, groups: Val) -> None:
        k = self._k
        entries = Array(self._table.start, "i128")
        with k.loop(0, groups) as group:
            key = self._keys[self._first[group]] if self._kernel.width == 1 else k.const(0)
            entries[group] = make_entry(key, group)
        ordered = merge_sort(k, entries, Array(entries.start.at(groups, "i128"), "i128"), groups, self._precedes)
        moved = Array.scratch(k, self._kernel.rows)
        for values in (self._first, self._counts):
            with k.loop(0, groups) as rank:
                moved[rank] = values[position_of(ordered[rank])]
            with k.loop(0, groups) as rank:
                values[rank] = moved[rank]
        with k.loop(0, groups) as rank:
            moved[position_of(ordered[rank])] = rank
        with k.loop(0, self._rows) as row:
            self._inverse[row] = moved[self._inverse[row]]


def generate_groups(k: Kernel, kernel: GroupRows) -> None:
    k.tasks(1)
    grouping = _Grouping(k, kernel)
    groups = grouping.group()
    if kernel.is_sorted:
        grouping.sort(groups)
    k.store(k.slot(4), groups)
