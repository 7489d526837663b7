"""3 by 3 convolution as Winograd's F(4, 3): 36 multiplications for a 4 by 4 tile of outputs, in place of 144.

A small image has too few such tiles to repay reading four times the weights. It takes F(2, 3): 16 in place of 36.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.graph import Array, Constant, Dim, DType, Node, dims
from ferrule.lowering import (
    Body,
    Group,
    Scalar,
    Schedule,
    Store,
    View,
    by_cost,
    channels_last,
    maths,
    multiply,
    reduced_count,
    window_of,
)
from ferrule_ep_cpu.kernels.packing import Panels
from ferrule_ep_cpu.kernels.winograd import PLANE_GAP, BlockedWinograd, plane_sum
from ferrule_ep_cpu.target import Target

# The points of F(4, 3) are 0, +-A, +-B and infinity. These round several times less than the usual 1 and 2.
_A = 0.625
_B = 1.5

# With fewer, the transforms cost more than they save, or reading the larger weights does.
_MIN_CHANNELS = 32
_MIN_TILES = 12
# For the blocked kernel, which keeps the transforms in the cache.
_MIN_BLOCKED_CHANNELS = 16
_MIN_BLOCKED_TILES = 96
_MAX_BLOCKED_CHANNELS = 64 * 64  # Inputs times outputs. The weights then take 576 kB.
_MAX_EPILOGUE = 12  # Nodes. It is written out once for each output of a tile.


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
    """[outputs, inputs, 3, 3] -> [planes, inputs, outputs], with the planes a column after another"""
    points = np.array(form.points, float)
    norms = np.prod(points[:, None] - points + np.eye(len(points)), axis=1)
    line = np.vstack([points[:, None] ** np.arange(3) / norms[:, None], [0, 0, 1]])
    taps = weight.read().transpose(3, 2, 1, 0).reshape(9, -1)
    return (np.kron(line, line).astype(np.float32) @ taps).reshape(-1, weight.shape[1], weight.shape[0])


def lower_winograd(target: Target, schedule: Schedule, group: Group) -> View | None:
    """A `group_rule`. An infinity in the input makes NaNs of all the outputs whose tile it touches."""
    node = group.heavy
    if node is None or node.op != "Conv" or len(group.nodes) > _MAX_EPILOGUE:
        return None
    weight = node.operands[1].constant
    if weight is None or weight.shape[2:] != (3, 3) or node.attributes["group"] != 1:
        return None
    found = window_of(schedule.body(), node)
    if not found.strides == found.dilations == (1, 1):
        return None
    outputs, inputs = weight.shape[:2]
    tiles = {side: dims.estimate(dims.product(dims.ceildiv(size, side) for size in found.output)) for side in _FORMS}
    fits_cache = inputs * outputs <= _MAX_BLOCKED_CHANNELS
    if fits_cache and min(inputs, outputs) >= _MIN_BLOCKED_CHANNELS and tiles[4] >= _MIN_BLOCKED_TILES:
        return _Convolution(schedule, group, node, weight, 4).in_blocks(target)
    side = next((side for side, count in tiles.items() if count >= _MIN_TILES), None)
    if side is None or min(inputs, outputs) < _MIN_CHANNELS:
        return None
    return _Convolution(schedule, group, node, weight, side).in_three_steps()


class _Convolution:
    def __init__(self, schedule: Schedule, group: Group, node: Node, weight: Constant, side: int) -> None:
        self.schedule = schedule
        self.group = group
        self.node = node
        self.side = side
        self.span = side + 2
        self.form = _FORMS[side]
        self.window = window_of(schedule.body(), node)
        self.outputs, self.inputs = weight.shape[:2]
        x = schedule.view(node.operands[0])
        self.source = x if x.strides[1] == 1 else schedule.arranged(x, node, channels_last(4))
        self.result = schedule.workplace(group.root.output, channels_last(4))
        self.grid = (x.shape[0], *(dims.ceildiv(size, side) for size in self.window.output))
        self.flops = 2 * node.output.size * reduced_count(node)
        self.weight = Constant(
            DType.FLOAT,
            (self.span**2, self.inputs, self.outputs),
            functools.partial(_transform_weight, weight, self.form),
            (weight.key, "winograd", side),
            weight.depth + 1,
        )

    def _planes(self, body: Body, tile: Sequence[Dim], channel: Dim) -> list[Scalar]:
        """The transformed input, a column of the tile after another."""
        image, down, across = tile
        height, width = self.source.shape[2:]

        def read(i: int, j: int) -> Scalar:
            row = down * self.side + i - self.window.pads_begin[0]
            column = across * self.side + j - self.window.pads_begin[1]
            return body.load(self.source, (image, channel, row, column), body.inside([(row, height), (column, width)]))

        half = [self.form.transform_input([read(i, j) for j in range(self.span)]) for i in range(self.span)]
        return [plane for column in zip(*half, strict=True) for plane in self.form.transform_input(column)]

    def _stores(self, body: Body, tile: Sequence[Dim], channel: Dim, sums: Sequence[Scalar]) -> list[Store]:
        """A tile's outputs, from the sums of its planes."""
        image, down, across = tile
        bias = self.node.input(2)
        half = [self.form.transform_output(sums[n : n + self.span]) for n in range(0, len(sums), self.span)]
        totals = [self.form.transform_output(row) for row in zip(*half, strict=True)]
        stores = []
        # An output past the edge lands on the edge, where the right one overwrites it later.
        for i, j in itertools.product(reversed(range(self.side)), repeat=2):
            row, column = (
                first * self.side + n if size % self.side == 0 else dims.minimum(first * self.side + n, size - 1)
                for first, n, size in zip((down, across), (i, j), self.window.output, strict=True)
            )
            total = totals[i][j] if bias is None else totals[i][j] + body.at(bias, (channel,))
            index = (image, channel, row, column)
            value = body.given(self.node.output, total, self.group.root.output, index)
            stores.append(body.store(self.result, index, value))
        return stores

    def in_blocks(self, target: Target) -> View:
        target = target.fitted(self.outputs)
        body = self.schedule.body(self.group.nodes)
        tiles, tile = body.loops(self.grid)
        inputs, input_channel = body.loop(self.inputs)
        outputs, output_channel = body.loop(self.outputs)
        planes = self._planes(body, tile, input_channel)
        weight_slot, _ = body.locate(View.of(Panels(self.weight, 1, target.tile_columns)), (0, 0, 0))
        stores = self._stores(body, tile, output_channel, [plane_sum(n, output_channel) for n in range(len(planes))])
        kernel = BlockedWinograd(tiles, inputs, outputs, tuple(planes), weight_slot, tuple(stores), target)
        self.schedule.add(body.step(kernel, by_cost(self.group), self.flops))
        return self.result

    def in_three_steps(self) -> View:
        schedule = self.schedule
        count = self.span**2
        before, after = (
            View.new(DType.FLOAT, (*self.grid, count, channels + PLANE_GAP)).slice(4, 0, channels)
            for channels in (self.inputs, self.outputs)
        )

        body = schedule.body()
        loops, (*tile, channel) = body.loops((*self.grid, self.inputs))
        planes = enumerate(self._planes(body, tile, channel))
        schedule.add_nest(body, loops, [body.store(before, (*tile, n, channel), x) for n, x in planes], [self.node])

        body = schedule.body()
        by_plane = (3, 0, 1, 2, 4)
        right = View.dense(View.of(self.weight).buffer, (count, 1, 1, self.inputs, self.outputs))
        kernel, right = multiply(body, before.transpose(by_plane), right, after.transpose(by_plane), lambda _, y: y)
        schedule.add(body.step(kernel, by_cost(self.group), self.flops, right))

        body = schedule.body(self.group.nodes)
        loops, (*tile, channel) = body.loops((*self.grid, self.outputs))
        sums = [body.load(after, (*tile, n, channel)) for n in range(count)]
        schedule.add_nest(body, loops, self._stores(body, tile, channel, sums), [self.node])
        return self.result
