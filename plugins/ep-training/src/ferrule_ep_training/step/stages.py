"""Runs a graph that has collectives. The nodes between two of them are a stage, which any provider can compile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule.graph import Array, Builder, Dim, DType, Graph, Node, Sizes, TensorType, Value, dims
from ferrule.runtime import Function, Runtime
from ferrule_ep_training.step.collectives import ALL_GATHER, REDUCE_SCATTER, Collectives
from ferrule_ep_training.step.recompute import VIEWS
from ferrule_ep_training.step.sharding import Held, place_weights, scatter_gradients
from ferrule_ep_training.step.state import FLOAT_BYTES, Store, TrainingState, host_zeros, view

_COLLECTIVES = (ALL_GATHER, REDUCE_SCATTER)
_CACHE_LINE = 64
# In a stage. A provider hands a freed buffer to any later value, so in one long backward pass all would grow to the
# size of the attention scores.
_MOST_PRODUCTS = 128


def stand_ins(shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Arrays that only tell their shapes. They share pages that are never touched."""
    nothing = host_zeros(max(map(math.prod, shapes), default=0))
    return [view(nothing, 0, shape) for shape in shapes]


@dataclass
class _Stage:
    function: Function
    reads: list[Value]
    writes: list[Value]
    last_reads: list[Value] = field(default_factory=list)


