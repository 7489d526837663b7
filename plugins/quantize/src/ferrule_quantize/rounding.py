"""From floats to codes and scales."""

from __future__ import annotations

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.graph import Array
from ferrule_quantize.source import Weight

BLOCK = 32  # Weights that share a scale at 4 bits.
_PIECE = 1 << 18  # Elements at a time, so that the temporaries stay in the cache.
# What the largest weight of a block may be mapped to. Past 8 it is clipped, for finer steps among the others.
_PEAK_CODES = np.arange(6.75, 9.3, 0.25, dtype=np.float32)


def _finite(weight: Weight, piece: Array) -> Array:
    if not np.isfinite(piece).all():
        raise InvalidArgument(f"the weight '{weight.name}' holds an infinity or NaN. Keep its nodes in float.")
    return piece.astype(np.float32, order="C")


def int8(weight: Weight, axis: int, largest: int = 127, least_scales: Array | None = None) -> tuple[Array, Array]:
    """Symmetric, with a scale for each position along `axis`."""
    channels = np.moveaxis(weight.read(), axis, 0)
    codes = np.empty(weight.shape, np.int8)
    scales = np.zeros(len(channels), np.float32) if least_scales is None else least_scales.astype(np.float32)
    step = max(_PIECE // channels[0].size, 1)
    for start in range(0, len(channels), step):
        part = slice(start, start + step)
        piece = _finite(weight, channels[part])
        scales[part] = np.maximum(np.abs(piece).reshape(len(piece), -1).max(axis=1) / largest, scales[part])
        scales[part][scales[part] < np.finfo(np.float32).tiny] = 1
        np.moveaxis(codes, axis, 0)[part] = np.rint(piece / scales[part].reshape(-1, *[1] * (piece.ndim - 1)))
    return codes, scales


def int4(weight: Weight, importance: Array | None) -> tuple[Array, Array]:
    """MatMulNBits' codes and scales for a [depth, columns] weight. Each block gets the scale with the least error.

    `importance` is the mean square of what each row is multiplied by.
    """
    depth, columns = weight.shape
    spare = -depth % BLOCK
    blocks = (depth + spare) // BLOCK
    rows = weight.read().T
    shares = np.ones(depth) if importance is None else np.sqrt(importance / (importance.mean() or 1) + 1e-2)
    shares = np.pad(shares, (0, spare)).astype(np.float32).reshape(blocks, BLOCK)
    packed = np.empty((columns, blocks, BLOCK // 2), np.uint8)
    scales = np.empty((columns, blocks), np.float32)
    step = max(_PIECE // depth, 1)
    for start in range(0, columns, step):
        x = np.pad(_finite(weight, rows[start : start + step]), [(0, 0), (0, spare)]).reshape(-1, blocks, BLOCK)
        scale = scales[start : start + step] = _best_scales(x, shares)
        codes = (_codes(x / np.where(scale == 0, 1, scale)[..., None]) + 8).astype(np.uint8)
        packed[start : start + step] = codes[..., ::2] | (codes[..., 1::2] << 4)
    return packed, scales


def _codes(x: Array) -> Array:
    return np.clip(np.rint(x, out=x), -8, 7, out=x)


def _best_scales(x: Array, shares: Array) -> Array:
    """A scale has a sign, so that the largest weight of a block gets the longer side of the codes."""
    peaks = np.take_along_axis(x, np.abs(x).argmax(axis=2)[..., None], 2)
    unit = x / np.where(peaks == 0, 1, -peaks)
    weighted = unit * shares
    best = np.zeros(x.shape[:2], np.float32)
    gain = np.zeros_like(best)
    for peak_code in _PEAK_CODES:
        codes = _codes(unit * peak_code)
        overlap = np.einsum("nbk,nbk->nb", weighted, codes)
        scale = overlap / np.maximum(np.einsum("nbk,nbk->nb", codes * shares, codes), 1e-30)  # By least squares.
        is_better = scale * overlap > gain
        best[is_better] = scale[is_better]
        gain[is_better] = (scale * overlap)[is_better]
    return best * -peaks[..., 0]
