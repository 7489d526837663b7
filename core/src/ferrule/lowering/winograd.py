"""3 by 3 convolution as Winograd's F(4, 3): 36 multiplications for a 4 by 4 tile of outputs, in place of 144."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from ferrule.graph import Array, Constant, DType, Node, dims
from ferrule.lowering.groups import Group
from ferrule.lowering.maths import fma
from ferrule.lowering.memory import View, estimate
from ferrule.lowering.nests import by_cost, channels_last
from ferrule.lowering.products import multiply
from ferrule.lowering.reductions import reduced_count, window_of
from ferrule.lowering.scalars import Scalar
from ferrule.lowering.schedule import Schedule

_OUTPUTS, _INPUTS = 4, 6
# The points are 0, +-A, +-B and infinity. These round several times less than the usual 1 and 2.
_A, _B = 0.625, 1.5

# With fewer, the transforms cost more than they save, or reading four times the weights does.
_MIN_CHANNELS = 32
_MIN_TILES = 12
_MAX_EPILOGUE = 12  # Nodes. It is written out once for each output of a tile.
_PLANE_GAP = 16  # Keeps the 36 planes of a tile out of each other's cache sets.


def _transform_input(d: Sequence[Scalar]) -> list[Scalar]:
    a2, b2 = _A * _A, _B * _B
    pairs = []
    for point, other in ((_A, b2), (_B, a2)):
        even, odd = fma(d[2], -other, d[4]), fma(d[1], -other, d[3])
        pairs += [fma(odd, point, even), fma(odd, -point, even)]
    first, last = (fma(d[n], a2 * b2, fma(d[n + 2], -a2 - b2, d[n + 4])) for n in (0, 1))
    return [first, *pairs, last]


def _transform_output(m: Sequence[Scalar]) -> list[Scalar]:
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        fma(differences[0], _A, differences[1] * _B),
        fma(sums[0], _A**2, sums[1] * _B**2),
        fma(differences[0], _A**3, fma(differences[1], _B**3, m[5])),
    ]


def _transform_weight(weight: Constant) -> Array:
    """[outputs, inputs, 3, 3] -> [36, inputs, outputs]"""
    points = np.array([0, _A, -_A, _B, -_B])
    norms = np.prod(points[:, None] - points + np.eye(len(points)), axis=1)
    line = np.vstack([points[:, None] ** np.arange(3) / norms[:, None], [0, 0, 1]])
    taps = weight.read().transpose(2, 3, 1, 0).reshape(9, -1)
    return (np.kron(line, line).astype(np.float32) @ taps).reshape(_INPUTS**2, weight.shape[1], weight.shape[0])


def _suits(schedule: Schedule, group: Group, node: Node) -> bool:
    weight = node.operands[1].constant
    if weight is None or weight.shape[2:] != (3, 3) or node.attributes["group"] != 1:
        return False
    found = window_of(schedule.body(), node)
    tiles = estimate(dims.product(dims.ceildiv(size, _OUTPUTS) for size in found.output))
    is_dense = found.strides == found.dilations == (1, 1)
    is_large = min(weight.shape[:2]) >= _MIN_CHANNELS and tiles >= _MIN_TILES
    return is_dense and is_large and len(group.nodes) <= _MAX_EPILOGUE


def lower_winograd(schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`. An infinity in the input makes NaNs of all the outputs whose tile it touches."""
    node, result = group.heavy, group.root.output
    if node is None or node.op != "Conv" or not _suits(schedule, group, node):
        return None
    x, weight, bias = schedule.view(node.operands[0]), node.operands[1].constant, node.input(2)
    assert weight is not None
    x = x if x.strides[1] == 1 else schedule.arranged(x, node, channels_last(4))
    (outputs, inputs, *_), found = weight.shape, window_of(schedule.body(), node)
    grid = (x.shape[0], *(dims.ceildiv(size, _OUTPUTS) for size in found.output))
    before, after = (
        View.new(DType.FLOAT, (*grid, _INPUTS**2, channels + _PLANE_GAP)).slice(4, 0, channels)
        for channels in (inputs, outputs)
    )

    body = schedule.body()
    loops, (image, down, across, channel) = body.loops((*grid, inputs))

    def read(i: int, j: int) -> Scalar:
        row, column = down * _OUTPUTS + i - found.pads_begin[0], across * _OUTPUTS + j - found.pads_begin[1]
        return body.load(x, (image, channel, row, column), body.inside([(row, x.shape[2]), (column, x.shape[3])]))

    half = [_transform_input([read(i, j) for j in range(_INPUTS)]) for i in range(_INPUTS)]
    planes = [plane for column in zip(*half, strict=True) for plane in _transform_input(column)]
    stores = [
        body.store(before, (image, down, across, n % _INPUTS * _INPUTS + n // _INPUTS, channel), plane)
        for n, plane in enumerate(planes)
    ]
    schedule.add_nest(body, loops, stores, [node])

    shape, key = (_INPUTS**2, 1, 1, inputs, outputs), (weight.key, "winograd")
    right = Constant(DType.FLOAT, shape, functools.partial(_transform_weight, weight), key, weight.depth + 1)
    body, by_plane = schedule.body(), (3, 0, 1, 2, 4)
    kernel, view = multiply(body, before.transpose(by_plane), View.of(right), after.transpose(by_plane), lambda _, y: y)
    schedule.steps.append(body.step(kernel, by_cost(group), 2 * result.size * reduced_count(node), view))

    target, body = schedule.workplace(result, channels_last(4)), schedule.body(group.nodes)
    loops, (image, down, across, channel) = body.loops((*grid, outputs))
    sums = [body.load(after, (image, down, across, n, channel)) for n in range(_INPUTS**2)]
    half = [_transform_output(sums[n : n + _INPUTS]) for n in range(0, len(sums), _INPUTS)]
    tile = [_transform_output(column) for column in zip(*half, strict=True)]
    stores = []
    # An output past the edge lands on the edge, where the right one overwrites it later.
    for j, i in itertools.product(reversed(range(_OUTPUTS)), repeat=2):
        row, column = (
            first * _OUTPUTS + n if size % _OUTPUTS == 0 else dims.minimum(first * _OUTPUTS + n, size - 1)
            for first, n, size in zip((down, across), (i, j), found.output, strict=True)
        )
        total = tile[j][i] if bias is None else tile[j][i] + body.at(bias, (channel,))
        index = (image, channel, row, column)
        stores.append(body.store(target, index, body.given(node.output, total, result, index)))
    schedule.add_nest(body, loops, stores, [node])
    return target
