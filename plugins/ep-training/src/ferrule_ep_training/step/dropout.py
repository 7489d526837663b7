"""Dropout as a hash of (seed, step, sample, node, coordinates).

So a mask does not depend on which worker or micro-batch a sample is in, on its padding, or on a restart.
"""

from __future__ import annotations

import numpy as np

from ferrule import passes
from ferrule.graph import Array, Builder, DType, Graph, Node, Value, dims
from ferrule.ops import along, cast, positions, reshape, section

_LARGEST_THRESHOLD = 2.0**32 - 256  # The largest float32 that fits in a uint32.
_GOLDEN = 0x9E3779B97F4A7C15


def _scramble(x: Array) -> Array:
    """SplitMix64's finalizer."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def _key(*parts: Array | int) -> Array:
    key = np.zeros(1, np.uint64)
    for part in parts:
        key = _scramble(key + np.uint64(_GOLDEN) + np.asarray(part).astype(np.uint64))
    return key.astype(np.uint32)


def dropout_keys(seed: int, step: int, samples: Array, sites: int) -> Array:
    """[sites, 1 + samples]. The first column is for a tensor that has no batch axis."""
    return _key(seed, step, np.arange(sites)[:, None], np.concatenate([[-1], samples]))


def mix(g: Builder, x: Value) -> Value:
    """The lowbias32 hash without its last shift, which changes only the low bits."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = g.BitwiseXor(x, g.BitShift(x, shift, direction="RIGHT")) * factor
    return x


def hash_dropouts(graph: Graph, keys: Value) -> None:
    """Replace the Dropout nodes of a typed graph, whose `seed` is their row of `keys`."""
    batch = graph.constraints.resolve(keys.shape[1] - 1)
    rewrites = passes.Rewrites("dropout")

    @rewrites("Dropout")
    def by_hash(g: Builder, node: Node) -> list[Value]:
        x = node.operands[0]
        ratio = node.input(1)
        site = node.attributes["seed"]
        shape = list(x.shape)
        row = section(g, keys, 0, site, site + 1)
        merged = dims.exact_quotient(shape[0], batch) if shape and batch not in shape else None
        if merged is not None:  # The exporter has folded heads or positions into the batch axis.
            shape[:1] = batch, merged
        if batch in shape:
            key = along(g, g.Slice(row, [1], [batch + 1], [1]), shape.index(batch), len(shape))
        else:
            key = reshape(g, section(g, row, 1, 0, 1), [])
        offset = g.constant(0, DType.UINT32)
        for axis, size in enumerate(shape):
            if batch not in shape or axis != shape.index(batch):
                offset = offset + cast(g, positions(g, size, axis, len(shape)), DType.UINT32) * (int(_key(axis)[0]) | 1)
        share = g.constant(0.5) if ratio is None else reshape(g, cast(g, ratio, DType.FLOAT), [])
        keep = g.LessOrEqual(cast(g, share * _LARGEST_THRESHOLD, DType.UINT32), mix(g, key + offset))
        keep = reshape(g, keep, x.shape)
        return [g.Where(keep, x * cast(g, 1 / (1 - share), x.dtype), 0), keep][: len(node.outputs)]

    passes.apply(graph, rewrites)


def switch_dropouts(graph: Graph, ratio: float | None, *, is_training: bool) -> int:
    """Turn the Dropout nodes of an untyped graph on or off, and number them. Returns how many there are."""
    nodes = [node for node in graph.nodes if node.op == "Dropout"]
    g = Builder(graph)
    for site, node in enumerate(nodes):
        node.detach()
        share = node.input(1) if ratio is None else g.constant(ratio, DType.FLOAT)
        node.inputs = [node.inputs[0], share, g.constant(is_training and ratio != 0)]
        node.attributes = {"seed": site}
        for value in node.operands:
            value.users[node] = None
    return len(nodes)
