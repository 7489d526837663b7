"""Copies that swap the contiguous axis, in blocks that are turned in registers."""

from __future__ import annotations

from ferrule.graph import dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Nest, Store, scalars, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.packing import BLOCK, transposed

_SIDE = 128  # Of a task's square.
_BAND = 16  # Elements in a cache line. A band's lines are all used while they are in the cache.


def contiguous_source(nest: Nest) -> Symbol | None:
    """If the nest is such a copy, the counter along which it reads neighbours."""
    (store, *others) = nest.stores
    source = nest.stores[0].value
    if others or nest.ordered or len(nest.loops) < 2 or source.op != "load" or source.dtype.itemsize not in (1, 4):
        return None
    if len(source.args) > 1 or source.args[0].args or store.address.args:
        return None
    last, extent = nest.loops[-1]
    if (
        scalars.step_of(store.address, last) != 1
        or scalars.step_of(source.args[0], last) in (0, 1)
        or dims.estimate(extent) < BLOCK
    ):
        return None
    found = (
        counter
        for counter, size in nest.loops
        if scalars.step_of(source.args[0], counter) == 1 and dims.estimate(size) >= BLOCK
    )
    return next(found, None)


def generate_transposition(k: Kernel, nest: Nest, down: Symbol) -> None:
    (store,) = nest.stores
    across = nest.loops[-1][0]
    extents = dict(nest.loops)
    outer = tuple(loop for loop in nest.loops if loop[0] not in (down, across))
    rows = k.dim(extents[down])
    columns = k.dim(extents[across])
    emitter = Emitter(k)
    high = k.ceildiv(rows, _SIDE)
    wide = k.ceildiv(columns, _SIDE)
    task = k.tasks(k.dim(volume(outer)) * high * wide)
    counters = k.decode(outer, task // wide // high)
    top = task // wide % high * _SIDE
    left = task % wide * _SIDE
    bottom = k.min(top + _SIDE, rows)
    right = k.min(left + _SIDE, columns)
    whole_bottom = bottom // BLOCK * BLOCK
    whole_right = right // BLOCK * BLOCK
    turned = scalars.accumulator(store.value.dtype)
    # Lines that lie far apart may share a cache set, so the side with the longer stride uses each line up at once.
    steps = scalars.step_of(store.address, down), scalars.step_of(store.value.args[0], across)
    written, read = (abs(dims.estimate(step)) if step is not None else 0 for step in steps)
    spans = [(top, whole_bottom), (left, whole_right)][:: -1 if written > read else 1]
    with (
        k.loop(*spans[0], _BAND) as band,
        k.loop(*spans[1], BLOCK) as second,
        k.loop(band, k.min(band + _BAND, spans[0][1]), BLOCK) as first,
    ):
        row, column = (second, first) if written > read else (first, second)
        points = [Point(counters | {across: column + n}).along(down, row, BLOCK) for n in range(BLOCK)]
        for n, line in enumerate(transposed([emitter.value(store.value, at) for at in points])):
            at = Point(counters | {down: row + n}).along(across, column, BLOCK, line)
            emitter.store(Store(store.slot, store.address, turned), at)
    with k.loop(top, bottom) as row, k.loop(k.select(row < whole_bottom, whole_right, left), right) as column:
        emitter.store(store, Point(counters | {down: row, across: column}))
