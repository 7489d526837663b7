"""Reads an image, and sizes and scales it as the model's preprocessor_config.json says."""

from __future__ import annotations

import base64
import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule.graph import Array
from ferrule_ep_training.data import cells
from ferrule_ep_training.models.config import beside, read_json

_BICUBIC = 3
_LARGEST_CROPPED = 384  # From this size on, ConvNeXt's recipe squashes an image and crops nothing.
_MOST_STRETCH = 64  # Of the longer side to the shorter. Sizing such a strip would take much memory.


def image_cell(value: Any) -> dict[str, str]:
    """A path, the bytes of a file, either as `datasets` keeps it, or an image of Pillow's. It becomes JSON."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if hasattr(value, "getpixel"):
        value.save(file := io.BytesIO(), "TIFF")
        value = file.getvalue()
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    return {"path": os.path.abspath(value if isinstance(value, os.PathLike) else cells.text(value))}


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (int(size["height"]), int(size["width"]))


class ImageProcessor:
    """It takes the same steps as transformers does with Pillow."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        size = config["size"]
        is_cropped = bool(config.get("do_center_crop") and config.get("crop_size"))
        share = config.get("crop_pct")
        if isinstance(size, int) and (share or is_cropped):
            size = {"shortest_edge": size}
        edge = size.get("shortest_edge") if isinstance(size, Mapping) else None
        self._edge: int | None = edge  # The shorter side gets this length, or else the image gets `_size`.
        self._size = _pair(edge or size)
        self.shape = _pair(config["crop_size"]) if is_cropped else self._size
        if share and edge:
            self._edge = int(edge / share) if edge < _LARGEST_CROPPED else None
        self._resample = config.get("resample", _BICUBIC)
        self._factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        is_normalized = config.get("do_normalize", True)
        self._mean = np.array(config.get("image_mean", 0.5) if is_normalized else 0, np.float32).reshape(-1, 1, 1)
        self._spread = np.array(config.get("image_std", 0.5) if is_normalized else 1, np.float32).reshape(-1, 1, 1)

    @classmethod
    def of(cls, model: Path) -> ImageProcessor:
        if (path := beside(model, "preprocessor_config.json")) is None:
            raise NoSuchFile("the model has no preprocessor_config.json, which says how to size and scale an image")
        try:
            return cls(read_json(path))
        except (KeyError, TypeError, ValueError):
            raise InvalidArgument(
                "preprocessor_config.json must give a size: a height and a width, or a shortest_edge"
            ) from None

    def pixels(self, cell: Mapping[str, str], channels: int) -> Array:
        """Bytes, as [channels, height, width]."""
        from PIL import Image, ImageOps

        try:
            file = cell.get("path") or io.BytesIO(base64.b64decode(cell["bytes"]))
            with (
                warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
                Image.open(file) as raw,
            ):
                image = ImageOps.exif_transpose(raw)  # Cameras store a turned picture with a note.
                if image.mode.startswith("I;16"):  # Pillow would clip it to white.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("L" if channels == 1 else "RGB")
        except (
            OSError,
            ValueError,
            SyntaxError,
            Image.DecompressionBombError,
            Image.DecompressionBombWarning,
        ) as error:
            raise InvalidArgument(f"cannot read the image: {error}") from None
        height, width = self._size
        if self._edge is not None:
            short = min(image.size)
            if max(image.size) > _MOST_STRETCH * short:
                raise InvalidArgument(f"the image is {image.width} by {image.height}, which is too narrow to crop")
            width, height = (self._edge if side == short else int(self._edge * side / short) for side in image.size)
        top, left = (height - self.shape[0]) // 2, (width - self.shape[1]) // 2
        image = image.resize((width, height), self._resample).crop(
            (left, top, left + self.shape[1], top + self.shape[0])
        )
        return np.asarray(image).reshape(*self.shape, channels).transpose(2, 0, 1)

    def scaled(self, pixels: Array) -> Array:
        return (pixels.astype(np.float32) * np.float32(self._factor) - self._mean) / self._spread
