"""A fine-tuned model, opened to be judged or used."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from ferrule.errors import NoSuchFile
from ferrule.formats import read_model
from ferrule_ep_training.models.config import MODEL_FILE, read_config, read_record
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.places import local_path
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.passes import Passes, open_runtime
from ferrule_ep_training.tasks import task_class
from ferrule_ep_training.tasks.base import Task


class Trained:
    """`settings` are completed from the model's record. An older result or another's model has none."""

    def __init__(self, model: str | os.PathLike[str], settings: Settings) -> None:
        given = local_path(model, "the model").absolute()
        files = (given, given / MODEL_FILE, given / "onnx" / MODEL_FILE)
        if (path := next(filter(Path.is_file, files), None)) is None:
            raise NoSuchFile(f"there is no {MODEL_FILE} in '{model}'. Give the folder that `ferrule finetune` wrote.")
        self.path = path
        self.config = read_config(path)
        self.record = read_record(self.config)
        self.model = read_model(path)
        self.model.require_known_operators()
        named = {value for name, value in vars(settings).items() if name.endswith("_column") and isinstance(value, str)}
        ignored = [name for name in self.record.get("ignore_column", ()) if name not in named]
        self.settings = dataclasses.replace(
            settings,
            task=None if settings.loss else settings.task or self.record.get("task"),
            ignore_column=[*settings.ignore_column, *ignored],
            literal_labels=settings.literal_labels or bool(self.record.get("literal_labels")),
        )

    def task(self, name: str | None) -> Task:
        return task_class(name)(self.model, self.path, dataclasses.replace(self.settings, task=name))

    def passes(self, task: Task, start: Network | None = None) -> Passes:
        return Passes(open_runtime(self.settings)[0], Network(self.model), task, self.settings, start=start)
