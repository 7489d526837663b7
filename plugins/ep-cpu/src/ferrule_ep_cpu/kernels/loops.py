"""Fused loop nests."""

from __future__ import annotations

import contextlib

from ferrule.graph import Dim, dims
from ferrule.lowering import Loops, Nest, Scalar, scalars, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point, strided_loads
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.transposition import contiguous_source, generate_transposition

_GRAIN = 8192  # Elements in a task: a few microseconds.
_CHUNK_MULTIPLE = 64  # Of every vector length.
_MAX_JUMPING_LOADS = 4  # Each is written out for every lane, which gains little and takes long to compile.
_STRIDED_CHUNK = 256  # Few enough cache lines that the next row still finds them.
# Each turn of an ordered loop jumps to other memory, and should use whole cache lines there.
_ORDERED_SCALAR_CHUNK = 16
_ORDERED_VECTOR_CHUNK = 256

_UNUSED = dims.symbols(dims.variable("unused"))


def generate_nest(k: Kernel, nest: Nest) -> None:
    if (down := contiguous_source(nest)) is not None:
        return generate_transposition(k, nest, down)
    loops: Loops = nest.loops or tuple((counter, 1) for counter in _UNUSED)
    outer = loops[:-1]
    last, extent = loops[-1]
    values = [store.value for store in nest.stores]
    reductions = [x for x in scalars.walk(values) if x.op == "reduce"]
    inner = [x for x in reductions if last in x.free]
    lanes = _lanes(k, nest, loops, inner)
    cost: Dim = (len(values) + sum(volume(x.detail[1]) for x in inner)) * volume(nest.ordered)
    length = k.dim(extent)
    rows = k.dim(volume(outer))
    if len(inner) < len(reductions):  # Each piece of a row would compute the row's statistics again.
        chunk = length
    else:
        multiple = _CHUNK_MULTIPLE if lanes > 1 else 1
        if nest.ordered and strided_loads(values, last)[0]:
            multiple = _ORDERED_VECTOR_CHUNK if lanes > 1 else _ORDERED_SCALAR_CHUNK
        most = _STRIDED_CHUNK if outer and strided_loads(values, last)[1] else _GRAIN
        chunk = k.min(k.ceildiv(k.max(k.const(_GRAIN) // k.dim(cost), 1), multiple) * multiple, most)
        chunk = k.min(chunk, length)
    chunks = k.ceildiv(length, chunk)
    rows_per_task = k.max(k.const(_GRAIN) // (chunk * k.dim(cost)), 1)
    is_idle = k.dim(volume(nest.ordered)).equals(0)
    if nest.is_copy:
        is_idle = is_idle | k.slot(0).equals(k.slot(1))
    task = k.tasks(k.select(is_idle, 0, k.ceildiv(rows, rows_per_task) * chunks))
    first_row = task // chunks * rows_per_task
    first = k.const(0) if chunks.number == 1 or chunk is length else task % chunks * chunk
    stop = k.min(first + chunk, length)
    emitter = Emitter(k, loops)
    is_exact = isinstance(extent, int) and extent % lanes == 0
    last_row = k.min(first_row + rows_per_task, rows)
    with k.points(outer, first_row, last_row) as (_, counters), contextlib.ExitStack() as stack:
        counters |= {counter: stack.enter_context(k.loop(0, k.dim(size))) for counter, size in nest.ordered}
        for position, count in k.vectors(first, stop, lanes, is_exact=is_exact):
            for store in nest.stores:
                emitter.store(store, Point(counters).along(last, position, count))


def _lanes(k: Kernel, nest: Nest, loops: Loops, reductions: list[Scalar]) -> int:
    """How many turns of the innermost loop are computed at once."""
    last, extent = loops[-1]
    steps = [scalars.step_of(store.address, last) for store in nest.stores]
    if None in steps or (nest.ordered and any(step != 1 for step in steps)):
        return 1
    for x in reductions:
        counter, size = x.detail[1][-1]
        if dims.estimate(size) >= k.target.lanes and strided_loads([x], counter)[1] < strided_loads([x], last)[1]:
            return 1  # The reduction takes the vectors instead.
    lanes = k.target.lanes
    jumping = strided_loads([store.value for store in nest.stores], last)[1]
    if jumping > _MAX_JUMPING_LOADS:
        return 1
    if not isinstance(extent, int):
        return lanes
    if extent % (2 * lanes) == 0 and len(nest.stores) == 1 and not jumping:
        return 4 * lanes if reductions and extent % (4 * lanes) == 0 else 2 * lanes
    while lanes > max(extent, 1):
        lanes //= 2
    return lanes
