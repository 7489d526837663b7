"""Fused loop nests."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from ferrule.graph import Dim, dims
from ferrule.lowering import Loops, Nest, Scalar, Store, scalars, volume
from ferrule_ep_cpu.kernels.expressions import (
    Emitter,
    Point,
    has_work_by_column,
    masked_vectors,
    may_mask,
    strided_loads,
)
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.transposition import contiguous_source, generate_transposition
from ferrule_ep_cpu.llvm.ir import Val
from ferrule_ep_cpu.target import Target

_GRAIN = 8192  # Elements in a task: a few microseconds.
_CHUNK_MULTIPLE = 64  # Of every vector length.
_MAX_JUMPING_LOADS = 4  # Each is written out for every lane, which gains little and takes long to compile.
_STRIDED_CHUNK = 256  # Few enough cache lines that the next row still finds them.
# Each turn of an ordered loop jumps to other memory, and should use whole cache lines there.
_ORDERED_SCALAR_CHUNK = 16
_ORDERED_VECTOR_CHUNK = 256
_MAX_WOVEN = 4

_UNUSED = dims.symbols(dims.variable("unused"))


def nest_traits(nest: Nest, target: Target) -> Hashable:
    """What the code relies on in sizes. Kernels may share code only where these are equal."""
    reductions = tuple(x.detail for x in scalars.walk(store.value for store in nest.stores) if x.op == "reduce")
    extent = volume(nest.loops[-1:])
    whole_vectors = tuple(extent % (n * target.lanes) == 0 for n in ((1, 2, 4) if reductions else (1, 2)))
    return reductions, whole_vectors


def generate_nest(k: Kernel, nest: Nest) -> None:
    if (down := contiguous_source(nest)) is not None:
        return generate_transposition(k, nest, down)
    loops: Loops = nest.loops or tuple((counter, 1) for counter in _UNUSED)
    woven = _woven(k, nest)
    loops = loops[: len(loops) - len(woven)]
    outer = loops[:-1]
    last, extent = loops[-1]
    values = [store.value for store in nest.stores]
    reductions = [x for x in scalars.walk(values) if x.op == "reduce"]
    inner = [x for x in reductions if last in x.free]
    lanes = _lanes(k, nest, loops, inner)
    cost: Dim = (len(values) + sum(volume(x.detail[1]) for x in inner)) * volume(nest.ordered + woven)
    length = k.dim(extent)
    rows = k.dim(volume(outer))
    # One that only counts, as a pool does for its divisor, is no statistic.
    shares_statistics = any(last not in x.free and any(y.op == "load" for y in scalars.walk([x])) for x in reductions)
    if shares_statistics:  # Each piece of a row would compute the row's statistics again.
        chunk = length
    else:
        multiple = _CHUNK_MULTIPLE if lanes > 1 else 1
        if nest.ordered and strided_loads(values, last)[0]:
            multiple = _ORDERED_VECTOR_CHUNK if lanes > 1 else _ORDERED_SCALAR_CHUNK
        most = _STRIDED_CHUNK if outer and strided_loads(values, last)[1] else _GRAIN
        chunk = k.min(k.ceildiv(k.max(k.const(_GRAIN) // k.dim(cost), 1), multiple) * multiple, most)
        chunk = k.min(chunk, length)
    is_exact = extent % lanes == 0
    has_rest = lanes > 1 and not is_exact
    can_repeat = has_rest and _can_repeat(nest)
    is_dense = not woven and all(scalars.step_of(store.address, last) == 1 for store in nest.stores)
    # Stepping back needs the body only once, but only if the row is known to hold a vector.
    is_masked = has_rest and not (can_repeat and isinstance(extent, int)) and is_dense and may_mask(k, values, last)
    overlaps = can_repeat and not is_masked
    # A vector that steps back must stay in its task, so less than one goes to the piece before it.
    chunks = k.ceildiv(k.max(length - (lanes - 1), k.min(length, 1)) if overlaps else length, chunk)
    rows_per_task = k.max(k.const(_GRAIN) // (chunk * k.dim(cost)), 1)
    is_idle = k.dim(volume(nest.ordered)).equals(0)
    if nest.is_copy:
        is_idle = is_idle | k.slot(0).equals(k.slot(1))
    task = k.tasks(k.select(is_idle, 0, k.ceildiv(rows, rows_per_task) * chunks))
    first_row = task // chunks * rows_per_task
    first = k.const(0) if chunks.number == 1 or chunk is length else task % chunks * chunk
    stop = k.min(first + chunk, length)
    if overlaps:
        stop = length if chunks.number == 1 else k.select(length - stop < lanes, length, stop)
    emitter = Emitter(k, loops)
    side_by_side = in_turns(values)
    last_row = k.min(first_row + rows_per_task, rows)

    def vectors() -> Iterator[Point]:
        if is_masked:
            for position, live in masked_vectors(k, first, stop, lanes):
                yield replace(Point().along(last, position, lanes), live=live)
        elif overlaps:
            pieces = _overlapping(k, first, stop, lanes, is_long=isinstance(extent, int))
            yield from (Point().along(last, *piece) for piece in pieces)
        else:
            yield from (Point().along(last, *piece) for piece in k.vectors(first, stop, lanes, is_exact=is_exact))

    def compute(at: Point) -> None:
        for term in side_by_side:
            emitter.value(term, at)
        for store in nest.stores:
            if woven:
                _store_woven(emitter, store, at, woven)
            else:
                emitter.store(store, at)

    is_plain = lanes > 1 and len(values) == 1 and not nest.ordered and not shares_statistics
    if outer and is_plain and has_work_by_column(values, last, outer[-1][0]):
        # Down a column of vectors, that work is done once for all the task's rows.
        for at in vectors():
            with k.points(outer, first_row, last_row) as (_, counters):
                compute(replace(at, counters={**counters, **at.counters}))
        return
    with k.points(outer, first_row, last_row) as (_, counters), contextlib.ExitStack() as stack:
        counters |= {counter: stack.enter_context(k.loop(0, k.dim(size))) for counter, size in nest.ordered}
        for at in vectors():
            compute(replace(at, counters={**counters, **at.counters}))


def _woven(k: Kernel, nest: Nest) -> Loops:
    """The innermost loop, if it is too short for vectors and the next one reads neighbours, as in upsampling."""
    if len(nest.loops) < 2 or len(nest.stores) > 1 or nest.ordered:
        return ()
    (store,) = nest.stores
    (row, length), (last, extent) = nest.loops[-2:]
    if not isinstance(extent, int) or not 1 < extent <= _MAX_WOVEN or dims.estimate(length) < k.target.lanes:
        return ()
    is_dense = (scalars.step_of(store.address, row), scalars.step_of(store.address, last)) == (extent, 1)
    is_light = all(x.op not in ("reduce", "reload") for x in scalars.walk([store.value]))
    return nest.loops[-1:] if is_dense and is_light and not strided_loads([store.value], row)[1] else ()


def _store_woven(emitter: Emitter, store: Store, at: Point, woven: Loops) -> None:
    """A vector for each turn of the `woven` loop, shuffled into the order of memory."""
    k = emitter.k
    ((counter, extent),) = woven
    assert isinstance(extent, int)
    points = [replace(at, counters={**at.counters, counter: k.const(turn)}) for turn in range(extent)]
    parts = [emitter.value(store.value, point).splat(at.lanes) for point in points]
    if at.lanes == 1:
        for point in points:
            emitter.store(store, point)
        return
    while len(parts) > 1:
        pairs = itertools.zip_longest(parts[::2], parts[1::2])
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    line = parts[0].shuffle([turn * at.lanes + lane for lane in range(at.lanes) for turn in range(extent)])
    whole = Store(store.slot, store.address, scalars.accumulator(store.value.dtype))
    emitter.store(whole, at.along(counter, k.const(0), line.lanes, line))


def _can_repeat(nest: Nest) -> bool:
    """Whether computing a point twice does no harm. What is read at a store's address may be the very same memory."""
    addresses = {store.address for store in nest.stores}
    slots = {store.slot for store in nest.stores}
    loads = (x for x in scalars.walk(store.value for store in nest.stores) if x.op in ("load", "reload"))
    return not nest.ordered and not any(x.op == "reload" or x.detail in slots or x.args[0] in addresses for x in loads)


def _overlapping(k: Kernel, first: Val, stop: Val, lanes: int, *, is_long: bool) -> Iterator[tuple[Val, int]]:
    """As `Kernel.vectors`, but the last vector steps back to end at `stop`. `is_long` promises room for one."""
    middle = stop if is_long else k.select(stop - first < lanes, first, stop)
    with k.loop(first, middle, lanes) as position:
        yield k.min(position, stop - lanes), lanes
    if not is_long:
        with k.loop(middle, stop) as position:
            yield position, 1


def in_turns(values: list[Scalar]) -> list[Scalar]:
    """The terms of several chains of sums, in turns. One chain after another would spill the loads that they share."""
    depths: dict[Scalar, int] = {}
    for x in scalars.walk(values):
        if x.op in ("reduce", "reload"):
            return []
        if x.op == "fma":
            depths[x] = depths.get(x.args[2], 0) + 1
    return sorted(depths, key=depths.__getitem__) if len(values) > 1 else []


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
    if extent % (2 * lanes) == 0 and len(nest.stores) == 1 and not jumping:
        return 4 * lanes if reductions and extent % (4 * lanes) == 0 else 2 * lanes
    while isinstance(extent, int) and lanes > max(extent, 1):
        lanes //= 2
    return lanes
