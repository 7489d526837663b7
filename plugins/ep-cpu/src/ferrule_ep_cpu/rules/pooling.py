"""Pools whose large windows overlap, in several passes that share the work between neighbouring outputs."""

from __future__ import annotations

import functools
import math

from ferrule.graph import Builder, Node, Value
from ferrule.lowering import can_lower, scalars
from ferrule.ops import Window, section, window
from ferrule.passes import Rewrites

large_pools = Rewrites("large pools")

_PASS_COST = 6  # Of storing a result and reading it again, in taps.
_RADIX = 4  # How many maxima a pass joins.


def _window(g: Builder, node: Node) -> Window | None:
    if not can_lower(node):
        return None
    return window(g.check, node.operands[0].shape[2:], node.attributes["kernel_shape"], **node.attributes)


@large_pools("MaxPool", "AveragePool")
def pool_each_axis(g: Builder, node: Node) -> Value | None:
    """A window is a box, and so is its part inside the input. So even a mean is the mean of its lines' means."""
    if (found := _window(g, node)) is None:
        return None
    count = len(found.kernel)
    # A pass computes the positions that the strides of later axes skip.
    costs = [(taps + _PASS_COST) * math.prod(found.strides[axis + 1 :]) for axis, taps in enumerate(found.kernel)]
    if sum(taps > 1 for taps in found.kernel) < 2 or sum(costs) >= math.prod(found.kernel):
        return None
    y = node.operands[0]
    pads = node.attributes["pads"] or (0,) * 2 * count
    for axis in range(count):
        line = {"kernel_shape": found.kernel, "strides": found.strides, "dilations": found.dilations}
        line = {name: tuple(n if a == axis else 1 for a, n in enumerate(sizes)) for name, sizes in line.items()}
        line["pads"] = tuple(n if a % count == axis else 0 for a, n in enumerate(pads))
        y = g.add(node.op, [y], node.attributes | line, 1)[0]
    return y


@large_pools("MaxPool")
def widen_maxima(g: Builder, node: Node) -> Value | None:
    """The maximum of a long window is that of a few shorter ones, which may overlap. That takes log(taps) passes."""
    found = _window(g, node)
    if found is None or node.attributes["ceil_mode"] or sum(taps > 1 for taps in found.kernel) != 1:
        return None
    taps = max(found.kernel)
    axis = found.kernel.index(taps)
    if math.log(taps, _RADIX) * (_RADIX + _PASS_COST) * math.prod(found.strides) >= taps:
        return None
    y = node.operands[0]
    lowest = g.constant(scalars.identity("max", y.dtype).detail, y.dtype)
    y = g.Pad(y, [0, 0, *found.pads_begin, 0, 0, *found.pads_end], lowest)
    covered = 1
    while covered < taps:
        last = min(_RADIX * covered, taps) - covered
        shifts = [shift * found.dilations[axis] for shift in (*range(0, last, covered), last)]
        length = y.shape[2 + axis] - shifts[-1]
        y = functools.reduce(g.Max, [section(g, y, 2 + axis, shift, shift + length) for shift in shifts])
        covered += last
    ends = [(n - 1) * stride + 1 for n, stride in zip(found.output, found.strides, strict=True)]
    return g.Slice(y, [0] * len(ends), ends, list(range(2, y.rank)), list(found.strides))
