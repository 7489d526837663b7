"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ferrule.graph import Builder, Dim, Value, dims
from ferrule.ops import (
    INFINITY,
    Ints,
    Window,
    full,
    move_axis,
    positions,
    reshape,
    transpose,
    transposed_window,
    window,
    with_size,
)
from ferrule_ep_training.gradients.rules import equivalent, gradient


def _touched(found: Window, counts: Sequence[Dim]) -> list[Dim]:
    """How far `counts` windows reach along each axis."""
    steps = zip(counts, found.strides, found.kernel, found.dilations, strict=True)
    return [(count - 1) * stride + (taps - 1) * dilation + 1 for count, stride, taps, dilation in steps]


def _framed(g: Builder, x: Value, before: Sequence[Dim], sizes: Sequence[Dim], fill: float = 0) -> Value:
    """`x`, moved by `before` along its spatial axes, which are padded or cropped to `sizes`."""
    after = [size - start - have for size, start, have in zip(sizes, before, x.shape[2:], strict=True)]
    if all(amount == 0 for amount in (*before, *after)):
        return x
    return g.Pad(x, [0, 0, *before, 0, 0, *after], g.constant(fill, x.dtype))


def _unfolded(g: Builder, x: Value, found: Window, counts: Sequence[Dim], fill: float = 0) -> Value:
    """[batch, channels, *taps, *windows]"""
    x = _framed(g, x, found.pads_begin, _touched(found, counts), fill)
    spatial = len(counts)
    for i in reversed(range(spatial)):
        if found.strides[i] == found.kernel[i] and found.dilations[i] == 1:  # The windows tile this axis.
            x = reshape(g, x, with_size(x.shape, 2 + i, counts[i], found.kernel[i]))
            x = move_axis(g, x, 2 + i, 3 + i)
            continue
        taps = positions(g, found.kernel[i], 0, 2) * found.dilations[i]
        x = g.Gather(x, taps + positions(g, counts[i]) * found.strides[i], axis=2 + i)
    return transpose(g, x, 0, 1, *range(2, 2 + 2 * spatial, 2), *range(3, 2 + 2 * spatial, 2))


def _patches(g: Builder, x: Value, found: Window, counts: Sequence[Dim], fill: float = 0) -> Value:
    """[batch, channels, taps, windows]"""
    x = _unfolded(g, x, found, counts, fill)
    return reshape(g, x, [*x.shape[:2], math.prod(found.kernel), dims.product(counts)])


def _by_weight(g: Builder, image: Value, responses: Value, w: Value, found: Window, group: int) -> Value:
    """One product for each group, over the windows of all samples."""
    batch = image.shape[0]
    windows = dims.product(responses.shape[2:])
    depth = dims.product(w.shape[1:])
    width = dims.floordiv(w.shape[0], group)
    patches = _unfolded(g, image, found, responses.shape[2:])
    patches = reshape(g, patches, with_size(patches.shape, 1, group, w.shape[1]))
    first_window = 1 + image.rank
    patches = transpose(g, patches, 1, 0, *range(first_window, patches.rank), *range(2, first_window))
    patches = reshape(g, patches, [group, batch * windows, depth])
    responses = transpose(g, reshape(g, responses, [batch, group, width, windows]), 1, 2, 0, 3)
    return reshape(g, reshape(g, responses, [group, width, batch * windows]) @ patches, w.shape)


def _by_bias(g: Builder, dy: Value) -> Value:
    return g.ReduceSum(dy, [0, *range(2, dy.rank)], keepdims=0)


@gradient("Conv")
def conv(g: Builder, dy: Value, y: Value, x: Value, w: Value, bias: Value, *, group: int, **shape: Any) -> list[Value]:
    found = window(g.check, x.shape[2:], w.shape[2:], **shape)
    spread = g.ConvTranspose(dy, w, group=group, strides=found.strides, dilations=found.dilations)
    dx = _framed(g, spread, [-amount for amount in found.pads_begin], x.shape[2:])
    return [dx, _by_weight(g, x, dy, w, found, group), _by_bias(g, dy)]


@gradient("ConvTranspose")
def conv_transpose(
    g: Builder, dy: Value, y: Value, x: Value, w: Value, bias: Value, *, group: int, **shape: Any
) -> list[Value]:
    found = transposed_window(g.check, x.shape[2:], w.shape[2:], **shape)
    whole = _framed(g, dy, found.pads_begin, _touched(found, x.shape[2:]))
    dx = g.Conv(whole, w, group=group, strides=found.strides, dilations=found.dilations)
    return [reshape(g, dx, x.shape), _by_weight(g, dy, x, w, found, group), _by_bias(g, dy)]


@equivalent("MaxPool")
def max_pool(g: Builder, x: Value, *, kernel_shape: Ints, **shape: Any) -> Value:
    found = window(g.check, x.shape[2:], kernel_shape, **shape)
    patches = _patches(g, x, found, found.output, -INFINITY)
    return reshape(g, g.GatherElements(patches, g.ArgMax(patches, axis=2), axis=2), [*x.shape[:2], *found.output])


@equivalent("AveragePool")
def average_pool(g: Builder, x: Value, *, kernel_shape: Ints, **shape: Any) -> Value:
    found = window(g.check, x.shape[2:], kernel_shape, **shape)

    def sums(image: Value) -> Value:
        return reshape(g, g.ReduceSum(_patches(g, image, found, found.output), [2]), [*image.shape[:2], *found.output])

    ones = full(g, [1, 1, *x.shape[2:]], 1, x.dtype)
    return sums(x) * (g.AveragePool(ones, kernel_shape=kernel_shape, **shape) / sums(ones))
