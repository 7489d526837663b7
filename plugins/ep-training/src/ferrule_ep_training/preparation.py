"""Makes a job of a model, data and settings: checks and encodes the data, and chooses the defaults."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import math
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import FerruleError, InvalidArgument
from ferrule.formats import Model, read_model
from ferrule_ep_training.data.columns import listing
from ferrule_ep_training.data.examples import Example, ExampleWriter
from ferrule_ep_training.data.folders import TRAINING, VALIDATION
from ferrule_ep_training.data.forms import Row
from ferrule_ep_training.data.records import validation_beside
from ferrule_ep_training.data.rows import RowReader
from ferrule_ep_training.data.tensors import TensorEncoder
from ferrule_ep_training.job import EXAMPLES_FILE, VERSION, Job
from ferrule_ep_training.models import sources
from ferrule_ep_training.models.config import MODEL_FILE, PAIRS_KEY, RECORD_KEY, RECORD_VERSION
from ferrule_ep_training.models.draft import Targets
from ferrule_ep_training.places import fetched, with_urls
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.sizing import needs_gpu
from ferrule_ep_training.step.passes import LARGE_MODEL
from ferrule_ep_training.tasks import TASKS, task_class
from ferrule_ep_training.tasks.base import Task

_MOST_EPOCHS = 50
_LARGE_MODEL_TOKENS = 512  # In a pass. More would take memory, and make a CPU no faster.
_SGD_RATE = 0.01
# Wider models want smaller steps, so the rate falls with the square of the width from this point.
_REFERENCE_WIDTH = 384
_REFERENCE_RATE = 3e-4
_LOWEST_RATE = 1e-5
_HIGHEST_RATE = 1e-3
_SPLITS = (TRAINING, (*VALIDATION, "test"))


def prepare(
    origin: str,
    data: Any,
    eval_data: Any,
    folder: Path,
    settings: Settings,
    say: Callable[[str], None] = lambda _: None,
    version: int = VERSION,
) -> Job:
    with tempfile.TemporaryDirectory(prefix="ferrule-") as copies:
        data = fetched(data, Path(copies, "data"))
        eval_data = fetched(eval_data, Path(copies, "eval"))
        try:
            return _prepare(origin, data, eval_data, folder, settings, lambda x: say(with_urls(x, copies)), version)
        except FerruleError as error:
            error.args = tuple(with_urls(x, copies) if isinstance(x, str) else x for x in error.args)
            raise


def _prepare(
    origin: str, data: Any, eval_data: Any, folder: Path, settings: Settings, say: Callable[[str], None], version: int
) -> Job:
    """The data is checked before the model is exported, since that takes longer."""
    source = sources.Source(origin)
    parts = [part for part in (data, validation_beside(data) if eval_data is None else eval_data) if part is not None]
    folder.mkdir(parents=True)
    if settings.loss is not None:
        if source.onnx_path is None:
            raise InvalidArgument("a model with its own loss must be an ONNX file")
        _require_fitting(settings)
        weights = sources.finish(source.draft(folder, {}, settings.seed, version, say))
        targets = Targets()
    else:
        reader = RowReader(settings, source.config, say, names_classes=version > 1)
        settings, targets, has_pairs = _read(reader, parts, folder, settings)
        weights = _adapt(source, folder, reader, targets, settings, version, say, has_pairs=has_pairs)
    model = read_model(folder / MODEL_FILE)
    task = task_class(settings.task)(model, folder / MODEL_FILE, settings)
    if settings.loss is not None:
        encoder = TensorEncoder(model, settings, task.notices)
        encoded = [encoder.encode(part, split, say) for part, split in zip(parts, _SPLITS, strict=False)]
    else:
        encoded = [task.encode(_spooled(folder, number)) for number in range(len(parts))]
    ends, digest = write_examples(folder / EXAMPLES_FILE, encoded, task)
    names = json.dumps(task.config.get("id2label") if targets.labels else None)
    fingerprints = {"model": _fingerprint(model), "data": hashlib.sha256(f"{digest}{ends}{names}".encode()).hexdigest()}
    settings = dataclasses.replace(settings, max_length=task.max_length or settings.max_length)
    job = Job(folder, source.lasting_name, weights, settings, (ends[1], ends[-1] - ends[1]), fingerprints, version)
    if settings.dropout and not any(node.op == "Dropout" for node in model.graph.nodes):
        warnings.warn(
            "the model was exported without Dropout nodes, so the dropout setting has no effect", stacklevel=2
        )
    if (settings._keeps_best or settings.eval_first) and not len(job.split()[1]):
        raise InvalidArgument(
            "keep_best, best_metric, patience and eval_first need something to evaluate on: "
            "give evaluation data, or a share to hold out"
        )
    return _with_defaults(job, model, task)


def _require_fitting(settings: Settings) -> None:
    """A setting that the task would not heed is a mistake."""
    kind = task_class(settings.task)
    usual = Settings()
    for name in dict.fromkeys(name for task in TASKS for name in task_class(task).own_settings):
        if name not in kind.own_settings and getattr(settings, name) != getattr(usual, name):
            owners = ", ".join(task for task in TASKS if name in task_class(task).own_settings)
            raise InvalidArgument(f"{name} is for {owners}, but the task is {settings.task or 'a loss of its own'}")
    if settings.best_metric not in (None, *kind.metrics):
        raise InvalidArgument(f"best_metric is {settings.best_metric!r}, but the task has {listing(kind.metrics)}")


def _read(reader: RowReader, parts: Sequence[Any], folder: Path, settings: Settings) -> tuple[Settings, Targets, bool]:
    """Keep the checked rows, since the data may be readable only once. Also says whether they are pairs."""
    rows = _spool(reader.read(parts[0]), folder, 0)
    first = next(rows)
    settings = dataclasses.replace(settings, task=reader.task)
    _require_fitting(settings)
    targets = task_class(settings.task).survey(itertools.chain([first], rows), settings)
    deque(rows, 0)
    for part in parts[1:]:
        deque(_spool(reader.read(part, _SPLITS[1]), folder, 1), 0)
    return settings, targets, "text_pair" in first


def _spool(rows: Iterable[Row], folder: Path, number: int) -> Iterator[Row]:
    with (folder / f"rows-{number}.jsonl").open("w") as file:
        for row in rows:
            file.write(json.dumps(row) + "\n")
            yield row


def _spooled(folder: Path, number: int) -> Iterator[Row]:
    with (path := folder / f"rows-{number}.jsonl").open() as file:
        yield from map(json.loads, file)
    path.unlink()


def _adapt(
    source: sources.Source,
    folder: Path,
    reader: RowReader,
    targets: Targets,
    settings: Settings,
    version: int,
    say: Callable[[str], None],
    *,
    has_pairs: bool,
) -> sources.SourceWeights:
    """Give the model the task's head, and the record from which `evaluate` and `predict` know it."""
    kind = task_class(settings.task)
    request = kind.head.request(has_pairs=has_pairs)
    if version == 1:
        request |= {"labels": targets.labels, "seed": settings.seed}
    draft = source.draft(folder, request, settings.seed, version, say)
    kind.adapt(draft, targets)
    record = {"version": RECORD_VERSION, "task": settings.task, "kind": reader.kind, "columns": reader.columns}
    for name in ("max_length", "ignore_column", "literal_labels", *kind.own_settings):
        if getattr(settings, name):
            record[name] = getattr(settings, name)
    if kind.compares_with_start:
        record["start"] = source.lasting_name
    draft.config[RECORD_KEY] = record | targets.facts
    if draft.config.get(PAIRS_KEY, False) != has_pairs:
        draft.config[PAIRS_KEY] = has_pairs
    return sources.finish(draft)


