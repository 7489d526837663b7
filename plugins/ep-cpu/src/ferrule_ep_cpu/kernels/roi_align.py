"""RoiAlign. A task is one row of a region's bins, and a vector holds neighbouring channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ferrule.graph import Builder, Dim, DType, Node, Value, dims
from ferrule.graph.dims import Symbol
from ferrule.lowering import Body, Loops, Scalar, Schedule, Store, View, after_checks, channels_last, scalars, volume
from ferrule.ops import HALVES, MOST_SAMPLES, cast, widen
from ferrule.passes import Rewrites
from ferrule_ep_cpu.kernels.arithmetic import element_of
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.sorting import Array
from ferrule_ep_cpu.llvm.ir import Val

wide_roi_align = Rewrites("RoiAlign in float32")


@wide_roi_align("RoiAlign")
def align_in_float32(g: Builder, node: Node) -> Value | None:
    x, rois, images = node.operands
    if x.dtype not in HALVES:
        return None
    return cast(g, g.RoiAlign(widen(g, x), widen(g, rois), images, **node.attributes), x.dtype)


@dataclass(frozen=True)
class Side:
    """How one region is sampled along one axis of the image."""

    counter: Symbol  # A pixel's position.
    size: Dim
    start: Scalar
    bin_length: Scalar
    samples: Scalar  # In a bin.


@dataclass(frozen=True)
class RoiAlign:
    tasks: Loops  # The regions, and the rows of bins.
    columns: Loops
    channels: Loops
    image: Scalar  # Checked.
    sides: tuple[Side, Side]
    pixel: Scalar
    is_average: bool
    store: Store  # Its `acc` is the bin's result.


def takes_roi_align(node: Node) -> bool:
    return node.output.dtype not in HALVES


def _side(body: Body, node: Node, region: Dim, axis: int) -> Side:
    attributes = node.attributes
    x, rois = node.operands[:2]
    size = x.shape[axis]
    bins = attributes["output_height" if axis == 2 else "output_width"]
    is_centred = attributes["coordinate_transformation_mode"] == "half_pixel"
    corners = (body.load(body.view(rois), (region, corner - axis)) for corner in (3, 5))
    start, end = (corner * attributes["spatial_scale"] - (0.5 if is_centred else 0) for corner in corners)
    span = end - start if is_centred else scalars.apply("max", end - start, 1)
    wanted = scalars.const(attributes["sampling_ratio"], x.dtype) if attributes["sampling_ratio"] > 0 else span / bins
    most = body.index(dims.maximum(2 * size, MOST_SAMPLES)).cast(x.dtype)
    is_sane = (abs(start + span) < math.inf) & (wanted * bins <= most)
    low, high = (part.cast(DType.FLOAT).bitcast(DType.UINT32).cast(DType.INT64) for part in (start, span))
    samples = scalars.select(wanted > 0, scalars.apply("ceil", wanted), 0).cast(DType.INT64)
    checked = body.checked(node, "region", low | (high << 32), is_sane, size)
    samples = after_checks(body, samples, [body.bind(checked)])
    return Side(body.variable(), size, start.cast(DType.DOUBLE), (span / bins).cast(DType.DOUBLE), samples)


def lower_roi_align(schedule: Schedule, node: Node) -> list[View]:
    x = schedule.arranged(schedule.view(node.operands[0]), node, channels_last(4))
    target = schedule.workplace(node.output, channels_last(4))
    body = schedule.body()
    (regions, region), (channels, channel), (rows, row), (columns, column) = map(body.loop, target.shape)
    image = body.position(node, body.load(schedule.view(node.operands[2]), [region]), x.shape[0], operand=2)
    sides = _side(body, node, region, 2), _side(body, node, region, 3)
    pixel = body.load(x, (image, channel, *(dims.of_atom(side.counter) for side in sides)))
    store = body.store(target, (region, channel, row, column), scalars.accumulator(x.dtype))
    is_average = node.attributes["mode"] == "avg"
    kernel = RoiAlign((*regions, *rows), columns, channels, body.index(image), sides, pixel, is_average, store)
    schedule.add(body.step(kernel, [node], 32 * node.output.size))
    return [target]


@contextmanager
def _samples(k: Kernel, emitter: Emitter, side: Side, at: Point, bin_: Val) -> Iterator[list[tuple[Val, Val]]]:
    """Loop over a bin's samples. Yields the position and weight of the pixels before and after each."""
    start, length, count = (emitter.value(x, at) for x in (side.start, side.bin_length, side.samples))
    size = k.dim(side.size)

    def real(n: Val) -> Val:
        return n.convert("sitofp", "double")

    with k.loop(0, count) as sample:
        place = start + (real(bin_) + (real(sample) + 0.5) / real(count)) * length
        is_inside = (place >= -1) & (place <= real(size))
        place = k.min(k.max(place, 0), real(size - 1))
        before = place.convert("fptosi", "i64")
        share = place - real(before)
        yield [
            (before, k.select(is_inside, 1 - share, 0)),
            (k.min(before + 1, size - 1), k.select(is_inside, share, 0)),
        ]


def generate_roi_align(k: Kernel, align: RoiAlign) -> None:
    counters = k.decode(align.tasks, k.tasks(k.dim(volume(align.tasks))))
    task = Point(counters)
    emitter = Emitter(k)
    element = element_of(align.pixel.dtype)
    ((channel, channels),) = align.channels
    ((column, columns),) = align.columns
    down, across = align.sides
    totals = Array.scratch(k, channels, element)
    emitter.value(align.image, task)
    samples = emitter.value(down.samples, task) * emitter.value(across.samples, task)

    def vectors() -> Iterator[tuple[Val, int]]:
        return k.vectors(0, k.dim(channels), k.target.lanes)

    def combine(total: Val, pixel: Val, weight: Val) -> Val:
        if align.is_average:
            return k.fma(pixel, weight, total)
        term = pixel * weight
        return k.select((term > total) | term.differs(term), term, total)

    with k.loop(0, k.dim(columns)) as bin_column:
        for position, lanes in vectors():
            totals[position] = k.const(0 if align.is_average else -math.inf, element, lanes)
        with (
            _samples(k, emitter, down, task, counters[align.tasks[1][0]]) as rows,
            _samples(k, emitter, across, task, bin_column) as neighbours,
        ):
            for position, lanes in vectors():
                total = totals.vector(position, lanes)
                for (y, u), (x, v) in itertools.product(rows, neighbours):
                    at = Point({**counters, down.counter: y, across.counter: x}).along(channel, position, lanes)
                    total = combine(total, emitter.value(align.pixel, at), (u * v).convert("fptrunc", element))
                totals[position] = total
        for position, lanes in vectors():
            total = totals.vector(position, lanes)
            if align.is_average:
                total = total / samples.convert("sitofp", element)
            result = k.select(samples > 0, total, 0)
            emitter.store(align.store, Point({**counters, column: bin_column}).along(channel, position, lanes, result))
