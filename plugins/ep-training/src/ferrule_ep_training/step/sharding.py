"""Passes that put a step's weights where they are read, and its collectives into its graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ferrule.graph import Builder, DType, Graph, Node, TensorType, Value
from ferrule.ops import OPTIMIZATION_BARRIER
from ferrule_ep_training.step.collectives import ALL_GATHER, REDUCE_SCATTER
from ferrule_ep_training.step.packing import Packing
from ferrule_ep_training.step.recompute import VIEWS, repeated

_MOST_BETWEEN = 2  # A gathered bucket is kept for its next use if no more others are used until then.


@dataclass(frozen=True)
class Held:
    """A tensor in one of the state's stores."""

    store: str
    name: str
    bucket: int
    is_split: bool
    packing: Packing | None = None

    @property
    def home(self) -> tuple[str, int]:
        return self.store, self.bucket


def place_weights(graph: Graph, held: dict[Value, Held]) -> None:
    """Gather and unpack each weight of `held` just before each use, so that it is not kept from one to the next.

    A gather starts while the bucket before it is in use. `held` gets the values that stand for the stored tensors.
    """
    _Placer(graph, held).run()


class _Placer:
    def __init__(self, graph: Graph, held: dict[Value, Held]) -> None:
        self._graph = graph
        self._held = held
        self._g = Builder(graph)
        self._roots = {value: value for value, found in held.items() if found.is_split or found.packing}
        self._readers: list[Node] = []  # All nodes but the views and casts of those weights.
        for node in graph.nodes:
            is_derived = node.op in (*VIEWS, "Cast") and all(x.is_known for x in node.operands[1:])
            if is_derived and node.operands[0] in self._roots and not node.output.is_output:
                self._roots[node.output] = self._roots[node.operands[0]]
            else:
                self._readers.append(node)
        self._stored: dict[Value, Value] = {}

    def _runs(self) -> list[tuple[int, dict[Value, None]]]:
        """For each gather, the first reader and the weights that are read."""
        runs: list[tuple[int, dict[Value, None]]] = []
        recent: dict[str, dict[int, dict[Value, None]]] = {}
        for position, node in enumerate(self._readers):
            for weight in (self._roots[x] for x in node.operands if x in self._roots):
                if (found := self._held[weight]).is_split:
                    kept = recent.setdefault(found.store, {})
                    if (weights := kept.pop(found.bucket, None)) is None:
                        runs.append((position, weights := {}))
                    weights[weight] = None
                    kept[found.bucket] = weights
                    if len(kept) > _MOST_BETWEEN + 1:
                        del kept[next(iter(kept))]
        return runs

    def _fresh(self, weight: Value) -> Value:
        packing = self._held[weight].packing
        value = Value(weight.name, TensorType(DType.FLOAT, packing.packed_shape) if packing else weight.type)
        self._held[value] = self._held[weight]
        return value

    def _gather(self, weights: Iterable[Value]) -> dict[Value, Value]:
        gathered = {weight: self._fresh(weight) for weight in weights}
        store, bucket = self._held[next(iter(gathered))].home
        self._g.nodes.append(Node(ALL_GATHER, [], list(gathered.values()), {"store": store, "bucket": bucket}))
        return gathered

    def run(self) -> None:
        runs = self._runs()
        gathers = (self._gather(weights) for _, weights in runs)
        arriving = next(gathers, {})
        starts = {position: len(list(group)) for position, group in itertools.groupby(start for start, _ in runs)}
        g = self._g
        with g:
            for position, node in enumerate(self._readers):
                for _ in range(starts.get(position, 0)):
                    self._stored |= arriving
                    arriving = next(gathers, {})
                g.source = node
                if (rows := self._unpacked_rows(node)) is not None:
                    self._graph.replace(node.output, rows)
                    node.detach()
                    continue
                if any(x in self._roots for x in node.operands):
                    node.detach()
                    node.inputs = [self._local(x) if x and x in self._roots else x for x in node.inputs]
                    for value in node.operands:
                        value.users[node] = None
                g.nodes.append(node)
        self._graph.nodes = g.nodes

    def _read(self, weight: Value) -> Value:
        """Each use is behind one more barrier, or the optimizer would merge their unpacking."""
        if weight not in self._stored:
            self._stored[weight] = self._fresh(weight)
        (self._stored[weight],) = self._g.emit(OPTIMIZATION_BARRIER, self._stored[weight])
        return self._stored[weight]

    def _local(self, value: Value) -> Value:
        if (node := value.producer) is None:
            packing = self._held[value].packing
            return packing.unpack(self._g, self._read(value)) if packing else self._read(value)
        if (rows := self._unpacked_rows(node)) is not None:
            return rows
        source = node.operands[0]
        local = self._local(source)
        self._g.nodes.append(repeated(node, {source: local}))
        return self._g.nodes[-1].output

    def _unpacked_rows(self, node: Node) -> Value | None:
        """For a node that takes rows of a packed weight."""
        table = node.input(0)
        if table is None or table not in self._held or (packing := self._held[table].packing) is None:
            return None
        axes = node.input(3)
        is_lookup = node.op == "Gather" and node.attributes["axis"] == 0
        if not is_lookup and not (node.op == "Slice" and axes is not None and axes.size == 1 and axes.scalar() == 0):
            return None
        return packing.unpack(self._g, self._g.emit(node.op, self._read(table), *node.inputs[1:], **node.attributes)[0])


def scatter_gradients(graph: Graph, totals: Mapping[Value, Held]) -> None:
    """Send each bucket of gradients as soon as the last of its `totals` has been computed."""
    position = {node: n for n, node in enumerate(graph.nodes)}
    buckets: dict[int, list[Value]] = {}
    for total, found in totals.items():
        buckets.setdefault(found.bucket, []).append(total)
    after: dict[int, list[Node]] = {}
    for bucket, values in buckets.items():
        last = max(position[value.producer] for value in values if value.producer)
        inputs: Sequence[Value | None] = values
        node = Node(REDUCE_SCATTER, list(inputs), [], {"store": "gradients", "bucket": bucket})
        after.setdefault(last, []).append(node)
    graph.nodes = [new for n, node in enumerate(graph.nodes) for new in (node, *after.get(n, ()))]
