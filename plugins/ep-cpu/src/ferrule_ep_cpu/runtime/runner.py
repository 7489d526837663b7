"""The native step runner, and the loop of the workers that help it.

Each thread gets a run of neighbouring tasks, so what it prefetches is what it computes next. One that runs out
takes tasks from the far end of another's run. So the caller alone can finish any step.
"""

from __future__ import annotations

from ferrule_ep_cpu.llvm.ir import Function, Operand, Val
from ferrule_ep_cpu.runtime.layout import COUNT_TASKS, RANGE_STRIDE, Frame, Pool
from ferrule_ep_cpu.target import Target

# A range is (threads, next, end) in one word. A worker that is late for one step thus never joins another that
# has no scratch memory for it.
_BITS = 26
_MASK = (1 << _BITS) - 1

_SPINS_PER_YIELD = 2048

# Where CPython keeps a tuple's items, and NumPy an array's data pointer.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__


def _word(base: Val, position: Operand) -> Val:
    return base.at(position, "i64")


def _acquire(f: Function, address: Val) -> Val:
    return f.effect(f"load atomic i64, {address} acquire, align 8")


def _release(f: Function, address: Val, x: Operand) -> None:
    f.effect(f"store atomic {f.lift(x)}, {address} release, align 8", "void")


def exchange(f: Function, address: Val, expected: Operand, new: Operand) -> Val:
    """Whether the word was `expected`, and is now `new`."""
    pair = f.effect(f"cmpxchg {address}, {f.lift(expected)}, {f.lift(new)} acq_rel acquire")
    return f.effect(f"extractvalue {{ i64, i1 }} {pair.name}, 1", "i1")


def _spin(f: Function, target: Target, pool: Val, count: Val) -> None:
    if target.architecture == "x86_64":
        f.call("llvm.x86.sse2.pause", result="void")
    elif target.architecture == "aarch64":
        f.call("llvm.aarch64.isb", f.const(15, "i32"), result="void")
    # With more threads than cores, the one that this waits for may need this core.
    with f.when((count % _SPINS_PER_YIELD).equals(_SPINS_PER_YIELD - 1)):
        f.call_pointer(f.load(_word(pool, Pool.YIELD), "ptr"))


def _drain() -> Function:
    f = Function("drain", ["ptr", "i64"])
    pool, thread = f.parameters
    finished, threads = f.variable(0), _acquire(f, _word(pool, Pool.THREADS))
    with f.loop(0, threads) as turn, f.forever() as stop_if:
        address = _word(pool, Pool.RANGES + (thread + turn) % threads * RANGE_STRIDE)
        word = _acquire(f, address)
        first, end, is_own = (word >> _BITS) & _MASK, word & _MASK, turn.equals(0)
        stop_if((first >= end) | (thread >= word >> 2 * _BITS))
        with f.when(exchange(f, address, word, f.select(is_own, word + (1 << _BITS), word - 1))):
            # The step cannot end before this task does, so these words now belong to it.
            function, frame, operands = (
                f.load(_word(pool, position), "ptr") for position in (Pool.FUNCTION, Pool.FRAME, Pool.OPERANDS)
            )
            task = f.load(_word(pool, Pool.FIRST_TASK), "i64") + f.select(is_own, first, end - 1)
            stride = f.load(_word(frame, Frame.SCRATCH_STRIDE), "i64")
            f.call_pointer(
                function, frame, operands, task, f.load(_word(frame, Frame.SCRATCH), "ptr").at(thread * stride)
            )
            finished.set(finished.get() + 1)
    with f.when(finished.get() > 0):
        f.effect(f"atomicrmw add {_word(pool, Pool.DONE)}, {finished.get()} acq_rel")
    return f


