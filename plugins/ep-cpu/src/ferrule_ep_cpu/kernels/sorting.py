"""Heaps and sorts of entries. An entry is one integer: a key above a position, so that equal keys keep their order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ferrule.graph import Dim, DType, Node
from ferrule.lowering import Body, Scalar
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.llvm.ir import BYTES, Val, ValLike

_MOST_POSITIONS = 2**32 - 1


def ranked_length(body: Body, node: Node, length: Dim) -> Scalar:
    """`length`, checked to fit the 32 bits that an entry has for a position."""
    found = body.index(length)
    return body.checked(node, "ranking", found, found <= _MOST_POSITIONS, _MOST_POSITIONS, operand=0)


@dataclass(frozen=True)
class Array:
    """Memory that a kernel both writes and reads."""

    start: Val
    element: str = "i64"

    @staticmethod
    def scratch(k: Kernel, length: Dim, element: str = "i64") -> Array:
        return Array(k.scratch(length * BYTES[element]), element)

    def __getitem__(self, position: ValLike) -> Val:
        return self.vector(position, 1)

    def __setitem__(self, position: ValLike, x: ValLike) -> None:
        f = self.start.f
        f.store(self.start.at(position, self.element), f.lift(x, self.element))

    def vector(self, position: ValLike, lanes: int) -> Val:
        return self.start.f.load(self.start.at(position, self.element), self.element, lanes)


def entry_type(key: DType) -> str:
    return f"i{16 * key.itemsize}"


def make_entry(key: Val, position: Val) -> Val:
    bits = 8 * BYTES[key.element]
    return (key.convert("sext", f"i{2 * bits}") << bits) | position.convert("zext", f"i{2 * bits}")


def key_of(entry: Val) -> Val:
    bits = 4 * BYTES[entry.element]
    return (entry >> bits).convert("trunc", f"i{bits}")


def position_of(entry: Val) -> Val:
    return entry.convert("trunc", f"i{4 * BYTES[entry.element]}").convert("zext", "i64")


class Heap:
    """The root is entry 1, and the greatest."""

    def __init__(self, k: Kernel, capacity: Dim, key: DType) -> None:
        self._k = k
        self.entries = Array.scratch(k, capacity + 2, entry_type(key))

    def arrange(self, size: Val) -> None:
        """Make a heap of entries 1 to `size`."""
        with self._k.loop(0, size // 2) as done:
            parent = size // 2 - done
            self.sink(self.entries[parent], size, parent)

    def sink(self, new: Val, size: Val, start: ValLike = 1) -> None:
        """Put `new` in the place of the entry at `start`."""
        k = self._k
        hole = k.variable(start)
        with k.forever() as stop_if:
            left = hole.get() * 2
            stop_if(left > size)
            first = self.entries[left]
            second = self.entries[k.min(left + 1, size)]
            greater = k.max(first, second)
            stop_if(greater <= new)
            self.entries[hole.get()] = greater
            hole.set(left + (second > first).convert("zext", "i64"))
        self.entries[hole.get()] = new

    def pop(self, size: Val) -> Val:
        """`size` counts the root, which goes."""
        root = self.entries[1]
        self.sink(self.entries[size], size - 1)
        return root


def merge_sort(k: Kernel, entries: Array, spare: Array, size: Val, precedes: Callable[[Val, Val], Val]) -> Array:
    """The sorted entries, which lie in one of the two arrays."""
    run = k.variable(1)
    current = k.variable(entries.start)
    with k.forever() as stop_if:
        length = run.get()
        stop_if(length >= size)
        source = Array(current.get(), entries.element)
        target = Array(k.select(source.start.equals(entries.start), spare.start, entries.start), entries.element)
        with k.loop(0, size, 2 * length) as start:
            middle = k.min(start + length, size)
            stop = k.min(middle + length, size)
            left = k.variable(start)
            right = k.variable(middle)
            with k.loop(start, stop) as position:
                i = left.get()
                j = right.get()
                a = source[k.min(i, middle - 1)]
                b = source[k.min(j, stop - 1)]
                takes_right = (j < stop) & ((i >= middle) | precedes(b, a))
                target[position] = source[k.select(takes_right, j, i)]
                left.set(i + (~takes_right).convert("zext", "i64"))
                right.set(j + takes_right.convert("zext", "i64"))
        current.set(target.start)
        run.set(2 * length)
    return Array(current.get(), entries.element)
