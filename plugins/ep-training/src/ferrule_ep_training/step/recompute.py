"""Trades time for memory: the backward pass computes activations again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ferrule.graph import OPERATORS, Builder, Graph, Node, TensorType, Value, dims
from ferrule.ops import OPTIMIZATION_BARRIER

VIEWS = ("Reshape", "Transpose", "Expand", "Slice", OPTIMIZATION_BARRIER)
_CHEAP = (*VIEWS, "Softmax", "LayerNormalization", "RMSNormalization", "ReduceMean", "Concat")
_LONGEST_CHAIN = 32  # Of cheap nodes, from what is kept to what is computed again.


def repeated(node: Node, changes: Mapping[Value, Value]) -> Node:
    """A twin of `node` with other operands."""
    results = [Value(f"{value.name}.again", value.type) for value in node.outputs]
    inputs = [value and changes.get(value, value) for value in node.inputs]
    return Node(node.op, inputs, results, node.attributes, node.name, node.origins)


def _reread(node: Node, changes: Mapping[Value, Value]) -> Node:
    node.detach()
    node.inputs = [value and changes.get(value, value) for value in node.inputs]
    for value in node.operands:
        value.users[node] = None
    return node


def _cuts(forward: Sequence[Node]) -> list[int]:
    """Where stretches begin: about the square root of the number of layers, each where little is alive."""
    position = {node: n for n, node in enumerate(forward)}
    change = np.zeros(len(forward) + 1)
    for n, node in enumerate(forward):
        for value in node.outputs:
            size = dims.estimate(value.size) if isinstance(value.type, TensorType) else 0
            change[n + 1] += size
            change[max((position.get(user, n) for user in value.users), default=n) + 1] -= size
    alive = change.cumsum()
    count = math.isqrt(sum(node.op in ("MatMul", "Gemm", "Conv") for node in forward)) + 1
    edges = [(2 * n + 1) * len(forward) // (2 * count) for n in range(count)]
    windows = [(start, end) for start, end in itertools.pairwise(edges) if start < end]
    return [0, *(start + int(alive[start:end].argmin()) for start, end in windows)]


def recompute(graph: Graph, forward_count: int) -> None:
    """Keep only what passes from one stretch to the next. The first `forward_count` nodes are the forward pass.

    Each stretch starts from barriers, or the optimizer would merge its copy with the original.
    """
    forward = graph.nodes[:forward_count]
    backward = graph.nodes[forward_count:]
    cuts = _cuts(forward)
    stretches = [forward[start:end] for start, end in itertools.pairwise(cuts)]
    home = {node: n for n, stretch in enumerate(stretches) for node in stretch}  # The last stretch is not repeated.
    later = set(forward)
    kept = {
        value
        for node in home
        for value in node.outputs
        if any(user in later and home.get(user) != home[node] for user in value.users)
    }
    g = Builder(graph)
    g.nodes = list(forward)
    copies: dict[Value, Value] = {}
    done: set[int] = set()

    def repeat(number: int) -> None:
        local: dict[Value, Value] = {}
        for node in stretches[number]:
            for value in node.operands:
                if value not in local and value in kept and isinstance(value.type, TensorType) and value.dtype.is_float:
                    (local[value],) = g.emit(OPTIMIZATION_BARRIER, value)
            if any(value in local for value in node.operands) and not kept.issuperset(node.outputs):
                g.nodes.append(repeated(node, local))
                local.update(zip(node.outputs, g.nodes[-1].outputs, strict=True))
                copies.update((value, local[value]) for value in node.outputs if value not in kept)

    for node in backward:
        needed = {home[value.producer] for value in node.operands if value.producer in home and value not in kept}
        for number in sorted(needed - done):
            repeat(number)
        done |= needed
        g.nodes.append(_reread(node, copies))
    graph.nodes = g.nodes
    graph.remove_dead_nodes()


def _cheaply_made(
    forward: Sequence[Node], read: set[Value], weights: Collection[Value]
) -> tuple[set[Value], set[Value]]:
    """The activations that follow from those `read` without a product with a weight, and all activations."""
    activations = set(weights)
    for node in forward:
        if not activations.isdisjoint(node.operands):
            activations.update(node.outputs)
    activations.difference_update(weights)
    for node in reversed(forward):  # A view keeps its source.
        if node.op in VIEWS and node.output in read:
            read.add(node.operands[0])
    distance: dict[Value, int] = {}
    for node in forward:
        is_score = node.op == "MatMul" and all(x.rank > 2 for x in node.operands) and node.output not in read
        sources = [x for x in node.operands if x in activations]
        is_cheap = OPERATORS[node.op].elementwise or node.op in _CHEAP or is_score
        steps = 1 + max((distance.get(x, 0) for x in sources), default=_LONGEST_CHAIN)
        if is_cheap and steps <= _LONGEST_CHAIN and all(x in distance or x in read for x in sources):
            distance.update(dict.fromkeys(node.outputs, steps))
    return set(distance), activations


def recompute_cheaply(graph: Graph, forward_count: int, weights: Collection[Value]) -> None:
    """Keep the results of linear layers, and compute normalisations, activation functions and attention again."""
    forward = graph.nodes[:forward_count]
    backward = graph.nodes[forward_count:]
    cheap, activations = _cheaply_made(forward, {x for node in backward for x in node.operands}, weights)
    g = Builder(graph)
    g.nodes = list(forward)
    copies: dict[Value, Value] = {}
    barriers: dict[Value, Value] = {}

    def again(value: Value) -> Value:
        if value not in cheap:
            if value not in barriers:
                (barriers[value],) = g.emit(OPTIMIZATION_BARRIER, value)
            return barriers[value]
        if value not in copies:
            node = value.producer
            assert node is not None
            twin = repeated(node, {x: again(x) for x in node.operands if x in activations})
            g.nodes.append(twin)
            copies.update(zip(node.outputs, twin.outputs, strict=True))
        return copies[value]

    for node in backward:
        changes = {x: again(x) for x in node.operands if x in cheap}
        g.nodes.append(_reread(node, changes))
    graph.nodes = g.nodes
    graph.remove_dead_nodes()
