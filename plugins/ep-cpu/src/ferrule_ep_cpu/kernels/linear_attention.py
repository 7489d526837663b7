"""The recurrence of linear attention. The columns of a head's state are independent, so a task keeps a few in cache."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import Dim, DType, Node, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Loops, Scalar, Schedule, Store, View, scalars, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.sorting import Array
from ferrule_ep_cpu.llvm.ir import Val

_CHAINS = 4  # Sums that are under way at once, to hide the latency of each.


@dataclass(frozen=True)
class LinearAttention:
    heads: Loops  # The samples, and their heads of keys.
    step: tuple[Symbol, Dim]
    row: tuple[Symbol, Dim]  # Of the state: an element of a key.
    column: tuple[Symbol, Dim]
    queries: tuple[Scalar, ...]  # Of each head that shares this state.
    key: Scalar
    value: Scalar
    keep: Scalar | None
    beta: Scalar | None
    first_state: Scalar
    results: tuple[Store, ...]  # The `acc` of each store is what it stores.
    last_state: Store | None


def takes_linear_attention(node: Node) -> bool:
    queries, keys = node.operands[:2]
    return len(node.outputs) <= 2 and isinstance(queries.shape[1], int) and isinstance(keys.shape[1], int)


def lower_linear_attention(schedule: Schedule, node: Node) -> list[View]:
    q, k, v, state = map(schedule.view, node.operands[:4])
    targets = [schedule.workplace(value, range(4)) for value in node.outputs]
    body = schedule.body()
    (samples, sample), (heads, head) = map(body.loop, k.shape[:2])
    counters = [body.variable() for _ in range(3)]
    step, row, column = map(dims.of_atom, counters)
    group = dims.estimate(q.shape[1]) // dims.estimate(k.shape[1])
    sharing = [head * group + n for n in range(group)]

    def gate(position: int, last: Dim) -> Scalar | None:
        if (value := node.input(position)) is None:
            return None
        at = (0 if size == 1 else index for size, index in zip(value.shape, (sample, head, step, last), strict=True))
        return body.load(schedule.view(value), tuple(at))

    stored = scalars.accumulator(DType.FLOAT)
    kernel = LinearAttention(
        (*samples, *heads),
        (counters[0], k.shape[2]),
        (counters[1], k.shape[3]),
        (counters[2], v.shape[3]),
        tuple(body.load(q, (sample, own, step, row)) for own in sharing),
        body.load(k, (sample, head, step, row)),
        body.load(v, (sample, head, step, column)),
        gate(4, row),
        gate(5, 0),
        body.load(state, (sample, head, row, column)),
        tuple(body.store(targets[0], (sample, own, step, column), stored) for own in sharing),
        body.store(targets[1], (sample, head, row, column), stored) if len(targets) > 1 else None,
    )
    schedule.add(body.step(kernel, [node], (4 + 2 * group) * node.operands[1].size * v.shape[3]))
    return targets


def generate_linear_attention(k: Kernel, scan: LinearAttention) -> None:
    lanes = k.target.lanes
    width = _CHAINS * lanes
    columns = k.dim(scan.column[1])
    blocks = k.ceildiv(columns, width)
    task = k.tasks(k.dim(volume(scan.heads)) * blocks)
    head = k.decode(scan.heads, task // blocks)
    start = task % blocks * width
    state = Array.scratch(k, scan.row[1] * width, "float")
    with k.when(start + width <= columns):
        _recur(k, scan, head, state, [start + n * lanes for n in range(_CHAINS)], lanes)
    with k.when(start + width > columns):
        for position, count in k.vectors(start, columns, lanes):
            _recur(k, scan, head, state, [position], count)


def _recur(
    k: Kernel, scan: LinearAttention, head: dict[Symbol, Val], state: Array, starts: list[Val], lanes: int
) -> None:
    emitter = Emitter(k)
    step, steps = scan.step
    row, rows = scan.row
    column, _ = scan.column
    zero = k.const(0, "float", lanes)

    def place(i: Val, n: int) -> Val:
        return (i * len(starts) + n) * lanes

    with k.loop(0, k.dim(rows)) as i:
        for n, start in enumerate(starts):
            at = Point({**head, row: i}).along(column, start, lanes)
            state[place(i, n)] = emitter.value(scan.first_state, at).splat(lanes)
    with k.loop(0, k.dim(steps)) as t:
        now = {**head, step: t}

        def factor(x: Scalar, i: Val) -> Val:
            return emitter.value(x, Point({**now, row: i})).splat(lanes)

        def kept(i: Val, n: int) -> Val:
            old = state.vector(place(i, n), lanes)
            return old if scan.keep is None else old * factor(scan.keep, i)

        updates = [emitter.value(scan.value, Point(now).along(column, start, lanes)).splat(lanes) for start in starts]
        if scan.beta is not None:
            recalled = [k.variable(zero) for _ in starts]
            with k.loop(0, k.dim(rows)) as i:
                for n, total in enumerate(recalled):
                    total.set(k.fma(kept(i, n), factor(scan.key, i), total.get()))
            rate = emitter.value(scan.beta, Point(now)).splat(lanes)
            updates = [(update - total.get()) * rate for update, total in zip(updates, recalled, strict=True)]
        sums = [[k.variable(zero) for _ in starts] for _ in scan.queries]
        with k.loop(0, k.dim(rows)) as i:
            for n, update in enumerate(updates):
                new = state[place(i, n)] = k.fma(update, factor(scan.key, i), kept(i, n))
                for query, totals in zip(scan.queries, sums, strict=True):
                    totals[n].set(k.fma(new, factor(query, i), totals[n].get()))
        for store, totals in zip(scan.results, sums, strict=True):
            for start, total in zip(starts, totals, strict=True):
                emitter.store(store, Point(now).along(column, start, lanes, total.get()))
    if scan.last_state is not None:
        with k.loop(0, k.dim(rows)) as i:
            for n, start in enumerate(starts):
                at = Point({**head, row: i}).along(column, start, lanes, state.vector(place(i, n), lanes))
                emitter.store(scan.last_state, at)