def _work(target: Target) -> Function:
    """Help with steps, and return once none has come for a while."""
    f = Function("work", ["ptr", "i64"])
    pool, thread = f.parameters
    seen, idle = f.variable(-1), f.variable(0)
    with f.forever() as stop_if:
        generation = _acquire(f, _word(pool, Pool.GENERATION))
        is_wanted = thread < _acquire(f, _word(pool, Pool.THREADS))
        with f.when(generation.differs(seen.get()) & is_wanted):
            seen.set(generation)
            f.call("drain", pool, thread)
            idle.set(0)
        idle.set(idle.get() + 1)
        _spin(f, target, pool, idle.get())
        with f.when(idle.get() > _acquire(f, _word(pool, Pool.IDLE_SPINS))):
            stop_if(_acquire(f, _word(pool, Pool.BUSY)).equals(0) | ~is_wanted)
    return f


def _share(f: Function, target: Target, pool: Val, threads: Val, tasks: Val) -> None:
    with f.loop(0, tasks, _MASK) as first:
        count = f.min(tasks - first, _MASK)
        f.store(_word(pool, Pool.FIRST_TASK), first)
        _release(f, _word(pool, Pool.DONE), 0)
        with f.loop(0, threads) as thread:
            begin, end = (f.ceildiv(count * n, threads) for n in (thread, thread + 1))
            _release(
                f, _word(pool, Pool.RANGES + thread * RANGE_STRIDE), (threads << 2 * _BITS) | (begin << _BITS) | end
            )
        _release(f, _word(pool, Pool.GENERATION), f.load(_word(pool, Pool.GENERATION), "i64") + 1)
        f.call("drain", pool, 0)
        spins = f.variable(0)
        with f.forever() as stop_if:
            stop_if(_acquire(f, _word(pool, Pool.DONE)).equals(count))
            spins.set(spins.get() + 1)
            _spin(f, target, pool, spins.get())


def _run(target: Target) -> Function:
    """`(frame, tuple of input and output arrays)`. Returns 0, or one more than the step whose check failed."""
    f = Function("run", ["ptr", "ptr"])
    frame, arrays = f.parameters
    threads, first, last, externals = (
        f.load(_word(frame, position), "i64")
        for position in (Frame.THREADS, Frame.FIRST_STEP, Frame.LAST_STEP, Frame.EXTERNALS)
    )
    steps, pool, scratch = (f.load(_word(frame, n), "ptr") for n in (Frame.STEPS, Frame.POOL, Frame.SCRATCH))
    with f.loop(0, externals) as n:
        array = f.load(arrays.at(_TUPLE_ITEMS + 8 * n), "ptr")
        f.store(_word(frame, Frame.HEADER + n), f.load(array.at(_ARRAY_DATA), "ptr"))
    f.store(_word(frame, Frame.FAILED_CHECK), 0)
    # A run that finds the pool taken computes alone.
    owns_pool, result = f.variable(f.const(0, "i1")), f.variable(0)
    with f.when(threads > 1), f.when(exchange(f, _word(pool, Pool.BUSY), 0, 1)):
        owns_pool.set(1)
        _release(f, _word(pool, Pool.THREADS), threads)
        _release(f, _word(pool, Pool.IDLE_SPINS), f.load(_word(frame, Frame.IDLE_SPINS), "i64"))
    with f.loop(first, last) as step, f.when(result.get().equals(0)):
        function, operands = (f.load(_word(steps, 2 * step + n), "ptr") for n in (0, 1))
        tasks = f.call_pointer(function, frame, operands, COUNT_TASKS, scratch)
        is_shared = owns_pool.get() & (tasks > 1)
        with f.when(is_shared):
            for position, x in ((Pool.FUNCTION, function), (Pool.FRAME, frame), (Pool.OPERANDS, operands)):
                f.store(_word(pool, position), x)
            _share(f, target, pool, threads, tasks)
        with f.loop(0, f.select(is_shared, 0, tasks)) as task:
            f.call_pointer(function, frame, operands, task, scratch)
        result.set(f.select(f.load(_word(frame, Frame.FAILED_CHECK), "i64").equals(0), 0, step + 1))
    with f.when(owns_pool.get()):
        _release(f, _word(pool, Pool.BUSY), 0)
    f.leave(result.get())
    return f


def runner_functions(target: Target) -> list[Function]:
    return [_drain(), _work(target), _run(target)]
