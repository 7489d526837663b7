"""3 by 3 convolution as Winograd's F(4, 3): 36 multiplications for a 4 by 4 tile of outputs, in place of 144.

A small image has too few such tiles to repay reading four times the weights. It takes F(2, 3): 16 in place of 36.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.graph import Array, Constant, DType, Node, dims
from ferrule.lowering import (
    Group,
    Scalar,
    Schedule,
    View,
    by_cost,
    channels_last,
    maths,
    multiply,
    reduced_count,
    window_of,
)

# The points of F(4, 3) are 0, +-A, +-B and infinity. These round several times less than the usual 1 and 2.
_A = 0.625
_B = 1.5

# With fewer, the transforms cost more than they save, or reading the larger weights does.
_MIN_CHANNELS = 32
_MIN_TILES = 12
_MAX_EPILOGUE = 12  # Nodes. It is written out once for each output of a tile.
_PLANE_GAP = 16  # Keeps the planes of a tile out of each other's cache sets.


def _transform_input(d: Sequence[Scalar]) -> list[Scalar]:
    a2 = _A * _A
    b2 = _B * _B
    pairs = []
    for point, other in ((_A, b2), (_B, a2)):
        even = maths.fma(d[2], -other, d[4])
        odd = maths.fma(d[1], -other, d[3])
        pairs += [maths.fma(odd, point, even), maths.fma(odd, -point, even)]
    first, last = (maths.fma(d[n], a2 * b2, maths.fma(d[n + 2], -a2 - b2, d[n + 4])) for n in (0, 1))
    return [first, *pairs, last]


def _transform_output(m: Sequence[Scalar]) -> list[Scalar]:
    sums = (m[1] + m[2], m[3] + m[4])
    differences = (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        maths.fma(differences[0], _A, differences[1] * _B),
        maths.fma(sums[0], _A**2, sums[1] * _B**2),
        maths.fma(differences[0], _A**3, maths.fma(differences[1], _B**3, m[5])),
    ]


@dataclass(frozen=True)
class _Form:
    points: tuple[float, ...]  # Without infinity.
    transform_input: Callable[[Sequence[Scalar]], list[Scalar]]
    transform_output: Callable[[Sequence[Scalar]], list[Scalar]]


# By the side of a tile of outputs, best first.
_FORMS = {
    4: _Form((0, _A, -_A, _B, -_B), _transform_input, _transform_output),
    2: _Form(
        (0, 1, -1),
        lambda d: [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]],
        lambda m: [m[0] + m[1] + m[2], m[1] - m[2] + m[3]],
    ),
}


def _transform_weight(weight: Constant, form: _Form) -> Array:
    """[outputs, inputs, 3, 3] -> [planes, inputs, outputs]"""
    points = np.array(form.points, float)
    norms = np.prod(points[:, None] - points + np.eye(len(points)), axis=1)
    line = np.vstack([points[:, None] ** np.arange(3) / norms[:, None], [0, 0, 1]])
    taps = weight.read().transpose(2, 3, 1, 0).reshape(9, -1)
    return (np.kron(line, line).astype(np.float32) @ taps).reshape(-1, weight.shape[1], weight.shape[0])


def _tile_side(schedule: Schedule, group: Group, node: Node) -> int | None:
    """None if no form suits."""
    weight = node.operands[1].constant
    if weight is None or weight.shape[2:] != (3, 3) or node.attributes["group"] != 1:
        return None
    found = window_of(schedule.body(), node)
    is_dense = found.strides == found.dilations == (1, 1)
    if not is_dense or min(weight.shape[:2]) < _MIN_CHANNELS or len(group.nodes) > _MAX_EPILOGUE:
        return None
    tiles = {side: dims.product(dims.ceildiv(size, side) for size in found.output) for side in _FORMS}
    return next((side for side, count in tiles.items() if dims.estimate(count) >= _MIN_TILES), None)


def lower_winograd(schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`. An infinity in the input makes NaNs of all the outputs whose tile it touches."""
    node = group.heavy
    result = group.root.output
    if node is None or node.op != "Conv" or (side := _tile_side(schedule, group, node)) is None:
        return None
    form = _FORMS[side]
    span = side + 2
    x = schedule.view(node.operands[0])
    weight = node.operands[1].constant
    bias = node.input(2)
    assert weight is not None
    x = x if x.strides[1] == 1 else schedule.arranged(x, node, channels_last(4))
    (outputs, inputs, *_) = weight.shape
    found = window_of(schedule.body(), node)
    grid = (x.shape[0], *(dims.ceildiv(size, side) for size in found.output))
    before, after = (
        View.new(DType.FLOAT, (*grid, span**2, channels + _PLANE_GAP)).slice(4, 0, channels)
        for channels in (inputs, outputs)
    )

    body = schedule.body()
    loops, (image, down, across, channel) = body.loops((*grid, inputs))

    def read(i: int, j: int) -> Scalar:
        row = down * side + i - found.pads_begin[0]
        column = across * side + j - found.pads_begin[1]
        return body.load(x, (image, channel, row, column), body.inside([(row, x.shape[2]), (column, x.shape[3])]))

    half = [form.transform_input([read(i, j) for j in range(span)]) for i in range(span)]
    planes = [plane for column in zip(*half, strict=True) for plane in form.transform_input(column)]
    stores = [
        body.store(before, (image, down, across, n % span * span + n // span, channel), plane)
        for n, plane in enumerate(planes)
    ]
    schedule.add_nest(body, loops, stores, [node])

    shape = (span**2, 1, 1, inputs, outputs)
    key = (weight.key, "winograd", side)
    right = Constant(DType.FLOAT, shape, functools.partial(_transform_weight, weight, form), key, weight.depth + 1)
    body = schedule.body()
    by_plane = (3, 0, 1, 2, 4)
    kernel, view = multiply(body, before.transpose(by_plane), View.of(right), after.transpose(by_plane), lambda _, y: y)
    schedule.add(body.step(kernel, by_cost(group), 2 * result.size * reduced_count(node), view))

    target = schedule.workplace(result, channels_last(4))
    body = schedule.body(group.nodes)
    loops, (image, down, across, channel) = body.loops((*grid, outputs))
    sums = [body.load(after, (image, down, across, n, channel)) for n in range(span**2)]
    half = [form.transform_output(sums[n : n + span]) for n in range(0, len(sums), span)]
    tile = [form.transform_output(column) for column in zip(*half, strict=True)]
    stores = []
    # An output past the edge lands on the edge, where the right one overwrites it later.
    for j, i in itertools.product(reversed(range(side)), repeat=2):
        row, column = (
            first * side + n if size % side == 0 else dims.minimum(first * side + n, size - 1)
            for first, n, size in zip((down, across), (i, j), found.output, strict=True)
        )
        total = tile[j][i] if bias is None else tile[j][i] + body.at(bias, (channel,))
        index = (image, channel, row, column)
        stores.append(body.store(target, index, body.given(node.output, total, result, index)))
    schedule.add_nest(body, loops, stores, [node])
    return target
