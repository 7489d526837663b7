"""The native loop of a worker, and how a launch's tasks are shared with the workers.

Each thread gets a run of neighbouring tasks, so what it prefetches is what it computes next. One that runs out
takes tasks from the far end of another's run. So the caller alone can finish any launch.
"""

from __future__ import annotations

from typing import Any

from ferrule_ep_cpu.llvm.ir import IrFunction, Val, ValLike
from ferrule_ep_cpu.runtime.layout import RANGE_BYTES, Frame, Pool
from ferrule_ep_cpu.target import Target

# A range is (threads, next, end) in one word. A worker that is late for one launch thus never joins another that
# has no scratch memory for it.
_BITS = 26
_MASK = (1 << _BITS) - 1

_SPINS_PER_YIELD = 2048


def field(struct: Val, member: Any) -> Val:
    """The address of a field of a `ctypes.Structure`."""
    return struct.at(member.offset)


def acquire(f: IrFunction, address: Val) -> Val:
    return f.effect(f"load atomic i64, {address} acquire, align 8")


def release(f: IrFunction, address: Val, x: ValLike) -> None:
    f.effect(f"store atomic {f.lift(x)}, {address} release, align 8", "void")


def exchange(f: IrFunction, address: Val, expected: ValLike, new: ValLike) -> Val:
    """Whether the word was `expected`, and is now `new`."""
    pair = f.effect(f"cmpxchg {address}, {f.lift(expected)}, {f.lift(new)} acq_rel acquire")
    return f.effect(f"extractvalue {{ i64, i1 }} {pair.name}, 1", "i1")


def _spin(f: IrFunction, target: Target, pool: Val, count: Val) -> None:
    if target.architecture == "x86_64":
        f.call("llvm.x86.sse2.pause", result="void")
    elif target.architecture == "aarch64":
        f.call("llvm.aarch64.isb", f.const(15, "i32"), result="void")
    # With more threads than cores, the one that this waits for may need this core.
    with f.when((count % _SPINS_PER_YIELD).equals(_SPINS_PER_YIELD - 1)):
        f.call_pointer(f.load(field(pool, Pool.give_way), "ptr"))


def _range(pool: Val, thread: Val) -> Val:
    return field(pool, Pool.ranges).at(thread * RANGE_BYTES)


def _drain() -> IrFunction:
    f = IrFunction("drain", ["ptr", "i64"])
    pool, thread = f.parameters
    finished = f.variable(0)
    threads = acquire(f, field(pool, Pool.threads))
    with f.loop(0, threads) as turn, f.forever() as stop_if:
        address = _range(pool, (thread + turn) % threads)
        word = acquire(f, address)
        first = (word >> _BITS) & _MASK
        end = word & _MASK
        is_own = turn.equals(0)
        stop_if((first >= end) | (thread >= word >> 2 * _BITS))
        with f.when(exchange(f, address, word, f.select(is_own, word + (1 << _BITS), word - 1))):
            # The launch cannot end before this task does, so these words now belong to it.
            function, frame, operands = (
                f.load(field(pool, x), "ptr") for x in (Pool.function, Pool.frame, Pool.operands)
            )
            task = f.load(field(pool, Pool.first_task), "i64") + f.select(is_own, first, end - 1)
            stride = f.load(field(frame, Frame.scratch_stride), "i64")
            scratch = f.load(field(frame, Frame.scratch), "ptr").at(thread * stride)
            f.call_pointer(function, frame, operands, task, scratch)
            finished.set(finished.get() + 1)
    with f.when(finished.get() > 0):
        f.effect(f"atomicrmw add {field(pool, Pool.done)}, {finished.get()} acq_rel")
    return f


def _work(target: Target) -> IrFunction:
    """Help with launches, and return once none has come for a while."""
    f = IrFunction("work", ["ptr", "i64"])
    pool, thread = f.parameters
    seen = f.variable(-1)
    idle = f.variable(0)
    with f.forever() as stop_if:
        generation = acquire(f, field(pool, Pool.generation))
        is_wanted = thread < acquire(f, field(pool, Pool.threads))
        with f.when(generation.differs(seen.get()) & is_wanted):
            seen.set(generation)
            f.call("drain", pool, thread)
            idle.set(0)
        idle.set(idle.get() + 1)
        _spin(f, target, pool, idle.get())
        with f.when(idle.get() > acquire(f, field(pool, Pool.idle_spins))):
            stop_if(acquire(f, field(pool, Pool.busy)).equals(0) | ~is_wanted)
    return f


def _share(target: Target) -> IrFunction:
    """Run all the tasks of a launch, with whichever workers come. The caller owns the pool."""
    f = IrFunction("share", ["ptr", "ptr", "ptr", "ptr", "i64"])
    pool, function, frame, operands, tasks = f.parameters
    for member, x in ((Pool.function, function), (Pool.frame, frame), (Pool.operands, operands)):
        f.store(field(pool, member), x)
    threads = f.load(field(frame, Frame.threads), "i64")
    with f.loop(0, tasks, _MASK) as first:
        count = f.min(tasks - first, _MASK)
        f.store(field(pool, Pool.first_task), first)
        release(f, field(pool, Pool.done), 0)
        with f.loop(0, threads) as thread:
            begin, end = (f.ceildiv(count * n, threads) for n in (thread, thread + 1))
            release(f, _range(pool, thread), (threads << 2 * _BITS) | (begin << _BITS) | end)
        release(f, field(pool, Pool.generation), f.load(field(pool, Pool.generation), "i64") + 1)
        f.call("drain", pool, 0)
        spins = f.variable(0)
        with f.forever() as stop_if:
            stop_if(acquire(f, field(pool, Pool.done)).equals(count))
            spins.set(spins.get() + 1)
            _spin(f, target, pool, spins.get())
    return f


def worker_functions(target: Target) -> list[IrFunction]:
    return [_drain(), _work(target), _share(target)]
