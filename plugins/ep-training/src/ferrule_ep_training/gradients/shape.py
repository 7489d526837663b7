"""Operators that move elements by rules that sizes alone decide."""

from __future__ import annotations

import itertools

from ferrule.graph import Builder, Dim, Value, dims
from ferrule.ops import Ints, pad_amounts, positions, reshape, section, slice_ranges, transpose, with_size
from ferrule_ep_training.gradients.rules import Gradient, equivalent, gradient, sum_to


def flip(g: Builder, x: Value, axis: int) -> Value:
    return reshape(g, g.Slice(x, [-1], [-dims.LARGEST_SIZE], [axis], [-1]), x.shape)


@gradient("Reshape", "Squeeze", "Unsqueeze", "Flatten")
def reshaped(g: Builder, dy: Value, y: Value, x: Value, *_: Value, **__: object) -> Value:
    return reshape(g, dy, x.shape)


@gradient("Transpose")
def transposed(g: Builder, dy: Value, y: Value, x: Value, *, perm: Ints | None) -> Value:
    perm = tuple(range(x.rank))[::-1] if perm is None else perm
    product = dy.made_by("MatMul")
    swaps_last_two = tuple(perm) == (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    if swaps_last_two and product is not None and all(factor.rank == x.rank for factor in product.operands):
        # The gradient of a linear layer's weight, or of attention's keys, is then written in their layout.
        a, b = product.operands
        return transpose(g, b, *perm) @ transpose(g, a, *perm)
    return transpose(g, dy, *map(perm.index, range(x.rank)))


@gradient("Expand")
def expanded(g: Builder, dy: Value, y: Value, x: Value, shape: Value) -> Value:
    return sum_to(g, dy, x.shape)


@gradient("Concat")
def concat(g: Builder, dy: Value, y: Value, *inputs: Value, axis: int) -> list[Value]:
    ends = itertools.accumulate(x.shape[axis] for x in inputs)
    return [section(g, dy, axis, end - x.shape[axis], end) for x, end in zip(inputs, ends, strict=True)]


@gradient("Slice")
def sliced(g: Builder, dy: Value, y: Value, x: Value, *bounds: Value) -> Value:
    before: list[Dim] = []
    for axis, (first, step, length) in enumerate(slice_ranges(g.check, x, *bounds)):
        if step < 0:
            dy = flip(g, dy, axis)
            first = first + step * (length - 1)
            step = -step
        if step > 1 and length != 1:
            spaced = g.Pad(reshape(g, dy, with_size(dy.shape, axis, length, 1)), [0, step - 1], None, [axis + 1])
            dy = reshape(g, spaced, with_size(dy.shape, axis, length * step))
        before.append(first)
    after = [size - start - length for size, start, length in zip(x.shape, before, dy.shape, strict=True)]
    return dy if all(amount == 0 for amount in before + after) else g.Pad(dy, before + after)


@gradient("Pad")
def pad(
    g: Builder, dy: Value, y: Value, x: Value, pads: Value, fill: Value | None, axes: Value | None, *, mode: str
) -> list[Gradient]:
    if mode != "constant":
        return NotImplemented
    amounts = pad_amounts(g.check, x, pads, axes)
    dx = g.Pad(dy, [-amount[side] for side in (0, 1) for amount in amounts])
    return [dx, None, sum_to(g, dy - g.Pad(dx, pads, None, axes), [])]


@equivalent("Pad")
def pad_by_gathering(g: Builder, x: Value, pads: Value, fill: Value | None, axes: Value | None, *, mode: str) -> Value:
    for axis, amounts in enumerate(pad_amounts(g.check, x, pads, axes)):
        if amounts != (0, 0):
            x = g.Gather(x, g.Pad(positions(g, x.shape[axis]), amounts, mode=mode), axis=axis)
    return x
