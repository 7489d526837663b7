"""Convolution and pooling. Python loops run over a kernel's taps, never over positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.graph import Array, Node
from ferrule.ops import transposed_window, window
from ferrule_ep_cpu.numpy_ops.table import checker, extreme, kernel, wide


def _taps(found: Any, dense: tuple[int, ...], strided: tuple[int, ...]) -> Iterator[tuple[Any, Any, Any]]:
    """For each tap that meets data: its position, and matching indices into the output and the input of a Conv."""
    per_axis = []
    for i, (count, size) in enumerate(zip(dense, strided, strict=True)):
        stride = found.strides[i]
        dilation = found.dilations[i]
        begin = found.pads_begin[i]
        entries = []
        lowest = max(0, (begin - (count - 1) * stride) // dilation)
        for tap in range(lowest, min(found.kernel[i], (size + begin) // dilation + 1)):
            offset = tap * dilation - begin
            first = max(0, -(offset // stride))
            last = min(count - 1, (size - 1 - offset) // stride)
            if first <= last:
                source = slice(first * stride + offset, last * stride + offset + 1, stride)
                entries.append((tap, slice(first, last + 1), source))
        per_axis.append(entries)
    for combination in itertools.product(*per_axis):
        position, output, source = zip(*combination, strict=True)
        yield (..., *position), (..., *output), (..., *source)


def _with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + wide(bias).reshape(len(bias), *[1] * (y.ndim - 2))


def _filter(columns: Array, w: Array, group: int, output: tuple[int, ...]) -> Array:
    """`columns` is [batch, channel, taps..., positions...]."""
    depth = math.prod(w.shape[1:])
    matrix = columns.reshape(len(columns), group, depth, math.prod(output))
    return (wide(w).reshape(group, len(w) // group, depth) @ matrix).reshape(len(columns), len(w), *output)


@kernel("Conv")
def conv(node: Node, x: Array, w: Array, bias: Array | None = None, *, group: int, **attributes: Any) -> Array:
    found: Any = window(checker(node), x.shape[2:], w.shape[2:], **attributes)
    x = wide(x)
    y = np.empty((len(x), len(w), *found.output), x.dtype)
    columns = np.zeros((1, x.shape[1], *found.kernel, *found.output), x.dtype)
    taps = list(_taps(found, found.output, x.shape[2:]))
    for n in range(len(x)):  # One image at a time bounds the memory.
        for tap, output, source in taps:
            columns[(0, *tap, *output[1:])] = x[n][source]
        y[n] = _filter(columns, w, group, found.output)[0]
    return _with_bias(y, bias)


@kernel("ConvTranspose")
def conv_transpose(
    node: Node, x: Array, w: Array, bias: Array | None = None, *, group: int, **attributes: Any
) -> Array:
    found: Any = transposed_window(checker(node), x.shape[2:], w.shape[2:], **attributes)
    x = wide(x)
    w = wide(w)
    depth = len(w) // group
    y = np.zeros((len(x), w.shape[1] * group, *found.output), x.dtype)
    matrix = x.reshape(len(x), group, depth, math.prod(x.shape[2:]))
    for tap, source, output in _taps(found, x.shape[2:], found.output):
        part = np.ascontiguousarray(w[tap].reshape(group, depth, w.shape[1]).swapaxes(1, 2)) @ matrix
        y[output] += part.reshape(*y.shape[:2], *x.shape[2:])[source]
    return _with_bias(y, bias)


@kernel("DeformConv")
def deform_conv(
    node: Node,
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    **attributes: Any,
) -> Array:
    found: Any = window(checker(node), x.shape[2:], w.shape[2:], **attributes)
    batch = len(x)
    count = x.ndim - 2
    taps = math.prod(found.kernel)
    area = math.prod(found.output)
    tap = np.indices(found.kernel).reshape(count, taps, 1)
    place = np.indices(found.output).reshape(count, 1, area)
    shifts = wide(offset).reshape(batch, offset_group, taps, count, area)
    points = [
        shifts[:, :, :, i] + (tap[i] * found.dilations[i] + place[i] * found.strides[i] - found.pads_begin[i])
        for i in range(count)
    ]
    planes = wide(x).reshape(batch, offset_group, x.shape[1] // offset_group, math.prod(x.shape[2:]))
    columns = np.zeros((*planes.shape[:3], taps * area), planes.dtype)
    for corner in itertools.product((0, 1), repeat=count) if x.size else ():
        weight: Any = 1 if mask is None else wide(mask).reshape(points[0].shape)
        flat: Any = 0
        for point, side, size in zip(points, corner, x.shape[2:], strict=True):
            index = np.floor(point) + side
            inside = (index >= 0) & (index < size)
            weight = weight * np.where(inside, 1 - np.abs(point - index), 0)
            flat = flat * size + np.where(inside, index, 0).astype(np.intp)
        shape = (batch, offset_group, 1, taps * area)
        columns += np.take_along_axis(planes, flat.reshape(shape), 3) * weight.reshape(shape)
    return _with_bias(_filter(columns, w, group, found.output), bias)


@kernel("MaxPool")
def max_pool(node: Node, x: Array, *, kernel_shape: Any, storage_order: int, **attributes: Any) -> tuple[Array, ...]:
    found: Any = window(checker(node), x.shape[2:], kernel_shape, **attributes)
    x = wide(x)
    taps = list(_taps(found, found.output, x.shape[2:]))
    y = np.full((*x.shape[:2], *found.output), extreme(x.dtype, largest=False), x.dtype)
    for _, output, source in taps:
        np.maximum(y[output], x[source], out=y[output])
    if len(node.outputs) == 1:
        return (y,)
    area = math.prod(x.shape[2:])
    places = np.arange(area).reshape(x.shape[2:], order="F" if storage_order else "C")
    starts = np.arange(len(x) * x.shape[1]).reshape(*x.shape[:2], *[1] * places.ndim) * area
    indices = np.full(y.shape, -1)
    for _, output, source in reversed(taps):  # The first of equal maxima is written last.
        np.copyto(indices[output], starts + places[source], where=(x[source] == y[output]) | (x[source] != x[source]))
    return y, indices


@kernel("AveragePool")
def average_pool(node: Node, x: Array, *, kernel_shape: Any, count_include_pad: int, **attributes: Any) -> Array:
    found: Any = window(checker(node), x.shape[2:], kernel_shape, **attributes)
    total = np.zeros((*x.shape[:2], *found.output), np.float64)
    for _, output, source in _taps(found, found.output, x.shape[2:]):
        total[output] += wide(x[source])
    counts: Any = np.ones(())
    for i, size in enumerate(x.shape[2:]):
        low, high = (-found.pads_begin[i], size + found.pads_end[i]) if count_include_pad else (0, size)
        start = np.arange(found.output[i]) * found.strides[i] - found.pads_begin[i]
        below = [np.clip(-((start - edge) // found.dilations[i]), 0, found.kernel[i]) for edge in (low, high)]
        counts = np.multiply.outer(counts, below[1] - below[0])
    return total / np.maximum(counts, 1)
