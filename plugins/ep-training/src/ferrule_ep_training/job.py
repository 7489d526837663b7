"""A prepared job: all that a worker needs, in a folder that every worker can read."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.formats import Model, read_model
from ferrule.graph import Array
from ferrule_ep_training.data.examples import Examples
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.models.sources import MODEL_FILE, SourceWeights
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.batches import Order, shuffled
from ferrule_ep_training.tasks import CausalLanguageModel, Classification, OwnLoss, Task

_MOST_HELD_OUT = 10_000


@dataclass(frozen=True)
class Job:
    folder: Path
    origin: str
    source: SourceWeights
    settings: Settings  # With the defaults chosen.
    model_config: dict[str, Any]
    counts: tuple[int, int]  # Of the examples from the data, and of those from the evaluation data, which follow.
    fingerprints: dict[str, str]

    @property
    def steps(self) -> int:
        assert self.settings.steps is not None
        return self.settings.steps

    def network(self) -> Network:
        return Network(read_model(self.folder / MODEL_FILE), self.source.weights, self.source.head, self.settings)

    def task(self, model: Model) -> Task:
        if self.settings.loss is not None:
            return OwnLoss(model, self.settings.loss)
        kind = Classification if self.settings.task == "classification" else CausalLanguageModel
        return kind(model, self.model_config)

    def examples(self) -> Examples:
        return Examples(self.folder / "examples")

    def split(self) -> tuple[Array, Array]:
        """The numbers of the examples to train on, and of those to evaluate on."""
        count, given = self.counts
        if given:
            return np.arange(count), np.arange(count, count + given)
        held = min(math.ceil(count * self.settings.eval_share), count - 1, _MOST_HELD_OUT)
        order = shuffled(np.arange(count), self.settings.seed, 0)
        return np.sort(order[held:]), np.sort(order[:held])

    def order(self) -> Order:
        assert self.settings.batch_size is not None
        return Order(self.split()[0], self.settings.batch_size, self.settings.seed)
