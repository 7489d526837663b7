"""NonMaxSuppression. A task takes the candidates of one image and class from a heap, best first.

The kept boxes are filed in strips by where they start along the first axis, and a candidate is held only against the
strips that reach it. Exporters move each class to a place of its own and suppress all at once, which this exploits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ferrule.graph import Dim, DType, Node, dims
from ferrule.lowering import Body, Loops, Scalar, Schedule, Store, View, scalars, volume
from ferrule_ep_cpu.kernels.arithmetic import element_of
from ferrule_ep_cpu.kernels.elements import sort_key, widened
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Counters, Kernel
from ferrule_ep_cpu.kernels.sorting import Array, Heap, make_entry, position_of, ranked_length
from ferrule_ep_cpu.llvm.ir import Val

_MOST_STRIPS = 64  # Their flags fill one integer.
_BOXES_IN_A_STRIP = 64  # With fewer, choosing strips costs more than it saves.


@dataclass(frozen=True)
class Suppression:
    tasks: Loops  # The images and the classes.
    boxes: Loops  # Its counter is a position in the input, but for `choice` one among the kept boxes.
    length: Scalar  # Of `boxes`, checked.
    is_candidate: Scalar
    key: Scalar  # Greater for a better box.
    box: tuple[Scalar, ...]  # As in `_Box`.
    most: Scalar
    overlap: Scalar
    choice: Store  # Its `acc` is a kept box's position in the input.
    count: Store  # Its `acc` is the number of kept boxes.


@dataclass(frozen=True)
class ListChoices:
    """Joins what the tasks of a `Suppression` have kept. Its slots are dense: choices, counts and the result."""

    images: Dim
    classes: Dim
    capacity: Dim


class _Box(NamedTuple):
    top: Val
    left: Val
    bottom: Val
    right: Val
    area: Val


def _box(body: Body, node: Node, image: Dim, position: Dim) -> tuple[Scalar, ...]:
    fields = [widened(body.load(body.view(node.operands[0]), (image, position, n))) for n in range(4)]
    pairs = list(zip(fields[:2], fields[2:], strict=True))
    if node.attributes["center_point_box"]:
        low = [centre - size / 2 for centre, size in pairs]
        high = [centre + size / 2 for centre, size in pairs]
    else:
        low = [scalars.apply("min", *pair) for pair in pairs]
        high = [scalars.apply("max", *pair) for pair in pairs]
    return (*low, *high, (high[0] - low[0]) * (high[1] - low[1]))


def lower_suppression(schedule: Schedule, node: Node) -> list[View]:
    scores = schedule.view(node.operands[1])
    body = schedule.body()

    def setting(position: int, dtype: DType) -> Scalar:
        x = node.input(position)
        return scalars.const(0, dtype) if x is None else widened(body.load(schedule.view(x), [0] * x.rank)).cast(dtype)

    (images, image), (classes, kind), (boxes, position) = map(body.loop, scores.shape)
    score = widened(body.load(scores, (image, kind, position)))
    choices = View.new(DType.UINT32, scores.shape)
    counts = View.new(DType.INT64, scores.shape[:2])
    kernel = Suppression(
        tasks=(*images, *classes),
        boxes=boxes,
        length=ranked_length(body, node, scores.shape[2]),
        is_candidate=scalars.const(True, DType.BOOL) if node.input(4) is None else score > setting(4, score.dtype),
        key=~sort_key(-score),  # NaN is worst.
        box=_box(body, node, image, position),
        most=setting(2, DType.INT64),
        overlap=setting(3, score.dtype),
        choice=body.store(choices, (image, kind, position), scalars.accumulator(DType.INT64).cast(DType.UINT32)),
        count=body.store(counts, (image, kind), scalars.accumulator(DType.INT64)),
    )
    schedule.add(body.step(kernel, [node], 64 * dims.product(scores.shape)))

    body = schedule.body()
    loops, index = body.loops(counts.shape)
    total = View.new(DType.INT64, ())
    schedule.add_nest(body, (), [body.store(total, (), scalars.reduce("add", body.load(counts, index), loops))], [node])
    schedule.read_size(node.output.shape[0], total, node)

    body = schedule.body()
    result = View.new(DType.INT64, node.output.shape)
    for view in (choices, counts, result):
        body.locate(view, [0] * len(view.shape))
    schedule.add(body.step(ListChoices(*scores.shape), [node]))
    return [result]


class _Strips:
    """The kept boxes, with an array for each field. Every strip has room for all of its candidates."""

    def __init__(self, k: Kernel, capacity: Dim, element: str) -> None:
        self._k = k
        self._element = element
        self._fields = [Array.scratch(k, capacity + k.target.lanes, element) for _ in _Box._fields]
        self._starts, self._ends = (Array.scratch(k, _MOST_STRIPS) for _ in range(2))
        self._tops, self._bottoms = (Array.scratch(k, _MOST_STRIPS, element) for _ in range(2))
        self._origin, self._density = (k.variable(k.const(0, element)) for _ in range(2))

    def _strip(self, top: Val) -> Val:
        """Any choice would be right, since each strip records how far its boxes reach."""
        place = (top - self._origin.get()) * self._density.get()
        return self._k.min(self._k.max(place, 0), _MOST_STRIPS - 1).convert("fptosi", "i64")

    def lay_out(self, count: Val, most: Val, top_of: Callable[[Val], Val]) -> None:
        """Empty strips for `count` candidates, of which `most` may be kept."""
        k = self._k
        least = k.variable(k.const(math.inf, self._element))
        greatest = k.variable(k.const(-math.inf, self._element))
        with k.loop(0, count) as n:
            least.set(k.min(top_of(n), least.get()))
            greatest.set(k.max(top_of(n), greatest.get()))
        strips = k.min(k.min(count, most) // _BOXES_IN_A_STRIP, _MOST_STRIPS)
        self._origin.set(least.get())
        self._density.set(strips.convert("sitofp", self._element) / (greatest.get() - least.get()))
        with k.loop(0, _MOST_STRIPS) as strip:
            self._ends[strip] = 0
            self._tops[strip] = math.inf
            self._bottoms[strip] = -math.inf
        with k.loop(0, count) as n:
            strip = self._strip(top_of(n))
            self._ends[strip] = self._ends[strip] + 1
        used = k.variable(0)
        with k.loop(0, _MOST_STRIPS) as strip:
            start = used.get()
            used.set(start + self._ends[strip])
            self._starts[strip] = start
            self._ends[strip] = start

    def add(self, box: _Box, count: Val) -> None:
        k = self._k
        strip = self._strip(box.top)
        # A strip overflows only if another thread changes the caller's boxes meanwhile.
        place = k.min(self._ends[strip], count - 1)
        for values, x in zip(self._fields, box, strict=True):
            values[place] = x
        self._ends[strip] = place + 1
        self._tops[strip] = k.min(box.top, self._tops[strip])
        self._bottoms[strip] = k.max(box.bottom, self._bottoms[strip])

    def suppresses(self, box: _Box, overlap: Val) -> Val:
        k = self._k
        lanes = k.target.lanes
        reaches = (self._tops.vector(0, _MOST_STRIPS) < box.bottom) & (self._bottoms.vector(0, _MOST_STRIPS) > box.top)
        found = k.variable(0)
        with k.true_lanes(reaches | (overlap < 0)) as strip:  # Boxes that are apart exceed a negative threshold too.
            position = k.variable(self._starts[strip])
            end = self._ends[strip]
            with k.forever() as stop_if:
                first = position.get()
                stop_if((first >= end) | found.get().differs(0))
                kept = _Box(*(values.vector(first, lanes) for values in self._fields))
                height = k.max(k.min(kept.bottom, box.bottom) - k.max(kept.top, box.top), 0)
                width = k.max(k.min(kept.right, box.right) - k.max(kept.left, box.left), 0)
                shared = height * width
                exceeds = shared / (kept.area + box.area - shared) > overlap
                filled = (k.const(1) << k.min(end - first, lanes)) - 1
                found.set(exceeds.as_bits() & filled)
                position.set(first + lanes)
        return found.get().differs(0)


def _suppress(k: Kernel, kernel: Suppression, emitter: Emitter, counters: Counters, length: Val) -> Val:
    """Returns how many boxes it keeps."""
    ((counter, capacity),) = kernel.boxes
    heap = Heap(k, capacity, kernel.key.dtype)
    strips = _Strips(k, capacity, element_of(kernel.overlap.dtype))
    most = emitter.value(kernel.most, Point())
    overlap = emitter.value(kernel.overlap, Point())

    def at(position: Val, lanes: int = 1, acc: Val | None = None) -> Point:
        return Point(counters).along(counter, position, lanes, acc)

    def mirrored(position: Val) -> Val:
        """Of equal scores, the first must be the greatest entry."""
        return length - 1 - position

    size = k.variable(0)
    for start, lanes in k.vectors(0, length, k.target.lanes):
        with k.true_lanes(emitter.value(kernel.is_candidate, at(start, lanes)).splat(lanes)) as lane:
            size.set(size.get() + 1)
            heap.entries[size.get()] = make_entry(emitter.value(kernel.key, at(start + lane)), mirrored(start + lane))
    count = size.get()
    heap.arrange(count)
    strips.lay_out(count, most, lambda n: emitter.value(kernel.box[0], at(mirrored(position_of(heap.entries[n + 1])))))

    kept = k.variable(0)
    with k.forever() as stop_if:
        left = size.get()
        stop_if(left.equals(0) | (kept.get() >= most))
        size.set(left - 1)
        position = mirrored(position_of(heap.pop(left)))
        box = _Box(*(emitter.value(x, at(position)) for x in kernel.box))
        with k.when(~strips.suppresses(box, overlap)):
            strips.add(box, count)
            emitter.store(kernel.choice, at(kept.get(), 1, position))
            kept.set(kept.get() + 1)
    return kept.get()


def generate_suppression(k: Kernel, kernel: Suppression) -> None:
    counters = k.decode(kernel.tasks, k.tasks(k.dim(volume(kernel.tasks))))
    emitter = Emitter(k)
    length = emitter.value(kernel.length, Point())
    with k.when(length.equals(0)):
        emitter.store(kernel.count, Point(counters, acc=length))
        k.leave()
    emitter.store(kernel.count, Point(counters, acc=_suppress(k, kernel, emitter, counters, length)))


def generate_choice_list(k: Kernel, kernel: ListChoices) -> None:
    k.tasks(1)
    choices = Array(k.slot(0), "i32")
    counts = Array(k.slot(1))
    result = Array(k.slot(2))
    written = k.variable(0)
    with k.loop(0, k.dim(kernel.images)) as image, k.loop(0, k.dim(kernel.classes)) as kind:
        task = image * k.dim(kernel.classes) + kind
        with k.loop(0, counts[task]) as n:
            box = choices[task * k.dim(kernel.capacity) + n].convert("zext", "i64")
            row = written.get()
            for column, x in enumerate((image, kind, box)):
                result[3 * row + column] = x
            written.set(row + 1)
