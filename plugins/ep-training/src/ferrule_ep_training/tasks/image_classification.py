"""One class for each image."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, DType, TensorType
from ferrule_ep_training.data.examples import Example, Examples
from ferrule_ep_training.data.folders import IMAGE_SUFFIXES
from ferrule_ep_training.data.forms import LABEL, Form, Role, Row, Sample
from ferrule_ep_training.data.images import ImageProcessor, image_cell
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.heads import PROBE, fit_head
from ferrule_ep_training.models.inputs import BATCH
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Head
from ferrule_ep_training.tasks.classification import OneClass

_IMAGE = Role(
    "image", "the image", "image img filename file path imagepath filepath", image_cell, ("image",), is_path=True
)
_PIXELS_IN_A_TOKEN = 256  # A patch of a vision transformer. It sizes the micro-batches.
_HEAD_RATE = 1e-3


def _has_images(sample: Sample) -> bool:
    """A table of texts may say which file each came from."""
    return any(not isinstance(x, str) or x.strip().lower().endswith(IMAGE_SUFFIXES) for x in sample["image"])


def _input(model: Model, processor: ImageProcessor) -> tuple[str, tuple[int, ...]]:
    """Its name, and the shape of one image."""
    found = model.inputs[0]
    declared = found.shape or (None,) * 4
    if len(model.inputs) != 1 or len(declared) != 4 or isinstance(declared[0], int):
        raise InvalidArgument(
            "the model must have one input of [batch, channels, height, width], with a free batch size"
        )
    shape = (1 if declared[1] == 1 else 3, *processor.shape)
    if any(isinstance(size, int) and size != given for size, given in zip(declared[1:], shape, strict=True)):
        raise InvalidArgument(f"the model takes {list(declared)}, but preprocessor_config.json gives {list(shape)}")
    return found.name, shape


class ImageClassification(OneClass):
    forms = (Form("an image to classify", (_IMAGE, LABEL), fits=_has_images),)
    head = Head("AutoModelForImageClassification", None)
    defaults = Defaults(fewest_steps=100, rate=5e-5)

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        return "vocab_size" not in config

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        name, shape = _input(draft.model, ImageProcessor.of(draft.path))
        fit_head(draft, targets, feed={name: np.zeros((len(PROBE), *shape), np.float32)})
        draft.config["problem_type"] = "single_label_classification"

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self._processor = ImageProcessor.of(path)
        name, self._shape = _input(model, self._processor)
        self.input_types = {name: TensorType(DType.FLOAT, [BATCH, *self._shape])}

    def head_rate(self, rate: float) -> float:
        return max(rate, _HEAD_RATE)

    def encode_row(self, row: Row) -> Iterable[Example]:
        columns = self.label_column(row) | {"pixels": self._processor.pixels(row["image"], self._shape[0])[None]}
        length = max(self._shape[1] * self._shape[2] // _PIXELS_IN_A_TOKEN, 1)
        return [Example(length, 1, columns, row["image"].get("path", row["place"]))]

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        return [self._processor.scaled(examples.rows("pixels", samples)), examples.rows("labels", samples)]

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        return {"input": f"{examples.note(sample)} as {list(self._shape)}"} | super().show(examples, sample)
