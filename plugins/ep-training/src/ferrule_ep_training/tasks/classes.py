"""What the tasks with classes share: their weights, the loss, and probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.graph import Array, Builder, DType, Value
from ferrule.ops import cast
from ferrule_ep_training.data.columns import listing
from ferrule_ep_training.data.examples import IGNORED
from ferrule_ep_training.data.labels import LabelCounts
from ferrule_ep_training.models.config import class_names
from ferrule_ep_training.settings import Settings


def chosen_weights(
    settings: Settings, labels: Sequence[str], counts: LabelCounts, balance: Callable[[int], float] | None = None
) -> dict[str, Any]:
    """For the model's record. `balance` gives the weight of a label with so many rows; by default, as scikit-learn."""
    if settings.class_weights is None:
        return {}
    present = [label for label in labels if counts[label]]
    if settings.class_weights.strip().lower() == "balanced":
        mean = sum(counts[label] for label in present) / len(present)
        return {"class_weights": {x: balance(counts[x]) if balance else mean / counts[x] for x in present}}
    weights = {}
    for item in settings.class_weights.split(","):
        label, _, weight = (part.strip() for part in item.rpartition("="))
        try:
            weights[label] = float(weight)
        except ValueError:
            weights[label] = math.nan
        if label not in labels or not 0 < weights[label] < math.inf:
            raise InvalidArgument(
                f"class_weights has {item!r}, but must be 'balanced' or LABEL=WEIGHT,... with weights above 0. "
                f"The labels are {listing(labels)}."
            )
    return {"class_weights": weights}


class Classes:
    """Those of a model, in the order of its outputs."""

    def __init__(self, config: dict[str, Any], record: Mapping[str, Any], settings: Settings) -> None:
        self.names = class_names(config)
        if len(self.names) == 1 and "two_labels" in record:
            self.names = record["two_labels"]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        given = record.get("class_weights", {}) if settings.class_weights else {}
        self.is_weighted = bool(given)
        self.weights = np.array([given.get(name, 1) for name in self.names], np.float32)

    def __contains__(self, label: str) -> bool:
        return label in self._numbers

    def number(self, label: str) -> int:
        if label not in self._numbers:
            raise InvalidArgument(f"the label {label!r} is not in the training data")
        return self._numbers[label]

    def total_weight(self, targets: Array) -> float:
        return float(self.weights[targets[targets != IGNORED]].sum(dtype=np.float64))

    def cross_entropy(self, g: Builder, scores: Value, targets: Value) -> Value:
        """Summed over rows."""
        weights = g.constant(self.weights, DType.FLOAT) if self.is_weighted else None
        scores = cast(g, scores, DType.FLOAT)
        return g.SoftmaxCrossEntropyLoss(scores, targets, weights, ignore_index=IGNORED, reduction="sum")

    def __str__(self) -> str:
        return f"{len(self.names)} classes ({listing(self.names)})"


def softmax(scores: Array) -> Array:
    powers = np.exp(scores.astype(np.float64) - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