class Scratch:
    """Host memory for what one stage leaves for another. Fresh pages would cost a fault each, in every pass."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        if size > self._bytes.size:
            self._bytes = np.empty(0, np.uint8)
            self._bytes = host_zeros(size // FLOAT_BYTES * 5 // 4 + 1).view(np.uint8)
        return self._bytes


class _Schedule:
    """One typed variant, cut at its collectives. It takes the graph's nodes."""

    def __init__(
        self, runtime: Runtime, graph: Graph, held: Mapping[Value, Held], totals: Mapping[Value, Held]
    ) -> None:
        self.inputs = list(graph.inputs)
        self.outputs = list(graph.outputs)
        self.held = {**held, **totals}
        sizes = (dim for value in graph.values() for dim in _sizes_in(value))
        self.symbols = sorted({symbol for dim in set(sizes) for symbol in dims.symbols(dim)}, key=lambda x: x.name)
        self._position = {node: n for n, node in enumerate(graph.nodes)}
        self.steps: list[_Stage | Node] = []
        needed = {*self.outputs, *totals}
        for nodes in reversed(_runs(graph.nodes)):
            if nodes[0].op in _COLLECTIVES:
                self.steps += reversed(nodes)
            elif writes := [value for node in nodes for value in node.outputs if value in needed]:
                reads, part = self._extract(set(nodes), writes)
                last_reads = [value for value in reads if value not in needed]
                self.steps.append(_Stage(runtime.compile(part), reads, writes, last_reads))
                needed.update(reads)
        self.steps.reverse()
        collectives = [step for step in self.steps if isinstance(step, Node)]
        self.calls = tuple((node.op, node.attributes["store"], node.attributes["bucket"]) for node in collectives)
        self.slots = self._assign_slots()

    def _extract(self, own: set[Node], writes: list[Value]) -> tuple[list[Value], Graph]:
        """The stage takes an empty [n, 0] for each size symbol, and then what it reads. Views are made again."""
        reads: list[Value] = []
        nodes: set[Node] = set()
        seen = set(writes)
        pending = list(writes)
        while pending:
            value = pending.pop()
            if (node := value.producer) is not None and (node in own or node.op in VIEWS):
                nodes.add(node)
                pending += [x for x in dict.fromkeys(node.operands) if x not in seen]
                seen.update(node.operands)
            elif not value.is_known:
                reads.append(value)
        source = Graph("stage", nodes=sorted(nodes, key=self._position.__getitem__))
        part = source.copy(reads, writes, {value: Value(value.name, value.type) for value in reads})
        # Typing the stage invents symbols, whose names must not meet those that were invented before.
        names = {symbol: dims.symbol(f"size {symbol.name}") for symbol in self.symbols}
        for value in part.values():
            if isinstance(value.type, TensorType) and not value.type.is_static:
                value.type = TensorType(value.dtype, [dims.substitute(dim, names) for dim in value.shape])
            if (contents := value.symbolic) is not None:
                value.symbolic = np.array([dims.substitute(x, names) for x in contents.flat], object)
                value.symbolic.shape = contents.shape
        part.inputs[:0] = [Value(str(size), TensorType(DType.FLOAT, [size, 0])) for size in names.values()]
        return reads, part

    def _assign_slots(self) -> dict[Value, tuple[Dim, int]]:
        """Values of one size share a slot if they are never needed together."""
        slots: dict[Value, tuple[Dim, int]] = {}
        free: dict[Dim, list[int]] = {}
        numbers = itertools.count()
        for stage in (step for step in self.steps if isinstance(step, _Stage)):
            for value in stage.writes:
                if isinstance(value.type, TensorType) and value not in self.held and value not in self.outputs:
                    size = value.size * value.dtype.numpy.itemsize
                    slots[value] = size, free[size].pop() if free.get(size) else next(numbers)
            for size, number in (slots[value] for value in stage.last_reads if value in slots):
                free.setdefault(size, []).append(number)
        return slots

    def lay_out(self, sizes: Sizes, scratch: Scratch) -> dict[Value, Array]:
        starts = {}
        end = 0
        for size, number in dict.fromkeys(self.slots.values()):
            starts[number] = end
            end += -(-dims.evaluate(size, sizes) // _CACHE_LINE) * _CACHE_LINE
        memory = scratch.take(end)
        return {
            value: np.ndarray(dims.evaluate_shape(value.shape, sizes), value.dtype.numpy, memory.data, starts[number])
            for value, (_, number) in self.slots.items()
        }


def _runs(nodes: Sequence[Node]) -> list[list[Node]]:
    """Each is of collectives, or is a stage."""
    products = itertools.accumulate(node.op in ("MatMul", "Gemm") for node in nodes)
    keys = {
        node: None if node.op in _COLLECTIVES else n // _MOST_PRODUCTS for node, n in zip(nodes, products, strict=True)
    }
    return [list(run) for _, run in itertools.groupby(nodes, keys.__getitem__)]


def _sizes_in(value: Value) -> list[Dim]:
    shape = value.shape if isinstance(value.type, TensorType) else ()
    return [*shape, *(() if value.symbolic is None else value.symbolic.flat)]


class StagedFunction:
    """Like a `Function`, but the inputs at the positions in `held` only stand in for tensors of the state.

    If some are gradients, the first outputs are their new values. Those go to the state, and are not returned.
    """

    def __init__(
        self,
        runtime: Runtime,
        graph: Graph,
        transform: Callable[[Graph], None] | None,
        held: Mapping[int, Held],
        state: TrainingState,
        collectives: Collectives,
        scratch: Scratch,
    ) -> None:
        self._runtime = runtime
        self._transform = transform
        self._held = held
        self._state = state
        self._collectives = collectives
        self._scratch = scratch
        self._schedules: list[_Schedule] = []
        # What is left of the graph checks the inputs' sizes, and tells which schedule fits them.
        self._choose = Runtime(threads=1).compile(graph, self._add_schedule)

    def _add_schedule(self, graph: Graph) -> None:
        if self._transform is not None:
            self._transform(graph)
        held = {graph.inputs[position]: found for position, found in self._held.items()}
        sums = [value for value, found in held.items() if found.store == "gradients"]
        place_weights(graph, weights := {value: found for value, found in held.items() if found.store != "gradients"})
        graph.refresh_types()
        totals = {new: held[old] for old, new in zip(sums, graph.outputs, strict=False) if new is not old}
        graph.set_outputs(graph.outputs[len(sums) :])
        if self._state.gradients.buckets.workers > 1:
            scatter_gradients(graph, totals)
        self._schedules.append(schedule := _Schedule(self._runtime, graph, held | weights, totals))
        graph.nodes = []
        sizes = [len(self._schedules) - 1, *map(dims.of_atom, schedule.symbols)]
        graph.set_outputs([Builder(graph).constant(sizes, DType.INT64)])

    def __call__(self, inputs: Sequence[Any], *, is_last: bool = False) -> list[Any]:
        """After the pass that `is_last`, this worker adds no more to the gradients."""
        which, *numbers = self._choose(inputs)[0].tolist()
        schedule = self._schedules[which]
        sizes = dict(zip(schedule.symbols, numbers, strict=True))
        carriers = [np.empty((number, 0), np.float32) for number in numbers]
        places = schedule.lay_out(sizes, self._scratch) if self._runtime.device is None else {}
        run = _Pass(self._state, self._collectives, schedule.held, dict(zip(schedule.inputs, inputs, strict=True)))
        self._collectives.take_turn(schedule.calls)
        for step in schedule.steps:
            if isinstance(step, Node):
                run.communicate(step, is_last=is_last)
            else:
                run.compute(step, carriers, places)
        return [value.read(sizes) if value.is_known else run.read(value) for value in schedule.outputs]


class _Pass:
    """What one run of a schedule holds."""

    def __init__(
        self, state: TrainingState, collectives: Collectives, held: Mapping[Value, Held], values: dict[Value, Any]
    ) -> None:
        self._state = state
        self._collectives = collectives
        self._held = held
        self._values = values
        self._gradients: dict[int, Any] = {}

    def read(self, value: Value) -> Any:
        if (found := self._held.get(value)) is None:
            return self._values[value]
        store: Store = getattr(self._state, found.store)
        if not store.is_split:
            return store.views[found.name]
        if store is not self._state.gradients:
            whole = self._values[value].result()
        elif (whole := self._gradients.get(found.bucket)) is None:
            whole = self._gradients[found.bucket] = self._collectives.blank_gradients(found.bucket)
        layout = store.buckets.all[found.bucket].layout
        return view(whole, layout.starts[found.name], layout.shapes[found.name])

    def compute(self, stage: _Stage, carriers: list[Array], places: Mapping[Value, Array]) -> None:
        targets = [self.read(value) if value in self._held else places.get(value) for value in stage.writes]
        results = stage.function([*carriers, *map(self.read, stage.reads)], targets)
        self._values.update((x, result) for x, result in zip(stage.writes, results, strict=True) if x not in self._held)
        for value in stage.last_reads:
            self._values.pop(value, None)

    def communicate(self, node: Node, *, is_last: bool) -> None:
        bucket = node.attributes["bucket"]
        if node.op == ALL_GATHER:
            arrival = self._collectives.all_gather(getattr(self._state, node.attributes["store"]), bucket)
            self._values.update(dict.fromkeys(node.outputs, arrival))
        elif self._state.is_split:
            self._collectives.reduce_scatter(bucket, self._gradients.pop(bucket))
        elif is_last:
            self._collectives.release(bucket)
