"""Operators that make tensors, or move their elements by rules that sizes alone decide."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ferrule.graph import Dim, Value, dims
from ferrule.ops import along, expand, full, positions, reshape, transpose
from ferrule_ep_training.torch_bridge.operators.rules import AtenCall, rule

_TO_THE_END = 2**63 - 1


@rule("view", "_unsafe_view", "squeeze", "unsqueeze")
def view(c: AtenCall, x: Value, *arguments: Any) -> Value:
    if any(isinstance(argument, torch.dtype) for argument in arguments):
        raise NotImplementedError("it reads a tensor's bits as another type")
    return reshape(c.g, x, c.shape)


@rule("expand")
def broadcast(c: AtenCall, x: Value, *_: Any, **__: Any) -> Value:
    return expand(c.g, x, c.shape)


@rule("permute")
def permute(c: AtenCall, x: Value, axes: Sequence[int]) -> Value:
    return transpose(c.g, x, *(axis % x.rank for axis in axes))


@rule("slice")
def slice_(
    c: AtenCall, x: Value, axis: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Value:
    return c.g.Slice(x, [0 if start is None else start], [_TO_THE_END if end is None else end], [axis], [step])


@rule("select")
def select(c: AtenCall, x: Value, axis: int, index: Dim) -> Value:
    first = index if dims.is_nonnegative(index) else x.shape[axis] + index
    return reshape(c.g, c.g.Slice(x, [first], [first + 1], [axis]), c.shape)


@rule("split_with_sizes")
def split(c: AtenCall, x: Value, sizes: Sequence[Dim], axis: int = 0) -> list[Value]:
    return c.g.emit("Split", x, list(sizes), axis=axis, outputs=len(sizes))


@rule("cat")
def concatenate(c: AtenCall, parts: Sequence[Value], axis: int = 0) -> Value:
    return c.g.Concat(*(c.tensor(x) for x in parts if x.rank == len(c.shape)), axis=axis)


@rule("slice_scatter")
def replace_slice(
    c: AtenCall, x: Value, new: Value, axis: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Value:
    places = c.g.Slice(
        positions(c.g, x.shape[axis]),
        [0 if start is None else start],
        [_TO_THE_END if end is None else end],
        [0],
        [step],
    )
    return c.g.ScatterElements(x, expand(c.g, along(c.g, places, axis, x.rank), new.shape), c.tensor(new), axis=axis)


@rule("constant_pad_nd")
def pad(c: AtenCall, x: Value, amounts: Sequence[Dim], fill: float = 0) -> Value:
    axes = [-1 - n for n in range(len(amounts) // 2)]
    return c.g.Pad(x, [*amounts[::2], *amounts[1::2]], c.tensor(fill), axes)


@rule("repeat")
def tile(c: AtenCall, x: Value, counts: Sequence[Dim]) -> Value:
    return c.g.Tile(reshape(c.g, x, (1,) * (len(counts) - x.rank) + x.shape), list(counts))


@rule("full", "full_like")
def filled(c: AtenCall, _: Any, fill: Any, **__: Any) -> Value:
    return expand(c.g, c.tensor(fill), c.shape)


@rule("scalar_tensor")
def scalar(c: AtenCall, number: Any, **_: Any) -> Value:
    return c.tensor(number)


@rule("empty", "empty_like", "empty_permuted")
def empty(c: AtenCall, *_: Any, **__: Any) -> Value:
    return full(c.g, c.shape, 0, c.dtype)


@rule("arange")
def count(c: AtenCall, *bounds: Any, **_: Any) -> Value:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    return c.tensor(positions(c.g, c.shape[0])) * c.tensor(step) + c.tensor(start)
