"""Operators of object detection, and image decoding."""

from __future__ import annotations

from ferrule.graph import Checker, DType, TensorType, Value, le
from ferrule.graph.rules import type_rule
from ferrule.ops.common import FLOATS, INDICES, Ints

# RoiAlign's most samples along one side of a region, or twice the image's size if that is more. Boxes far larger than
# their image would take hours.
MOST_SAMPLES = 2**13


@type_rule("NonMaxSuppression")
def non_max_suppression_type(
    check: Checker,
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> TensorType:
    check.dtype(boxes, scores, among=FLOATS)
    batch, _, count = check.rank(scores, 3)
    check.shape(boxes, batch, count, 4)
    for setting in filter(None, (max_output_boxes_per_class, iou_threshold, score_threshold)):
        check.single(setting)
        check.dtype(setting, among=INDICES if setting is max_output_boxes_per_class else FLOATS)
    return TensorType(DType.INT64, [check.unknown(), 3])


def _pooled(check: Checker, x: Value, rois: Value, fields: int, height: int, width: int) -> TensorType:
    check.positive(output_size=(height, width))
    check.shape(rois, check.rank(rois, 2)[0], fields)
    for size in check.rank(x, 4)[2:]:
        check.require(le(1, size), "the images in {} are empty", x.shape)
    return TensorType(check.dtype(x, rois, among=FLOATS), [rois.shape[0], x.shape[1], height, width])


@type_rule("RoiAlign")
def roi_align_type(
    check: Checker,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> TensorType:
    check.choice("mode", mode, "avg", "max")
    check.choice("coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    check.dtype(batch_indices, among=INDICES)
    check.shape(batch_indices, check.rank(rois, 2)[0])
    return _pooled(check, x, rois, 4, output_height, output_width)


@type_rule("MaxRoiPool")
def max_roi_pool_type(
    check: Checker, x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> TensorType:
    return _pooled(check, x, rois, 5, *pooled_shape)


@type_rule("ImageDecoder")
def image_decoder_type(check: Checker, stream: Value, *, pixel_format: str = "RGB") -> TensorType:
    check.choice("pixel_format", pixel_format, "RGB", "BGR", "Grayscale")
    check.dtype(stream, among=[DType.UINT8])
    check.rank(stream, 1)
    return TensorType(DType.UINT8, [check.unknown(), check.unknown(), 1 if pixel_format == "Grayscale" else 3])
