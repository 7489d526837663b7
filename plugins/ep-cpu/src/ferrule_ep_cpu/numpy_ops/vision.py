"""Operators of object detection, and image decoding. Python loops run over boxes, never over pixels."""

from __future__ import annotations

import io
import math

import numpy as np

from ferrule.errors import InvalidArgument, region_error
from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Array, Node
from ferrule.ops import MOST_SAMPLES
from ferrule_ep_cpu.numpy_ops.table import check_indices, kernel, wide


@kernel("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    a = wide(boxes[..., :2])
    b = wide(boxes[..., 2:])
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas = (high - low).prod(-1)
    scores = wide(scores)
    limit, overlap = (0 if setting is None else setting.item() for setting in (most, iou_threshold))
    eligible = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    chosen = []
    for image, kind in np.argwhere(eligible.any(-1)).tolist():
        left = np.flatnonzero(eligible[image, kind])
        left = left[np.argsort(-scores[image, kind, left], kind="stable")]
        for _ in range(min(limit, len(left))):
            best = left[0]
            left = left[1:]
            chosen.append((image, kind, best))
            sides = np.minimum(high[image, left], high[image, best]) - np.maximum(low[image, left], low[image, best])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[~(shared / (areas[image, left] + areas[image, best] - shared) > overlap)]
            if not len(left):
                break
    return np.array(chosen, np.int64).reshape(-1, 3)


def _samples(node: Node, start: float, span: float, bins: int, ratio: int, size: int) -> list[tuple[Array, Array]]:
    """The indices and weights, [bin, sample], of the neighbours before and after each sample."""
    wanted = ratio if ratio > 0 else span / bins
    if not math.isfinite(start + span) or wanted * bins > max(MOST_SAMPLES, 2 * size):
        raise region_error(str(node), start, span, size)
    count = max(math.ceil(wanted), 0)
    place = start + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / max(count, 1)) * (span / bins)
    inside = (place >= -1) & (place <= size)
    place = np.clip(place, 0, size - 1)
    before = place.astype(np.intp)
    return [(before, (1 - place + before) * inside), (np.minimum(before + 1, size - 1), (place - before) * inside)]


@kernel("RoiAlign")
def roi_align(
    node: Node,
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Array:
    check_indices(node, images, len(x), 2)
    x = wide(x)
    centred = coordinate_transformation_mode == "half_pixel"
    corners = wide(rois) * spatial_scale - (0.5 if centred else 0)
    spans = np.maximum(corners[:, 2:] - corners[:, :2], -np.inf if centred else 1)
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    for n, image in enumerate(images):
        rows = _samples(node, corners[n, 1], spans[n, 1], output_height, sampling_ratio, x.shape[2])
        columns = _samples(node, corners[n, 0], spans[n, 0], output_width, sampling_ratio, x.shape[3])
        if not rows[0][0].size or not columns[0][0].size:
            continue
        terms = (
            x[image][:, i[:, :, None, None], j] * np.multiply.outer(u, v).astype(x.dtype)
            for i, u in rows
            for j, v in columns
        )
        y[n] = np.mean(sum(terms), (2, 4)) if mode == "avg" else np.max(list(terms), (0, 3, 5))
    return y


@kernel("MaxRoiPool")
def max_roi_pool(node: Node, x: Array, rois: Array, *, pooled_shape: tuple[int, int], spatial_scale: float) -> Array:
    images = rois[:, 0].astype(np.int64)
    scaled = wide(rois[:, 1:]) * spatial_scale
    check_indices(node, images, len(x))
    corners = np.trunc(scaled + np.copysign(0.5, scaled))
    y = np.empty((len(rois), x.shape[1], *pooled_shape), wide(x[:0]).dtype)
    for n, image in enumerate(images):
        part = wide(x[image])
        empty = []
        for axis, bins in enumerate(pooled_shape, 1):
            start = corners[n, 2 - axis]
            end = corners[n, 4 - axis]
            edges = np.arange(bins + 1, dtype=np.float32) * (max(end - start + 1, 1) / np.float32(bins))
            bounds = np.stack([np.floor(edges[:-1]), np.ceil(edges[1:])], 1) + start
            bounds = np.clip(np.nan_to_num(bounds), 0, part.shape[axis]).astype(np.intp)
            padded = np.concatenate([part, part.take([0], axis)], axis)  # `reduceat` takes no bound at the very end.
            part = np.maximum.reduceat(padded, bounds.ravel(), axis).take(range(0, 2 * bins, 2), axis)
            empty.append(bounds[:, 0] >= bounds[:, 1])
        y[n] = np.where(np.logical_or.outer(*empty), 0, part)
    return y


@kernel("ImageDecoder")
def decode_image(node: Node, stream: Array, *, pixel_format: str) -> Array:
    try:
        from PIL import Image
    except ImportError:
        raise Unsupported(f"{node} needs Pillow to decode images: pip install pillow") from None
    try:
        # Only the formats that ONNX names: some of Pillow's others start outside programs.
        formats = ["BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM"]
        with Image.open(io.BytesIO(stream.tobytes()), formats=formats) as image:
            pixels = np.atleast_3d(np.asarray(image.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidArgument(f"{node} cannot decode its input as an image: {error}") from None
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
