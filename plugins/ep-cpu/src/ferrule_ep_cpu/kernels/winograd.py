"""Winograd convolution whose weights fit the cache. A task takes a few tiles through both transforms and the products.

As three steps, the transformed tiles would go to memory and back, which takes longer than multiplying few channels.
"""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.graph import Dim, DType, dims
from ferrule.lowering import Loops, Scalar, Store, scalars, volume
from ferrule_ep_cpu.kernels.expressions import Emitter, Point
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.loops import in_turns
from ferrule_ep_cpu.kernels.tile import FLOAT32, inline_tile
from ferrule_ep_cpu.llvm.ir import Val
from ferrule_ep_cpu.target import Target

PLANE_GAP = 16  # Keeps the planes of a tile out of each other's cache sets.
_BLOCK_TILES = 2  # The matrix kernel's tiles of rows in a task. Each row is one of the image's tiles.


@dataclass(frozen=True)
class BlockedWinograd:
    tiles: Loops
    inputs: Loops  # One, over at least a vector of channels, as is `outputs`.
    outputs: Loops
    planes: tuple[Scalar, ...]  # The transformed input of a tile and an input channel.
    weight_slot: int  # [plane, panel, input, column]
    stores: tuple[Store, ...]  # For a tile and an output channel. They read `plane_sum`.
    target: Target  # With the tile that suits the outputs.


def plane_sum(plane: int, channel: Dim) -> Scalar:
    return scalars.make("reload", DType.FLOAT, (scalars.index(channel),), _slot_of(plane))


def _slot_of(plane: int) -> int:
    return -1 - plane


class _Planes:
    """[plane, row, channel] in scratch memory."""

    def __init__(self, k: Kernel, count: int, rows: int, channels: Dim) -> None:
        self._row_size = k.dim(channels)
        self._plane_size = k.dim(rows * channels + PLANE_GAP)
        self._start = k.scratch(count * (rows * channels + PLANE_GAP) * 4)

    def row(self, plane: Val | int, row: Val | int) -> Val:
        return self._start.at(self._row_size * row, "float").at(self._plane_size * plane, "float")


def generate_winograd(k: Kernel, kernel: BlockedWinograd) -> None:
    full_vectors = k.target.tile_vectors
    k.target = kernel.target
    lanes = k.target.lanes
    columns = k.target.tile_columns
    block = _BLOCK_TILES * k.target.tile_rows
    ((input_channel, depth),) = kernel.inputs
    ((output_channel, width),) = kernel.outputs
    tiles = k.dim(volume(kernel.tiles))
    first = k.tasks(k.ceildiv(tiles, block)) * block
    count = k.min(tiles - first, block)
    before = _Planes(k, len(kernel.planes), block, depth)
    after = _Planes(k, len(kernel.planes), block, dims.ceildiv(width, columns) * columns)

    emitter = Emitter(k, kernel.inputs)
    with k.loop(0, count) as row, k.loop(0, k.dim(depth), lanes) as position:
        position = position if depth % lanes == 0 else k.min(position, k.dim(depth) - lanes)
        at = Point(k.decode(kernel.tiles, first + row)).along(input_channel, position, lanes)
        for term in in_turns(list(kernel.planes)):
            emitter.value(term, at)
        for number, element in enumerate(kernel.planes):
            k.store(before.row(number, row).at(position, "float"), emitter.value(element, at).splat(lanes))

    # A narrow tile leaves registers for more rows, which hide the latency of its few sums.
    height = block if _BLOCK_TILES * k.target.tile_vectors <= full_vectors else k.target.tile_rows
    panels = k.ceildiv(k.dim(width), columns)
    with k.loop(0, len(kernel.planes)) as plane, k.loop(0, panels) as panel, k.loop(0, count, height) as top:
        weights = k.slot(kernel.weight_slot).at((plane * panels + panel) * k.dim(depth) * columns, "float")
        # A short last tile is filled up with its last row.
        starts = [before.row(plane, k.min(top + n, count - 1)) for n in range(height)]
        for n, sums in enumerate(inline_tile(k, FLOAT32, starts, depth, weights)):
            for v, total in enumerate(sums):
                k.store(after.row(plane, top + n).at(panel * columns + v * lanes, "float"), total)

    emitter = Emitter(k, kernel.outputs)
    with k.loop(0, count) as row, k.loop(0, k.dim(width), lanes) as position:
        position = position if width % lanes == 0 else k.min(position, k.dim(width) - lanes)
        k.own_slots = {_slot_of(plane): after.row(plane, row) for plane in range(len(kernel.planes))}
        at = Point(k.decode(kernel.tiles, first + row)).along(output_channel, position, lanes)
        for store in kernel.stores:
            emitter.store(store, at)
