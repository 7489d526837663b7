"""A prepared job: all that a worker needs, in a folder that every worker can read."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ferrule.formats import Model, read_model
from ferrule.graph import Array
from ferrule_ep_training.data.examples import Examples
from ferrule_ep_training.models.config import MODEL_FILE
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.models.sources import SourceWeights
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.batches import Order, packed, shuffled
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.worker import Worker
from ferrule_ep_training.tasks import task_class
from ferrule_ep_training.tasks.base import Task

EXAMPLES_FILE = "examples.arrow"
JOB_FOLDER = "job"
# Of how a job is prepared. In version 1, PyTorch drew a new head, and a data set's classes were numbers.
VERSION = 2
_MOST_HELD_OUT = 10_000


@dataclass(frozen=True)
class Job:
    folder: Path
    origin: str
    source: SourceWeights
    settings: Settings  # With the defaults chosen.
    counts: tuple[int, int]  # Of the examples from the data, and of those from the evaluation data, which follow.
    fingerprints: dict[str, str]
    version: int = VERSION

    @property
    def steps(self) -> int:
        assert self.settings.steps is not None
        return self.settings.steps

    @property
    def task_class(self) -> type[Task]:
        return task_class(self.settings.task)

    def with_settings(self, **changes: object) -> Job:
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))  # type: ignore[arg-type]

    def network(self) -> Network:
        model = read_model(self.folder / MODEL_FILE)
        return Network.trainable(model, self.source.weights, self.source.head, self.settings)

    def task(self, model: Model) -> Task:
        return self.task_class(model, self.folder / MODEL_FILE, self.settings)

    def worker(self, group: ProcessGroup | None = None) -> Worker:
        network = self.network()
        head = self.source.new_layer or self.source.head
        return Worker(network, self.task(network.model), self.settings, group or ProcessGroup(print, bool), head)

    def examples(self) -> Examples:
        return Examples(self.folder / EXAMPLES_FILE)

    def split(self) -> tuple[Array, Array]:
        """The numbers of the examples to train on, and of those to evaluate on. Those of one row stay together."""
        count, given = self.counts
        if given:
            return np.arange(count), np.arange(count, count + given)
        groups = self.examples().groups
        rows = int(groups[-1]) + 1
        held = min(math.ceil(rows * self.settings.eval_share), rows - 1, _MOST_HELD_OUT)
        is_held = np.isin(groups, shuffled(np.arange(rows), self.settings.seed, 0)[:held])
        return np.flatnonzero(~is_held), np.flatnonzero(is_held)

    def order(self) -> Order:
        settings = self.settings
        assert settings.batch_size is not None
        samples = self.split()[0]
        if not settings.pack or settings.max_length is None:
            return Order(samples, settings.batch_size, settings.seed)
        samples = shuffled(samples, settings.seed, 0, 1)
        packs = packed(self.examples().lengths[samples], settings.max_length)
        return Order(samples, settings.batch_size, settings.seed, packs)
