"""`int64_t run(Frame *)`: the native function that carries out a module's instructions.

It knows nothing of its host, and calls nothing but kernels and the frame's clock. When it needs memory or a `Call`, it
returns a `Status`. All of its state is in the frame, so the host does what is needed and calls it again.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike
from ferrule_ep_cpu.runtime.layout import COUNT_TASKS, RELATIONS, Arena, Frame, Op, Pool, Status, Tensor
from ferrule_ep_cpu.runtime.memory import ALIGNMENT
from ferrule_ep_cpu.runtime.workers import acquire, exchange, field, release

_RUNNING = -1
_LARGEST = 2**63 - 1
_MOST_BYTES = 2**48  # For one buffer, so that a sum of sizes cannot wrap. No host grants as much.
# Below this, a sum of products in float64 is close enough to tell whether the one in int64 has wrapped.
_ESTIMATED = 2.0**100


def driver() -> IrFunction:
    return _Driver()


class _Driver(IrFunction):
    """Each method carries out the instruction of its name, and returns that instruction's length."""

    def __init__(self) -> None:
        super().__init__("run", ["ptr"])
        (self.frame,) = self.parameters
        self.status = self.variable(_RUNNING)
        self.deadline = self.variable(0)
        self.owns_pool = self.variable(self.const(0, "i1"))
        self.pool = self.header(Frame.pool, "ptr")
        self.arena = self.header(Frame.arena, "ptr")
        self._take_pool()
        self.store(field(self.frame, Frame.failed_check), 0)
        self.position = self.variable(self.header(Frame.position))
        instructions = self.header(Frame.instructions, "ptr")
        with self.forever() as stop_if:
            self.here = instructions.at(self.position.get(), "i64")
            self.switch(self.word(0), {op: self._carry_out(getattr(self, f"_{op.name.lower()}")) for op in Op})
            stop_if(self.status.get().differs(_RUNNING))
        self.store(field(self.frame, Frame.position), self.position.get())
        with self.when(self.owns_pool.get()):
            release(self, field(self.pool, Pool.busy), 0)
        self.leave(self.status.get())

    def _carry_out(self, instruction: Callable[[], ValLike]) -> Callable[[], None]:
        def write() -> None:
            length = instruction()
            goes_on = self.status.get().equals(_RUNNING)
            self.position.set(self.position.get() + self.select(goes_on, length, 0))

        return write

    def _take_pool(self) -> None:
        """A run that finds the pool taken computes alone."""
        threads = self.header(Frame.threads)
        wants_pool = (threads > 1) & self.header(Frame.only_prologue).equals(0)
        with self.when(wants_pool), self.when(exchange(self, field(self.pool, Pool.busy), 0, 1)):
            self.owns_pool.set(1)
            release(self, field(self.pool, Pool.threads), threads)
            release(self, field(self.pool, Pool.idle_spins), self.header(Frame.idle_spins))

    def header(self, member: Any, element: str = "i64") -> Val:
        return self.load(field(self.frame, member), element)

    def word(self, number: ValLike) -> Val:
        return self.load(self.here.at(number, "i64"), "i64")

    def place(self, number: ValLike, beyond: ValLike = 0) -> Val:
        """The address of the register that a word of the instruction names."""
        return self.frame.at(self.word(number) + beyond, "i64")

    def get(self, number: ValLike, element: str = "i64") -> Val:
        return self.load(self.place(number), element)

    def tensor(self, member: Any) -> Val:
        return field(self.header(Frame.tensors, "ptr").at(self.word(1) * ctypes.sizeof(Tensor)), member)

    def end_if(self, condition: Val, status: Status) -> None:
        with self.when(condition):
            self.status.set(status)

    def _finish(self) -> ValLike:
        self.status.set(Status.DONE)
        return 1

    def _end_prologue(self) -> ValLike:
        self.end_if(self.header(Frame.only_prologue).differs(0), Status.DONE)
        self.store(field(self.arena, Arena.used), 0)
        self.store(field(self.frame, Frame.scratch_capacity), 0)
        return 1

    def _read_shape(self) -> ValLike:
        rank = self.load(self.tensor(Tensor.rank), "i64")
        fits = self.load(self.tensor(Tensor.dtype), "i64").equals(self.word(2)) & rank.equals(self.word(3))
        self.end_if(~fits, Status.FAILED)
        shape = self.load(self.tensor(Tensor.shape), "ptr")
        with self.loop(0, self.select(fits, rank, 0)) as axis:
            self.store(self.place(4, axis), self.load(shape.at(axis, "i64"), "i64"))
        return 5

    def _read_data(self) -> ValLike:
        self.store(self.place(2), self.load(self.tensor(Tensor.data), "ptr"))
        return 3

    def _write_shape(self) -> ValLike:
        self.store(self.tensor(Tensor.rank), self.word(2))
        self.store(self.tensor(Tensor.shape), self.place(3))
        return 4

    def _write_data(self) -> ValLike:
        self.store(self.tensor(Tensor.data), self.get(2))
        return 3

    def _sum(self) -> ValLike:
        """A size that does not fit saturates, so that it fails guards and allocations. An element of a tensor wraps."""
        at = self.variable(4)
        total = self.variable(0)
        estimate = self.variable(self.const(0, "double"))
        magnitude = self.variable(self.const(0, "double"))
        with self.loop(0, self.word(3)):
            start = at.get()
            term = self.variable(self.word(start))
            rough = self.variable(self.load(self.here.at(start + 1, "i64"), "double"))
            count = self.word(start + 2)
            with self.loop(0, count) as n:
                factor = self.get(start + 3 + n)
                term.set(term.get() * factor)
                rough.set(rough.get() * factor.convert("sitofp", "double"))
            total.set(total.get() + term.get())
            estimate.set(estimate.get() + rough.get())
            magnitude.set(magnitude.get() + self._absolute(rough.get()))
            at.set(start + 3 + count)
        error = self._absolute(estimate.get() - total.get().convert("sitofp", "double"))
        is_kept = self.word(2).differs(0) | ((magnitude.get() < _ESTIMATED) & (error < 2.0**62))
        self.store(
            self.place(1), self.select(is_kept, total.get(), self.select(estimate.get() < 0, -_LARGEST, _LARGEST))
        )
        return at.get()

    def _absolute(self, x: Val) -> Val:
        return self.intrinsic("fabs.f64", x)

    def _floordiv(self) -> ValLike:
        """Rounds down, and gives 0 for a divisor of 0."""
        a, b = self.get(2), self.get(3)
        a, b = self.select(b < 0, 0 - a, a), self.select(b < 0, 0 - b, b)
        self.store(self.place(1), self.select(b.equals(0), 0, self.select(a < 0, ~(~a // b), a // b)))
        return 4

    def _min(self) -> ValLike:
        self.store(self.place(1), self.min(self.get(2), self.get(3)))
        return 4

    def _max(self) -> ValLike:
        self.store(self.place(1), self.max(self.get(2), self.get(3)))
        return 4

    def _move(self) -> ValLike:
        self.store(self.place(1), self.get(2))
        return 3

    def _check(self) -> ValLike:
        x = self.get(1)
        relation = self.word(2)
        is_as_asked = x.equals(0) ^ relation.equals(RELATIONS.index("!="))
        self.end_if(~self.select(relation.equals(RELATIONS.index(">=")), x >= 0, is_as_asked), Status.FAILED)
        return 3

    def _reset(self) -> ValLike:
        with self.loop(0, self.word(2)) as slot:
            self.store(self.place(1, 2 * slot + 1), 0)
        return 3

    def _capacity(self, pair: ValLike) -> tuple[Val, Val]:
        """For the (slot, size) at this word: the new capacity, and the bytes that it takes, which are 0 if it fits."""
        size = self.min(self.get(self.lift(pair) + 1), _MOST_BYTES)
        old = self.load(self.place(pair, 1), "i64")
        # Doubling bounds what a loop leaves behind in the arena.
        new = self.max(size, old * 2)
        return new, self.select(size > old, self.ceildiv(new, ALIGNMENT) * ALIGNMENT + self.header(Frame.gap), 0)

    def _has_room(self, needed: Val) -> Val:
        left = self.load(field(self.arena, Arena.size), "i64") - self.load(field(self.arena, Arena.used), "i64")
        with self.when(needed > left):
            self.store(field(self.frame, Frame.needed), needed)
            self.status.set(Status.NEEDS_MEMORY)
        return needed <= left

    def _carve(self, pair: ValLike, capacity: Val, taken: Val) -> None:
        used = self.load(field(self.arena, Arena.used), "i64")
        self.store(self.place(pair), self.load(field(self.arena, Arena.base), "ptr").at(used))
        self.store(self.place(pair, 1), capacity)
        self.store(field(self.arena, Arena.used), used + taken)

    def _alloc(self) -> ValLike:
        end = self.word(1) * 2 + 2
        needed = self.variable(0)
        with self.loop(2, end, 2) as pair:
            needed.set(self.min(needed.get() + self._capacity(pair)[1], 2**62))
        with self.when(self._has_room(needed.get())), self.loop(2, end, 2) as pair:
            capacity, taken = self._capacity(pair)
            with self.when(taken > 0):
                self._carve(pair, capacity, taken)
        return end

    def _grow(self) -> ValLike:
        capacity, taken = self._capacity(1)
        with self.when(taken > 0), self.when(self._has_room(taken)):
            old = self.get(1, "ptr")
            length = self.load(self.place(1, 1), "i64")
            self._carve(1, capacity, taken)
            new = self.get(1, "ptr")
            with self.loop(0, length // 8) as n:
                self.store(new.at(n, "i64"), self.load(old.at(n, "i64"), "i64"))
            with self.loop(length // 8 * 8, length) as n:
                self.store(new.at(n), self.load(old.at(n), "i8"))
        return 3

    def _may_go_on(self) -> Val:
        flag = self.header(Frame.stop)
        with self.when(flag.differs(0)):
            self.end_if(acquire(self, flag.convert("inttoptr", "ptr")).differs(0), Status.STOPPED)
        ticks = self.header(Frame.pause_after)
        with self.when((ticks > 0) & self.status.get().equals(_RUNNING)):
            now = self.call_pointer(self.header(Frame.clock, "ptr"))
            with self.when(self.deadline.get().equals(0)):
                self.deadline.set(now + ticks)
            self.end_if(now > self.deadline.get(), Status.PAUSED)
        return self.status.get().equals(_RUNNING)

    def _launch(self) -> ValLike:
        sizes = self.word(2)
        buffers = self.word(3)
        with self.when(self._may_go_on()):
            function = self.load(self.header(Frame.kernels, "ptr").at(self.word(1), "i64"), "ptr")
            operands = self.here.at(sizes * 2 + 4, "i64")
            scratch = self.header(Frame.scratch, "ptr")
            tasks = self.call_pointer(function, self.frame, operands, COUNT_TASKS, scratch)
            is_shared = self.owns_pool.get() & (tasks > 1)
            with self.when(is_shared):
                self.call("share", self.pool, function, self.frame, operands, tasks)
            with self.loop(0, self.select(is_shared, 0, tasks)) as task:
                self.call_pointer(function, self.frame, operands, task, scratch)
            self.end_if(self.header(Frame.failed_check).differs(0), Status.FAILED)
        return (sizes + buffers) * 2 + 4

    def _load(self) -> ValLike:
        address = self.get(2, "ptr")
        bits = self.word(3)
        number = self.variable(0)
        with self.loop(0, self.ceildiv(bits, 8)) as n:
            number.set(number.get() | (self.load(address.at(n), "i8").convert("zext", "i64") << n * 8))
        spare = 64 - bits
        high = number.get() << spare
        self.store(self.place(1), self.select(self.word(4).differs(0), self.binary("ashr", high, spare), high >> spare))
        return 5

    def _store(self) -> ValLike:
        target = self.frame.at(self.word(1))
        number = self.get(3)
        with self.loop(0, self.word(2)) as n:
            self.store(target.at(n), (number >> n * 8).convert("trunc", "i8"))
        return 4

    def _address(self) -> ValLike:
        self.store(self.place(1), self.place(2))
        return 3

    def _jump(self) -> ValLike:
        self._may_go_on()  # A loop need not launch anything.
        return self.word(1) - self.position.get()

    def _jump_unless(self) -> ValLike:
        return self.select(self.get(1) > 0, 3, self.word(2) - self.position.get())

    def _host(self) -> ValLike:
        """The host steps over this instruction."""
        self.status.set(Status.NEEDS_HOST)
        return 1
