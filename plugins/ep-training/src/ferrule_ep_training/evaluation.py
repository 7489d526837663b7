"""Scores a fine-tuned model."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import FerruleError, InvalidArgument
from ferrule.formats import read_model
from ferrule_ep_training.data.examples import Examples
from ferrule_ep_training.data.folders import TESTING
from ferrule_ep_training.data.rows import RowReader
from ferrule_ep_training.data.tensors import TensorEncoder
from ferrule_ep_training.job import EXAMPLES_FILE, VERSION
from ferrule_ep_training.models.huggingface import CACHED_FILE
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.models.sources import Source
from ferrule_ep_training.preparation import write_examples
from ferrule_ep_training.progress import Progress
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Task
from ferrule_ep_training.trained import Trained


def evaluate(model: str | os.PathLike[str], data: Any, *, progress: bool = False, **settings: Any) -> dict[str, Any]:
    """Score the result in the folder `model` on `data`, which is given as to `Trainer`, as are `settings`.

    Returns each of the task's metrics, or None where the data does not define it, and the number of `examples`.
    Where the task has classes, `by_class` holds the precision, recall, F1 and support of each.
    """
    trained = Trained(model, Settings(**settings))
    say = Progress(is_shown=progress).say
    if trained.settings.loss is not None:
        task = trained.task(None)
        encoded = TensorEncoder(trained.model, trained.settings, task.notices).encode(data, TESTING, say)
    else:
        reader = RowReader(trained.settings, trained.config, say, known=trained.record.get("columns"))
        reader.kind = trained.record.get("kind") if reader.task == trained.record.get("task") else None
        rows = reader.read(data, TESTING)
        first = next(rows)
        task = trained.task(reader.task)
        encoded = task.encode(itertools.chain([first], rows))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_examples(Path(folder, EXAMPLES_FILE), [encoded], task)
        examples = Examples(Path(folder, EXAMPLES_FILE))
        passes = trained.passes(task, _start(trained, task, Path(folder), say) if task.compares_with_start else None)
        passes.shows_progress = progress
        report = task.evaluate(passes, examples, np.arange(len(examples)))
    scores = {name: report.scores[name] for name in task.metrics if name in report.scores}
    found: dict[str, Any] = {name: score if math.isfinite(score) else None for name, score in scores.items()}
    found["examples"] = int(examples.groups[-1]) + 1
    return found | ({"by_class": report.by_class} if report.by_class else {})


def _start(trained: Trained, task: Task, folder: Path, say: Callable[[str], None]) -> Network | None:
    """The model that training started from, if it can still be had."""
    try:
        if "start" not in trained.record:
            raise InvalidArgument("this model does not say which that was")
        model = Source(trained.record["start"]).draft(folder, task.head.request(), 0, VERSION, say).model
        with contextlib.suppress(FerruleError):
            model = read_model(folder / CACHED_FILE)
        if [found.name for found in model.inputs] != [found.name for found in trained.model.inputs]:
            raise InvalidArgument("it has other inputs now")
    except FerruleError as error:
        warnings.warn(f"metrics that compare with the model before training are left out: {error}", stacklevel=2)
        return None
    return Network(model)


def as_table(scores: dict[str, Any]) -> str:
    def shown(value: float | None) -> str:
        return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"

    lines = [f"{name:20}{shown(value)}" for name, value in scores.items() if name != "by_class"]
    by_class = {name if name.isprintable() else ascii(name): x for name, x in scores.get("by_class", {}).items()}
    if by_class:
        width = max(map(len, by_class))
        lines += ["", " " * width + "".join(f"{column:>11}" for column in next(iter(by_class.values())))]
        lines += [
            name.ljust(width) + "".join(f"{shown(x):>11}" for x in row.values()) for name, row in by_class.items()
        ]
    return "\n".join(lines)
