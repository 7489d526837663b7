"""Operators that make tensors, or move their elements by rules that sizes alone decide."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.graph import Array, Node
from ferrule.ops import as_slices, infer_size, pad_amounts, range_length, slice_ranges
from ferrule_ep_cpu.numpy_ops.table import checker, is_float, kernel, known, wide


@kernel("Reshape")
def reshape(node: Node, x: Array, shape: Array, *, allowzero: int) -> Array:
    sizes = shape.astype(np.int64).ravel().tolist()
    sizes = [x.shape[i] if n == 0 and not allowzero and i < x.ndim else n for i, n in enumerate(sizes)]
    if x.size == 0 and -1 in sizes:
        typed = node.output.shape[axis := sizes.index(-1)]
        sizes[axis] = typed if isinstance(typed, int) else infer_size(x.shape, sizes[:axis] + sizes[axis + 1 :])
    return x.reshape(sizes)


@kernel("Transpose")
def transpose(node: Node, x: Array, *, perm: tuple[int, ...] | None) -> Array:
    return x.transpose(perm)


@kernel("Expand")
def expand(node: Node, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.astype(np.int64).ravel().tolist())))


@kernel("Slice")
def slice_(node: Node, x: Array, *bounds: Array | None) -> Array:
    index: Any = as_slices(slice_ranges(checker(node), known(x), *map(known, bounds)))
    return x[(*index, ...)]


@kernel("Concat")
def concat(node: Node, *inputs: Array, axis: int) -> Array:
    return np.concatenate(inputs, axis)


@kernel("Pad")
def pad(node: Node, x: Array, pads: Array, fill: Array | None = None, axes: Array | None = None, *, mode: Any) -> Array:
    amounts: Any = pad_amounts(checker(node), known(x), known(pads), known(axes))
    shape = [size + before + after for size, (before, after) in zip(x.shape, amounts, strict=True)]
    index: Any = [slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (a, b) in zip(x.shape, amounts, strict=True)]
    kept = x[(*index, ...)]
    if mode != "constant" and kept.size and x.ndim:
        return np.pad(kept, np.maximum(amounts, 0), mode)
    result = np.full(shape, fill.reshape(()) if fill is not None else "" if x.dtype == object else 0, x.dtype)
    if kept.size:
        index = [slice(max(a, 0), max(a, 0) + n) for n, (a, _) in zip(kept.shape, amounts, strict=True)]
        result[(*index, ...)] = kept
    return result


@kernel("Range")
def range_(node: Node, *inputs: Array, stash_type: int) -> Array:
    start, limit, delta = (wide(x).item() for x in inputs)
    if is_float(inputs[0]):
        return start + np.arange(range_length(checker(node), start, limit, delta)) * delta
    return start + np.arange(max(-((start - limit) // delta), 0)) * delta
