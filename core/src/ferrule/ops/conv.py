"""Convolution and pooling."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.graph import Builder, Checker, Dim, DType, Shape, TensorType, Value, dims, le
from ferrule.graph.rules import composite, type_rule
from ferrule.ops.common import BYTES, FLOATS, Ints, cast, expand, full, positions, reshape, section, widen
from ferrule.ops.shape import sizes

_MOST_SHIFTS = 49  # Col2Im builds a Pad for each.


@dataclass(frozen=True)
class Window:
    """Where a kernel meets a tensor, with one entry for each spatial axis.

    Tap `k` of output `o` reads input `o * stride + k * dilation - pad_begin`. In a transposed convolution input and
    output swap roles, and a pad may be negative. With `ceil_mode`, the last window may reach past `pads_end`.
    """

    kernel: Ints
    strides: Ints
    dilations: Ints
    pads_begin: Shape
    pads_end: Shape
    output: Shape


def _geometry(
    check: Checker,
    count: int,
    kernel: Sequence[Dim],
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
) -> tuple[Ints, Ints, Ints, Ints]:
    check.choice("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    taps = tuple(map(check.concrete, kernel))
    strides = strides or (1,) * count
    dilations = dilations or (1,) * count
    pads = pads if pads and auto_pad != "VALID" else (0,) * 2 * count
    if count < 1 or not len(taps) == len(strides) == len(dilations) == count or len(pads) != 2 * count:
        check.fail(f"the kernel, strides, dilations and pads must each cover the input's {count} spatial axes")
    check.positive(kernel_shape=taps, strides=strides, dilations=dilations)
    if min(pads) < 0 or max(*taps, *strides, *dilations, *pads) >= 2**31:
        check.fail("pads must not be negative, and sizes of the window must be under 2**31")
    return taps, strides, dilations, pads


def window(
    check: Checker,
    spatial_shape: Sequence[Dim],
    kernel: Sequence[Dim],
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **_: object,
) -> Window:
    count = len(spatial_shape)
    taps, strides, dilations, pads = _geometry(check, count, kernel, strides, dilations, pads, auto_pad)
    axes: list[tuple[Dim, Dim, Dim]] = []
    for i, size in enumerate(map(check.constraints.resolve, spatial_shape)):
        reach = (taps[i] - 1) * dilations[i] + 1
        stride = strides[i]
        if auto_pad.startswith("SAME"):
            output = dims.ceildiv(size, stride)
            padding = dims.maximum((output - 1) * stride + reach - size, 0)
            begin = (padding + (auto_pad == "SAME_LOWER")) // 2
            axes.append((begin, padding - begin, output))
            continue
        room = size + pads[i] + pads[count + i] - reach + (stride - 1 if ceil_mode else 0)
        check.require(le(0, room), "the window {} does not fit in the size {} with pads {}", taps, spatial_shape, pads)
        output = room // stride + 1
        if ceil_mode:  # No window starts in the padding at the end.
            output = output - dims.less(size + pads[i] - 1, (output - 1) * stride)
        axes.append((pads[i], pads[count + i], check.constraints.resolve(output)))
    return Window(taps, strides, dilations, *zip(*axes, strict=True))


def transposed_window(
    check: Checker,
    spatial_shape: Sequence[Dim],
    kernel: Sequence[Dim],
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    **_: object,
) -> Window:
    """`output_padding` is already taken off `pads_end`."""
    count = len(spatial_shape)
    taps, strides, dilations, pads = _geometry(check, count, kernel, strides, dilations, pads, auto_pad)
    extra = output_padding or (0,) * count
    if len(extra) != count or min(extra) < 0 or (output_shape and len(output_shape) not in (count, count + 2)):
        check.fail(f"output_padding and output_shape must each cover the input's {count} spatial axes")
    axes: list[tuple[Dim, Dim, Dim]] = []
    for i, size in enumerate(map(check.constraints.resolve, spatial_shape)):
        touched = (size - 1) * strides[i] + (taps[i] - 1) * dilations[i] + 1
        begin: Dim = pads[i]
        output = touched + extra[i] - pads[i] - pads[count + i]
        if output_shape or auto_pad.startswith("SAME"):
            output = output_shape[i - count] if output_shape else size * strides[i]
            begin = (dims.maximum(touched + extra[i] - output, 0) + (auto_pad != "SAME_UPPER")) // 2
        check.require(le(0, output), "the pads {} leave nothing of the size {}", pads, spatial_shape)
        axes.append((begin, touched - begin - output, check.constraints.resolve(output)))
    return Window(taps, strides, dilations, *zip(*axes, strict=True))


def check_filter(
    check: Checker, x: Value, w: Value, bias: Value | None, kernel_shape: Ints | None, group: int, *, transposed: bool
) -> Dim:
    """Returns the number of output channels."""
    check.axis(2, x.rank)
    check.rank(w, x.rank)
    check.positive(group=group)
    check.quotient(w.shape[0], group, "the first axis of the weights")
    inputs, outputs = (w.shape[0], w.shape[1] * group) if transposed else (w.shape[1] * group, w.shape[0])
    check.equal(x.shape[1], inputs, "the input has {} channels, but the weights expect {}", x.shape[1], inputs)
    if kernel_shape:
        check.shape(w, *w.shape[:2], *kernel_shape)
    if bias is not None:
        check.shape(bias, outputs)
    return outputs


@type_rule("Conv")
def conv_type(
    check: Checker,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    channels = check_filter(check, x, w, bias, kernel_shape, group, transposed=False)
    found = window(check, x.shape[2:], w.shape[2:], strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad)
    return TensorType(check.dtype(x, w, bias, among=FLOATS), [x.shape[0], channels, *found.output])


@type_rule("ConvTranspose")
def conv_transpose_type(
    check: Checker,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> TensorType:
    channels = check_filter(check, x, w, bias, kernel_shape, group, transposed=True)
    found = transposed_window(
        check,
        x.shape[2:],
        w.shape[2:],
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        output_padding=output_padding,
        output_shape=output_shape,
    )
    return TensorType(check.dtype(x, w, bias, among=FLOATS), [x.shape[0], channels, *found.output])


@type_rule("DeformConv")
def deform_conv_type(
    check: Checker,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    result = conv_type(
        check, x, w, bias, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides
    )
    check.dtype(x, offset, mask)
    check.positive(offset_group=offset_group)
    check.quotient(x.shape[1], offset_group, "the number of channels")
    taps = offset_group * dims.product(w.shape[2:])
    check.shape(offset, x.shape[0], taps * (x.rank - 2), *result.shape[2:])
    if mask is not None:
        check.shape(mask, x.shape[0], taps, *result.shape[2:])
    return result


@type_rule("MaxPool")
def max_pool_type(
    check: Checker,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> tuple[TensorType, TensorType]:
    found = window(
        check,
        x.shape[2:],
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )
    shape = (*x.shape[:2], *found.output)
    return TensorType(check.dtype(x, among=FLOATS | BYTES), shape), TensorType(DType.INT64, shape)


@type_rule("AveragePool")
def average_pool_type(
    check: Checker,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> TensorType:
    """`count_include_pad` counts the pads, but not what `ceil_mode` adds beyond them."""
    check.dtype(x, among=FLOATS)
    return max_pool_type(
        check,
        x,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )[0]


def _check_norm(check: Checker, p: float) -> None:
    """Only opset 1 allows a fraction."""
    if not 0 < p < math.inf:
        check.fail(f"the attribute 'p' is {p}, but must be positive")


@composite("LpPool")
def lp_pool(
    g: Builder,
    x: Value,
    *,
    kernel_shape: Ints,
    p: float = 2,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    _check_norm(g.check, p)
    found = window(
        g.check,
        x.shape[2:],
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )
    reaches = zip(found.output, found.strides, found.kernel, found.dilations, strict=True)
    needed = [(n - 1) * stride + (k - 1) * dilation + 1 for n, stride, k, dilation in reaches]
    ends = [n - size - begin for n, size, begin in zip(needed, x.shape[2:], found.pads_begin, strict=True)]
    powers = g.Pad(g.Pow(g.Abs(widen(g, x)), p), [0, 0, *found.pads_begin, 0, 0, *ends])
    mean = g.AveragePool(powers, kernel_shape=kernel_shape, strides=found.strides, dilations=found.dilations)
    return cast(g, g.Pow(mean * math.prod(kernel_shape), 1 / p), x.dtype)


@composite("GlobalAveragePool")
def global_average_pool(g: Builder, x: Value) -> Value:
    return g.ReduceMean(x, range(2, x.rank), noop_with_empty_axes=1)


@composite("GlobalMaxPool")
def global_max_pool(g: Builder, x: Value) -> Value:
    return g.ReduceMax(x, range(2, x.rank), noop_with_empty_axes=1)


@composite("GlobalLpPool")
def global_lp_pool(g: Builder, x: Value, *, p: float = 2) -> Value:
    _check_norm(g.check, p)
    powers = g.Pow(g.Abs(widen(g, x)), p)
    return cast(g, g.Pow(g.ReduceSum(powers, range(2, x.rank), noop_with_empty_axes=1), 1 / p), x.dtype)


@composite("MaxUnpool")
def max_unpool(
    g: Builder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    g.check.shape(indices, *x.shape)
    shape = (*x.shape[:2], *transposed_window(g.check, x.shape[2:], kernel_shape, pads=pads, strides=strides).output)
    shape = shape if output_shape is None else sizes(g.check, output_shape)
    zeros = full(g, [dims.product(shape)], 0, x.dtype)
    return reshape(g, g.ScatterElements(zeros, reshape(g, indices, [x.size]), reshape(g, x, [x.size])), shape)


def _sum_of_shifts(g: Builder, planes: Value, found: Window, image: Sequence[Dim]) -> Value:
    """Without strides, each tap in [batch, channels, tap, *blocks] is a shifted image, so nothing is scattered."""
    terms = []
    for number, tap in enumerate(itertools.product(*map(range, found.kernel))):
        fronts = [t * dilation - pad for t, dilation, pad in zip(tap, found.dilations, found.pads_begin, strict=True)]
        backs = [size - front - blocks for size, front, blocks in zip(image, fronts, found.output, strict=True)]
        plane = reshape(g, section(g, planes, 2, number, number + 1), [*planes.shape[:2], *found.output])
        terms.append(g.Pad(plane, [0, 0, *fronts, 0, 0, *backs]))
    return functools.reduce(operator.add, terms)


@composite("Col2Im")
def col2im(
    g: Builder,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    image = sizes(g.check, image_shape)
    batch, depth, blocks = g.check.rank(x, 3)
    found = window(g.check, image, g.check.ints(block_shape), dilations=dilations, pads=pads, strides=strides)
    count = len(image)
    taps = math.prod(found.kernel)
    channels = g.check.quotient(depth, taps, "the size of axis 1")
    g.check.equal(blocks, dims.product(found.output), "it has {} blocks, but the image has {}", blocks, found.output)
    # A crop of more than the blocks would be refused.
    crops = zip((*found.pads_begin, *found.pads_end), found.output * 2, strict=True)
    fits = all(dims.is_nonnegative(size - pad) for pad, size in crops)
    if set(found.strides) == {1} and taps <= _MOST_SHIFTS and fits:
        return _sum_of_shifts(g, reshape(g, x, [batch, channels, taps, *found.output]), found, image)
    padded = [size + a + b for size, a, b in zip(image, found.pads_begin, found.pads_end, strict=True)]
    target = g.constant(0)
    for i, stride in enumerate(dims.strides(padded)):
        tap = positions(g, found.kernel[i], i, 2 * count)
        block = positions(g, found.output[i], count + i, 2 * count)
        target = target + (tap * found.dilations[i] + block * found.strides[i]) * stride
    columns = reshape(g, x, [batch, channels, taps * blocks])
    target = expand(g, reshape(g, target, [taps * blocks]), columns.shape)
    zeros = full(g, [batch, channels, dims.product(padded)], 0, x.dtype)
    summed = reshape(g, g.ScatterElements(zeros, target, columns, axis=2, reduction="add"), [batch, channels, *padded])
    return g.Pad(summed, [0, 0, *(-n for n in found.pads_begin), 0, 0, *(-n for n in found.pads_end)])


@composite("CausalConvWithState")
def causal_conv(
    g: Builder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    g.check.choice("activation", activation, "none", "silu", "swish")
    g.check.positive(dilation=dilation)
    batch, channels, length = g.check.rank(x, 3)
    taps = g.check.rank(w, 3)[2]
    history = (taps - 1) * dilation
    if past is not None:
        g.check.shape(past, batch, channels, history)
    joined = g.Pad(x, [0, 0, history, 0, 0, 0]) if past is None else g.Concat(past, x, axis=2)
    y = x
    if g.check.assume(le(1, length)):
        wide = [value and widen(g, value) for value in (joined, w, bias)]
        y = g.Conv(*wide, group=g.check.concrete(channels), dilations=(dilation,))
        y = cast(g, y if activation == "none" else g.Swish(y), x.dtype)
    return y, section(g, joined, 2, length, length + history)
