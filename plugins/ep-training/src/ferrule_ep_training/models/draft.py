"""A model while its task gives it a head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ferrule.formats import Model
from ferrule.graph import Array
from ferrule.runtime import Runtime
from ferrule_ep_training.models.config import read_config
from ferrule_ep_training.models.inputs import TextInputs

NEW_WEIGHT_SPREAD = 0.02


@dataclass(frozen=True)
class Targets:
    """What the training data says about the head."""

    labels: list[str] = field(default_factory=list)
    bias: list[float] | None = None  # Where a new output layer starts.
    scale: float = 1.0  # Of its outputs.
    facts: dict[str, Any] = field(default_factory=dict)  # For the model's record.


@dataclass
class Draft:
    path: Path  # Of the model as it came.
    folder: Path  # The job's.
    model: Model
    proto: onnx.ModelProto
    config: dict[str, Any]  # Becomes config.json.
    rng: np.random.Generator
    exported: dict[str, Any] | None  # What the export of a Hugging Face model says about its weights.
    version: int  # Of the job's checkpoints.
    head: list[str] = field(default_factory=list)  # The weights that are trained whole, even with LoRA.
    new_layer: list[str] = field(default_factory=list)  # Those of a new output layer.

    def replace(self, name: str, data: Array) -> None:
        (tensor,) = (tensor for tensor in self.proto.graph.initializer if tensor.name == name)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(data, np.float32), name))

    def text_feed(self, tokens: Array) -> dict[str, Array]:
        inputs = TextInputs(self.model, read_config(self.path))
        return inputs.feed(list(tokens)) | {name: constant.read() for name, constant in inputs.constants.items()}

    def probe(self, output: str, feed: Mapping[str, Array]) -> Array:
        """A value of the model as it came, without dropout."""
        types = TextInputs(self.model, read_config(self.path)).types if "input_ids" in feed else None
        graph = self.model.extract([output], types=types)
        for node in graph.nodes:
            if node.op == "Dropout":
                del node.inputs[1:]
        return Runtime().compile(graph)([feed[value.name] for value in graph.inputs])[0]
