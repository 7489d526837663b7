"""A kernel's function: its operands, its sizes and its share of the tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from ferrule.graph import Dim, dims
from ferrule.graph.dims import Atom, Operation, Symbol
from ferrule.lowering import Loops, volume
from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike
from ferrule_ep_cpu.runtime.layout import Frame
from ferrule_ep_cpu.runtime.memory import ALIGNMENT
from ferrule_ep_cpu.runtime.workers import exchange, field
from ferrule_ep_cpu.target import Target

Counters: TypeAlias = Mapping[Symbol, Val]

# Builds a function that kernels call, by a name, for a target. Each is compiled once for a process.
Routine: TypeAlias = Callable[[str, Target], IrFunction]


class Kernel(IrFunction):
    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, ["ptr", "ptr", "i64", "ptr"], has_fma=target.has_fma)
        self.target = target
        self._frame, self._operands, self._task, self._scratch = self.parameters
        self.symbols: dict[Symbol, Val] = {}
        self.scratch_bytes: Dim = 0
        self.draws_random = False
        self.routines: dict[str, tuple[Routine, Target]] = {}  # By the function's name.
        self.own_slots: dict[int, Val] = {}  # Scratch memory that expressions read as they do an operand.
        self.zeros = Val(self, "@zeros", "ptr", 1, self.top)

    def _operand(self, number: int, element: str) -> Val:
        return self.read(self._frame.at(self.read(self._operands.at(2 * number, "i64"), "i64"), "i64"), element)

    def slot(self, number: int) -> Val:
        if number in self.own_slots:
            return self.own_slots[number]
        return self._operand(number, "ptr").at(self.read(self._operands.at(2 * number + 1, "i64"), "i64"))

    @property
    def threads(self) -> Val:
        return self.read(field(self._frame, Frame.threads), "i64")

    def next_seed(self) -> Val:
        """Another number each time, from the run's seed. Only a kernel of one task may ask."""
        self.draws_random = True
        seed = self.load(field(self._frame, Frame.seed), "i64")
        self.store(field(self._frame, Frame.seed), seed + 1)
        return seed

    def scratch(self, size: Dim) -> Val:
        """Aligned bytes that only this thread uses, for the length of a task."""
        start = self._scratch.at(self.dim(self.scratch_bytes))
        self.scratch_bytes = self.scratch_bytes + dims.ceildiv(size, ALIGNMENT) * ALIGNMENT
        return start

    def tasks(self, count: ValLike) -> Val:
        """State the number of tasks, and get this one's. No operand may be read before: it may be empty."""
        with self.when(self._task < 0):
            self.leave(count)
        return self._task

    def routine(self, name: str, build: Routine, *operands: ValLike) -> Val:
        function = f"{name}_{self.target.tile_columns}"
        self.routines[function] = build, self.target
        return self.call(function, *operands)

    @contextmanager
    def tiled_as(self, target: Target) -> Iterator[None]:
        """For a product whose tile is narrower than the kernel's."""
        wide = self.target
        self.target = target
        yield
        self.target = wide

    def fail(self, check: int, found: Val, limit: Val) -> None:
        with self.when(exchange(self, field(self._frame, Frame.failed_check), 0, check + 1)):
            self.store(field(self._frame, Frame.found), found)
            self.store(field(self._frame, Frame.limit), limit)
        self.leave()

    def dim(self, dim: Dim, counters: Counters | None = None) -> Val:
        # Outermost first, so that partial sums and products leave the inner loops.
        def in_order(values: list[Val]) -> list[Val]:
            return sorted(values, key=lambda x: (x.lanes, x.scope.depth))

        terms = []
        for monomial, factor in dims.terms_of(dim):
            term = self.const(factor)
            for x in in_order([self._atom(atom, counters or {}) for atom in monomial]):
                term = term * x
            terms.append(term)
        return sum(in_order(terms), self.const(0))

    def _atom(self, atom: Atom, counters: Counters) -> Val:
        if isinstance(atom, Symbol):
            if atom.is_variable:
                return counters[atom]
            if atom not in self.symbols:
                self.symbols[atom] = self._operand(-1 - len(self.symbols), "i64")
            return self.symbols[atom]
        assert isinstance(atom, Operation)
        a = self.dim(atom.left, counters)
        b = self.dim(atom.right, counters)
        if atom.function != "floordiv":
            return self.min(a, b) if atom.function == "min" else self.max(a, b)
        if dims.is_nonnegative(atom.left) and dims.is_nonnegative(atom.right - 1):
            return a // b
        a = self.select(b < 0, 0 - a, a)
        b = self.select(b < 0, 0 - b, b)
        return self.select(b.equals(0), 0, self.select(a < 0, ~(~a // b), a // b))

    def decode(self, loops: Loops, number: Val) -> dict[Symbol, Val]:
        """The counters at point `number` of `loops`."""
        counters = {}
        for counter, extent in loops[:0:-1]:
            counters[counter] = number % self.dim(extent)
            number = number // self.dim(extent)
        return counters | {counter: number for counter, _ in loops[:1]}

    @contextmanager
    def points(self, loops: Loops, first: Val, stop: Val) -> Iterator[tuple[Val, dict[Symbol, Val]]]:
        """Loop over some points of `loops`, without a division at each. Yields their numbers and counters."""
        if len(loops) < 2:
            with self.loop(first, stop) as number:
                yield number, self.decode(loops, number)
            return
        counter, _ = loops[-1]
        extent = self.dim(volume(loops[-1:]))
        with self.loop(first // extent, self.ceildiv(stop, extent)) as line:
            start = line * extent
            with self.loop(self.max(first - start, 0), self.min(stop - start, extent)) as position:
                yield start + position, self.decode(loops[:-1], line) | {counter: position}

    def vectors(
        self, first: ValLike, stop: ValLike, lanes: int, *, is_exact: bool = False
    ) -> Iterator[tuple[Val, int]]:
        """`for position, lanes in k.vectors(...)` writes its body twice: for whole vectors, then for what is left."""
        length = self.lift(stop) - first
        is_exact = is_exact or lanes == 1 or (length.number is not None and length.number % lanes == 0)
        middle = stop if is_exact else length // lanes * lanes + first
        if length.number is None or length.number >= lanes:
            with self.loop(first, middle, lanes) as position:
                yield position, lanes
        if not is_exact:
            with self.loop(middle, stop) as position:
                yield position, 1
