"""Weights, gradients and the optimizer's moments, as flat buffers on the provider's device."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.graph import Array
from ferrule.providers import Device, assign, move

ALIGNMENT = 64  # Elements; devices want views at round addresses.
ROW = 4096  # A part of a bucket is a whole number of these, so that its norm can be summed row by row.
FLOAT_BYTES = 4

Source: TypeAlias = Callable[[str, int, int], Array]  # Gives so many elements of a flattened tensor, from some on.


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Layout:
    """Where each of some tensors lies in one flat one. Those that decay come first."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], decayed: Collection[str]) -> None:
        self.shapes = dict(shapes)
        self.decayed = decayed
        self.starts: dict[str, int] = {}
        self.size = 0
        for name in sorted(shapes, key=lambda name: name not in decayed):
            self.starts[name] = self.size
            self.size += _round_up(math.prod(shapes[name]), ALIGNMENT)


@dataclass(frozen=True, eq=False)
class Bucket:
    """Tensors that travel together. Each worker owns an equal part."""

    layout: Layout
    part: int
    start: int  # Of a worker's part, among its other parts.


class Piece(NamedTuple):
    """What a worker owns of one tensor."""

    name: str
    first: int  # In the flattened tensor.
    size: int
    bucket: Bucket
    place: int  # In the worker's part of the bucket.


class Buckets:
    """`shapes` are in the order of use, so a bucket holds neighbouring layers. A larger tensor has one to itself."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], decayed: Collection[str], workers: int, most_bytes: float
    ) -> None:
        self.shapes = dict(shapes)
        self.workers = workers
        groups: list[dict[str, tuple[int, ...]]] = []
        room = 0.0
        for name, shape in shapes.items():
            if not groups or (workers > 1 and math.prod(shape) > room):
                groups.append({})
                room = most_bytes / FLOAT_BYTES
            groups[-1][name] = shape
            room -= math.prod(shape)
        self.all: list[Bucket] = []
        self.shard_size = 0
        for group in groups:
            layout = Layout(group, decayed)
            self.all.append(Bucket(layout, _round_up(max(layout.size, 1), ROW * workers) // workers, self.shard_size))
            self.shard_size += self.all[-1].part
        self.number = {name: n for n, group in enumerate(groups) for name in group}

    def pieces(self, rank: int) -> Iterator[Piece]:
        for bucket in self.all:
            own = rank * bucket.part
            for name, start in bucket.layout.starts.items():
                low = max(start, own)
                high = min(start + math.prod(self.shapes[name]), own + bucket.part)
                if low < high:
                    yield Piece(name, low - start, high - low, bucket, low - own)


def view(whole: Any, start: int, shape: tuple[int, ...]) -> Any:
    if isinstance(whole, np.ndarray):
        return whole[start : start + math.prod(shape)].reshape(shape)
    return whole.device.view(whole, start, shape)


def host_zeros(size: int) -> Array:
    """They take no memory until they are written."""
    spare = np.zeros(size + ALIGNMENT, np.float32)  # A vector that spans two cache lines is slow.
    return spare[-spare.ctypes.data % ALIGNMENT // FLOAT_BYTES :][:size]


class Store:
    """A float32 for each element of some buckets. If it `is_split`, a worker holds only its own parts."""

    def __init__(self, buckets: Buckets, rank: int, device: Device | None, *, is_split: bool) -> None:
        self.buckets = buckets
        self.rank = rank
        self.is_split = is_split and buckets.workers > 1
        self.data = move(host_zeros(buckets.shard_size * (1 if self.is_split else buckets.workers) or ROW), device)
        self.views: dict[str, Any] = {}
        if not self.is_split:
            for name, shape in buckets.shapes.items():
                bucket = buckets.all[buckets.number[name]]
                self.views[name] = view(self.data, bucket.start * buckets.workers + bucket.layout.starts[name], shape)

    def whole(self, bucket: Bucket) -> Any:
        assert not self.is_split
        return view(self.data, bucket.start * self.buckets.workers, (bucket.part * self.buckets.workers,))

    def part(self, bucket: Bucket, start: int = 0, shape: tuple[int, ...] | None = None) -> Any:
        """This worker's, or a stretch of it."""
        own = bucket.start if self.is_split else bucket.start * self.buckets.workers + self.rank * bucket.part
        return view(self.data, own + start, shape or (bucket.part,))

    def piece(self, piece: Piece) -> Any:
        return self.part(piece.bucket, piece.place, (piece.size,))

    def fill(self, source: Source) -> None:
        """One tensor at a time, and only those that this worker holds any of."""
        for piece in self.buckets.pieces(self.rank) if self.is_split else ():
            assign(self.piece(piece), _plain(source(piece.name, piece.first, piece.size)))
        for name, target in self.views.items():
            assign(target, _plain(source(name, 0, math.prod(target.shape))).reshape(target.shape))


def _plain(data: Array) -> Array:
    return np.require(data, np.float32, ["C", "A"])


class TrainingState:
    """The moments are always split over the workers. With `is_split`, so is all else."""

    def __init__(
        self, trained: Buckets, frozen: Buckets, moments: int, device: Device | None, rank: int, *, is_split: bool
    ) -> None:
        if device is not None and device.view(device.allocate((ROW,), np.dtype(np.float32)), 0, (1,)) is None:
            device = None
        self.device = device
        self.parameters = Store(trained, rank, device, is_split=is_split)
        self.gradients = Store(trained, rank, device, is_split=is_split)
        self.moments = [Store(trained, rank, device, is_split=True) for _ in range(moments)]
        self.frozen = Store(frozen, rank, device, is_split=is_split)
        self.is_split = self.parameters.is_split
