"""MatMul in float64, for a library. A session leaves it to NumPy's BLAS."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import DType, Node, dims
from ferrule.lowering import Loops, Scalar, Schedule, Store, View, scalars, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.llvm.ir import Val

_TILES_IN_TASK = 32  # They share one packed panel.


@dataclass(frozen=True)
class Float64Product:
    batch: Loops
    rows: Loops
    columns: Loops
    depth: Loops
    left: Scalar
    right: Scalar
    store: Store  # Its `acc` is the sum.


def takes_float64_product(node: Node) -> bool:
    return node.op == "MatMul" and all(x.dtype is DType.DOUBLE and x.rank >= 2 for x in node.operands)


def lower_float64_product(schedule: Schedule, node: Node) -> list[View]:
    a, b = node.operands
    target = schedule.destination(node.output)
    body = schedule.body()
    batch, index = body.loops(target.shape[:-2])
    (rows, row), (columns, column), (depth, inner) = (body.loop(n) for n in (*target.shape[-2:], a.shape[-1]))
    left = body.at(a, (*index, row, inner))
    right = body.at(b, (*index, inner, column))
    store = body.store(target, (*index, row, column), scalars.accumulator(DType.DOUBLE))
    flops = 2 * dims.product(target.shape) * a.shape[-1]
    schedule.add(body.step(Float64Product(batch, rows, columns, depth, left, right, store), [node], flops))
    return [target]


def generate_float64_product(k: Kernel, kernel: Float64Product) -> None:
    """A task is some rows by one panel of columns."""
    lanes = k.target.lanes // 2
    width = lanes * k.target.tile_vectors
    height = k.target.tile_rows
    (row, _), (column, _), (inner, _) = kernel.rows + kernel.columns + kernel.depth
    rows, columns, depth = (k.dim(volume(loops)) for loops in (kernel.rows, kernel.columns, kernel.depth))
    panels = k.ceildiv(columns, width)
    bands = k.ceildiv(rows, height * _TILES_IN_TASK)
    task = k.tasks(k.dim(volume(kernel.batch)) * bands * panels)
    counters = k.decode(kernel.batch, task // panels // bands)
    first_row = task // panels % bands * (height * _TILES_IN_TASK)
    first_column = task % panels * width
    used = k.min(columns - first_column, width)
    panel = k.scratch(8 * width * volume(kernel.depth))
    tile = k.scratch(8 * width * height)
    emitter = Emitter(k)
    zeros = k.const(0, "double", lanes)

    def line(memory: Val, number: Val | int, place: Val | int) -> Val:
        return memory.at(k.lift(number) * width + place, "double")

    with k.loop(0, depth) as step:
        for place in range(0, width, lanes):
            k.store(line(panel, step, place), zeros)
        for position, count in k.vectors(0, used, lanes):
            at = Point({**counters, inner: step}).along(column, first_column + position, count)
            k.store(line(panel, step, position), emitter.value(kernel.right, at).splat(count))

    with k.loop(first_row, k.min(first_row + height * _TILES_IN_TASK, rows), height) as top:
        sums = [{place: k.variable(zeros) for place in range(0, width, lanes)} for _ in range(height)]
        with k.loop(0, depth) as step:
            rights = {place: k.load(line(panel, step, place), "double", lanes) for place in sums[0]}
            for n, totals in enumerate(sums):
                # A short tile repeats its last row.
                left = emitter.value(kernel.left, Point({**counters, row: k.min(top + n, rows - 1), inner: step}))
                for place, total in totals.items():
                    total.set(k.fma(left, rights[place], total.get()))
        for n, totals in enumerate(sums):
            for place, total in totals.items():
                k.store(line(tile, n, place), total.get())
        with k.loop(0, k.min(rows - top, height)) as offset:
            for position, count in k.vectors(0, used, lanes):
                result = k.load(line(tile, offset, position), "double", count)
                at = Point({**counters, row: top + offset}).along(column, first_column + position, count, result)
                emitter.store(kernel.store, at)
