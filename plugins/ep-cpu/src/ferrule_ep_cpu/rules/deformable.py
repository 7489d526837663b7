"""DeformConv as gathers of whole pixels, whose channels lie side by side, and a pointwise convolution of them."""

from __future__ import annotations

import functools
import itertools
import math
import operator

from ferrule.graph import Builder, Dim, DType, Node, Value, dims, is_static
from ferrule.ops import OPTIMIZATION_BARRIER, cast, move_axis, positions, reshape, transpose, window
from ferrule.passes import Rewrites

deformable_convolutions = Rewrites("deformable convolutions")

_MAX_AXES = 3  # Each doubles the gathers.


def _row_major(g: Builder, x: Value, shape: list[Dim]) -> Value:
    """Reshaped and stored in that order. A Reshape alone would be a view with the strides of `x`."""
    return reshape(g, g.emit(OPTIMIZATION_BARRIER, reshape(g, x, [x.size]))[0], shape)


@deformable_convolutions("DeformConv")
def sample_then_convolve(g: Builder, node: Node) -> Value | None:
    x, weight, offset = node.operands[:3]
    count = x.rank - 2
    if x.dtype is not DType.FLOAT or count > _MAX_AXES or not is_static(weight.shape) or weight.size == 0:
        return None
    found = window(g.check, x.shape[2:], weight.shape[2:], **node.attributes)
    batch = x.shape[0]
    parts = node.attributes["offset_group"]
    channels = weight.shape[1] * node.attributes["group"]
    taps = math.prod(found.kernel)

    # A point outside is clamped to a border of zeros, which is wide enough for all its neighbours.
    padded = g.Pad(x, [0, 0, *[2] * count] * 2)
    sizes = padded.shape[2:]
    pixels = move_axis(g, reshape(g, padded, [batch, parts, channels // parts, dims.product(sizes)]), 2, 3)
    pixels = _row_major(g, pixels, [batch * parts * dims.product(sizes), channels // parts])

    # Points have the axes [batch, part, *kernel, *output].
    rank = 2 + 2 * count
    shape = [batch, parts, *found.kernel, *found.output]
    shifts = reshape(g, offset, [batch, parts, *found.kernel, count, *found.output])
    first = (positions(g, batch, 0, rank) * parts + positions(g, parts, 1, rank)) * dims.product(sizes)
    sides = []
    for axis, step in enumerate(dims.strides(sizes)):
        tap = positions(g, found.kernel[axis], 2 + axis, rank) * found.dilations[axis]
        start = positions(g, found.output[axis], 2 + count + axis, rank) * found.strides[axis] - found.pads_begin[axis]
        place = g.Gather(shifts, axis, axis=2 + count) + cast(g, tap + start, x.dtype)
        place = g.Where(g.Less(-1, place), g.Min(place, x.shape[2 + axis]), -2)  # NaN lies outside.
        below = g.Floor(place)
        # The second bound is for a size that float32 rounds up.
        first = first + g.Min(cast(g, below, DType.INT64) + 2, sizes[axis] - 2) * step
        beyond = place - below
        sides.append([(0, 1 - beyond), (step, beyond)])

    def by_output(points: Value) -> Value:
        """[batch, *output, tap, part]"""
        return move_axis(g, move_axis(g, reshape(g, points, [batch, parts, taps, *found.output]), 2, -1), 1, -1)

    mask = node.input(4)
    terms = []
    for corner in itertools.product(*sides):
        steps, shares = zip(*corner, strict=True)
        share = by_output(
            functools.reduce(operator.mul, shares if mask is None else (*shares, reshape(g, mask, shape)))
        )
        terms.append(g.Gather(pixels, by_output(first + sum(steps)), axis=0) * reshape(g, share, [*share.shape, 1]))
    samples = functools.reduce(operator.add, terms)

    groups = node.attributes["group"]
    samples = reshape(g, samples, [batch, dims.product(found.output), taps, groups, weight.shape[1]])
    samples = reshape(g, transpose(g, samples, 0, 1, 3, 2, 4), [batch, *found.output, taps * channels])
    weight = reshape(g, move_axis(g, weight, 1, -1), [weight.shape[0], taps * weight.shape[1], *[1] * count])
    return g.Conv(move_axis(g, samples, -1, 1), weight, node.input(3), group=groups)
