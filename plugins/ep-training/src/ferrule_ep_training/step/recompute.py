"""Trades time for memory: the backward pass computes most activations again, one stretch at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ferrule.graph import Builder, Graph, Node, TensorType, Value, dims
from ferrule.ops import OPTIMIZATION_BARRIER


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
    """The graph's first `forward_count` nodes are the forward pass.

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
    repeated: set[int] = set()

    def repeat(number: int) -> None:
        local: dict[Value, Value] = {}
        for node in stretches[number]:
            for value in node.operands:
                if value not in local and value in kept and isinstance(value.type, TensorType) and value.dtype.is_float:
                    (local[value],) = g.emit(OPTIMIZATION_BARRIER, value)
            if any(value in local for value in node.operands) and not kept.issuperset(node.outputs):
                results = [Value(f"{value.name}.again", value.type) for value in node.outputs]
                inputs = [value and local.get(value, value) for value in node.inputs]
                g.nodes.append(Node(node.op, inputs, results, node.attributes, node.name, node.origins))
                local.update(zip(node.outputs, results, strict=True))
                copies.update((value, local[value]) for value in node.outputs if value not in kept)

    for node in backward:
        needed = {home[value.producer] for value in node.operands if value.producer in home and value not in kept}
        for number in sorted(needed - repeated):
            repeat(number)
        repeated |= needed
        node.detach()
        node.inputs = [value and copies.get(value, value) for value in node.inputs]
        for value in node.operands:
            value.users[node] = None
        g.nodes.append(node)
    graph.nodes = g.nodes
    graph.remove_dead_nodes()