def write_examples(path: Path, parts: Sequence[Iterable[Example]], task: Task) -> tuple[list[int], str]:
    """Returns where each part ends, after a 0, and a hash of all."""
    ends = [0]
    with ExampleWriter(path) as writer:
        for examples in parts:
            for example in examples:
                writer.add(example)
            task.notices.report()
            if writer.count == ends[-1]:
                raise InvalidArgument(f"the {'evaluation data' if writer.count else 'data'} makes no example")
            ends.append(writer.count)
        return ends, writer.finish()


def _fingerprint(model: Model) -> str:
    digest = hashlib.sha256(" ".join(node.op for node in model.graph.nodes).encode())
    for name, constant in sorted(model.initializers.items()):
        digest.update(f"{name}{constant.type}".encode())
        if constant.dtype.is_float:
            digest.update(np.ascontiguousarray(constant.read()).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _default_rate(job: Job, model: Model) -> float:
    defaults = job.task_class.defaults
    if job.settings.optimizer == "sgd":
        return _SGD_RATE
    if job.settings.lora:
        return defaults.lora_rate
    initializers = model.initializers
    tables = [shape for name in job.source.weights if len(shape := initializers[name].shape) == 2]
    width = min(max(tables, key=math.prod, default=(1,)))
    usual = min(max(_REFERENCE_RATE * (_REFERENCE_WIDTH / width) ** 2, _LOWEST_RATE), _HIGHEST_RATE)
    return defaults.rate or usual * defaults.rate_factor


def _with_defaults(job: Job, model: Model, task: Task) -> Job:
    settings = job.settings
    defaults = task.defaults
    job = job.with_settings(batch_size=settings.batch_size or defaults.batch_size)
    per_epoch = job.order().steps_per_epoch
    epochs = min(max(defaults.epochs, math.ceil(defaults.fewest_steps / per_epoch)), _MOST_EPOCHS)
    rate = _default_rate(job, model) if settings.learning_rate is None else settings.learning_rate
    head_rate = settings.head_learning_rate
    if head_rate is not None and not (job.source.head and rate):
        raise InvalidArgument("head_learning_rate needs a model with a head, and a learning_rate above 0")
    if head_rate is None and job.source.new_layer and settings.optimizer != "sgd" and task.head_rate(rate) != rate > 0:
        head_rate = task.head_rate(rate)
    is_large = sum(constant.size for constant in model.initializers.values()) > LARGE_MODEL
    if is_large and settings.micro_batch_tokens == Settings.micro_batch_tokens and not needs_gpu(settings):
        job = job.with_settings(micro_batch_tokens=_LARGE_MODEL_TOKENS)
    return job.with_settings(
        learning_rate=rate,
        head_learning_rate=head_rate,
        dropout=defaults.dropout if settings.dropout is None else settings.dropout,
        steps=settings.steps or (settings.epochs or epochs) * per_epoch,
        epochs=None,
        eval_steps=settings.eval_steps or per_epoch,
    )
