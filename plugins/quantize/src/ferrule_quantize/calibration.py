"""Watches the float model's activations on sample inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import InvalidArgument
from ferrule.graph import Array

_BINS = 2048
_SHRINKS = np.linspace(1, 0.3, 29)  # Of the range that was seen.
# Clipping counts for more than it has cost on the samples. They never hold the largest values that will come, and its
# errors have one sign, so the next layer adds them up, where those of rounding cancel.
_CLIPPING_WEIGHT = 64

Feeds = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Scale:
    """A value is `(code - zero) * step`, for a code from 0 to 255."""

    step: float
    zero: int
    is_result: bool = False  # Of a layer, as against its operand.


def _watch(session: ferrule.InferenceSession, feeds: Feeds, names: Collection[str]) -> Iterator[tuple[str, Array]]:
    wanted = sorted(names)
    for number, feed in enumerate(feeds if wanted else ()):
        for name, x in zip(wanted, session.run(wanted, feed), strict=True):
            if not np.isfinite(x).all():
                raise InvalidArgument(f"'{name}' is infinite or NaN on calibration sample {number}, so it has no range")
            yield name, x


def scales(session: ferrule.InferenceSession, feeds: Feeds, names: Collection[str]) -> dict[str, Scale]:
    """For each value, the range in which rounding and clipping together lose least."""
    ranges = dict.fromkeys(names, (0.0, 0.0))
    for name, x in _watch(session, feeds, names):
        ranges[name] = float(x.min(initial=ranges[name][0])), float(x.max(initial=ranges[name][1]))
    counts = {name: np.zeros(_BINS) for name in names}
    for name, x in _watch(session, feeds, names):
        low, high = ranges[name]
        bins = ((x[x != 0] - low) * ((_BINS - 1) / (high - low or 1))).astype(np.int32)  # 0 is always exact.
        counts[name] += np.bincount(bins, minlength=_BINS)[:_BINS]
    return {name: _least_loss(counts[name], *ranges[name]) for name in names}


def _least_loss(counts: Array, low: float, high: float) -> Scale:
    centres = np.linspace(low, high, _BINS)
    lows, highs = (grid.reshape(-1, 1) for grid in np.meshgrid(np.unique(low * _SHRINKS), np.unique(high * _SHRINKS)))
    clipped = centres - np.clip(centres, lows, highs)
    losses = _CLIPPING_WEIGHT * clipped**2 @ counts + ((highs - lows)[:, 0] / 255) ** 2 / 12 * counts.sum()
    low, high = float(lows[losses.argmin(), 0]), float(highs[losses.argmin(), 0])
    step = (high - low) / 255
    return Scale(step, round(-low / step)) if step > np.finfo(np.float32).tiny else Scale(1.0, 0)


def importance(session: ferrule.InferenceSession, feeds: Feeds, names: Collection[str]) -> dict[str, Array]:
    """The sum of squares at each position of each value's last axis."""
    sums: dict[str, Array] = {}
    for name, x in _watch(session, feeds, names):
        sums[name] = sums.get(name, 0) + np.square(x.reshape(-1, x.shape[-1]), dtype=np.float64).sum(axis=0)
    return sums
