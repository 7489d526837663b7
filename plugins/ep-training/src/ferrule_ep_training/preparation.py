"""Makes a job of a model, data and settings: checks and tokenizes the data, and chooses the defaults."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model, read_model
from ferrule.generation.text import TextFiles
from ferrule_ep_training.data.encoding import TextEncoder
from ferrule_ep_training.data.examples import ExampleWriter
from ferrule_ep_training.data.labels import LabelCounts
from ferrule_ep_training.data.rows import read_rows
from ferrule_ep_training.data.tensors import TensorEncoder
from ferrule_ep_training.job import Job
from ferrule_ep_training.models import sources
from ferrule_ep_training.models.config import USUAL_LENGTH, class_names, pad_token, record_pairs, token_limit
from ferrule_ep_training.models.sources import MODEL_FILE
from ferrule_ep_training.settings import Settings

_BATCH_SIZE = 32
_LANGUAGE_BATCH_SIZE = 8  # Its examples are long.
_EPOCHS = 5
_LANGUAGE_EPOCHS = 3
_MOST_EPOCHS = 50
_SGD_RATE = 0.01
_OWN_LOSS_RATE = 1e-3
_LORA_RATES = {"classification": 1e-3, "causal-lm": 5e-4}
# Wider models want smaller steps, so the rate falls with the square of the width from this point.
_REFERENCE_WIDTH = 384
_REFERENCE_RATE = 3e-4
_LOWEST_RATE = 1e-5
_HIGHEST_RATE = 1e-3
_FEWEST_STEPS = 300  # A new head needs about this many, however little data there is.


def prepare(
    origin: str,
    data: Any,
    eval_data: Any,
    folder: Path,
    settings: Settings,
    say: Callable[[str], None] = lambda _: None,
) -> Job:
    """The data is checked before the model is exported, since that takes longer."""
    path = sources.find_onnx(origin)
    parts = [part for part in (data, eval_data) if part is not None]
    folder.mkdir(parents=True)
    if settings.loss is not None:
        if path is None:
            raise InvalidArgument("a model with its own loss must be an ONNX file")
        source = sources.from_onnx(path, folder, None, settings.seed, is_text=False)
        model = read_model(folder / MODEL_FILE)
        config: dict[str, Any] = {}
        ends = [0]
        with ExampleWriter(folder / "examples") as writer:
            encoder = TensorEncoder(model, writer, settings)
            for part in parts:
                encoder.encode(part, say)
                ends.append(writer.count)
            digest = writer.finish()
    else:
        spools = [folder / f"rows-{n}.jsonl" for n in range(len(parts))]
        first, labels = _spool(parts[0], spools[0], settings, say, like=None)
        has_pairs = "text_pair" in first
        settings = dataclasses.replace(settings, task="causal-lm" if labels is None else "classification")
        for part, spool in zip(parts[1:], spools[1:], strict=True):
            _spool(part, spool, settings, say, like=first)
        if path is None:
            say(f"Exporting {origin} to ONNX")
            source = sources.from_hugging_face(origin, folder, labels, settings.seed, has_pairs)
        else:
            source = sources.from_onnx(path, folder, labels, settings.seed, is_text=True)
        if labels is not None:
            record_pairs(folder / "config.json", has_pairs)
        model = read_model(folder / MODEL_FILE)
        files = TextFiles(folder / MODEL_FILE)
        if labels is None:
            sources.require_causal(model, files)
        config = files.settings
        settings = dataclasses.replace(settings, max_length=max_length(files, settings.max_length))
        ends, digest = _tokenize(spools, files, folder, settings)
    if any(start == end for start, end in itertools.pairwise(ends)):
        raise InvalidArgument(f"the {'evaluation data' if ends[1] else 'data'} makes no example")
    names = json.dumps(config.get("id2label") if settings.task == "classification" else None)
    fingerprints = {"model": _fingerprint(model), "data": hashlib.sha256(f"{digest}{ends}{names}".encode()).hexdigest()}
    job = Job(folder, origin, source, settings, config, (ends[1], ends[-1] - ends[1]), fingerprints)
    if settings.dropout and not any(node.op == "Dropout" for node in model.graph.nodes):
        warnings.warn(
            "the model was exported without Dropout nodes, so the dropout setting has no effect", stacklevel=2
        )
    if settings.keep_best and not len(job.split()[1]):
        raise InvalidArgument("keep_best needs something to evaluate on: give evaluation data, or a share to hold out")
    return dataclasses.replace(job, settings=_with_defaults(job, model))


def _spool(
    data: Any, path: Path, settings: Settings, say: Callable[[str], None], *, like: dict[str, Any] | None
) -> tuple[dict[str, Any], list[str] | None]:
    """Keep the checked rows, since the data may be readable only once. Returns the first, and the classes.

    Evaluation data must be `like` the first row of the training data, and has no classes of its own.
    """
    first = like
    counts = LabelCounts()
    with path.open("w") as file:
        for row in read_rows(data, settings, say):
            first = first or row
            if _task_of(row) != _task_of(first):
                raise InvalidArgument(
                    f"{row['place']} has {_task_of(row)}, but {first['place']} has {_task_of(first)}. "
                    "All files must be for one task: give them the same columns, or use --ignore-column."
                )
            file.write(json.dumps(row) + "\n")
            if "label" in row:
                counts.add(row["label"], row["place"])
    assert first is not None
    return first, counts.classes(is_literal=settings.literal_labels) if like is None and "label" in first else None


def _task_of(row: dict[str, Any]) -> str:
    if "label" not in row:
        return "text to continue"
    return "a pair of texts to classify" if "text_pair" in row else "one text to classify"


def _spooled(path: Path) -> Iterator[dict[str, Any]]:
    with path.open() as file:
        yield from map(json.loads, file)
    path.unlink()


def max_length(files: TextFiles, asked: int | None) -> int:
    limit = token_limit(files)
    if asked is not None and limit is not None and asked > limit:
        raise InvalidArgument(f"max_length is {asked}, but the model reads at most {limit} tokens")
    return asked or min(limit or USUAL_LENGTH, USUAL_LENGTH)


def _tokenize(spools: list[Path], files: TextFiles, folder: Path, settings: Settings) -> tuple[list[int], str]:
    labels = class_names(files.settings) if settings.task == "classification" else None
    ends = [0]
    with ExampleWriter(folder / "examples", pad_token(files.settings)) as writer:
        for spool in spools:
            TextEncoder(files, writer, settings).encode(_spooled(spool), labels)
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
    settings = job.settings
    if settings.optimizer == "sgd":
        return _SGD_RATE
    if settings.task is None:
        return _OWN_LOSS_RATE
    if settings.lora:
        return _LORA_RATES[settings.task]
    tables = [shape for name in job.source.weights if len(shape := model.initializers[name].shape) == 2]
    width = min(max(tables, key=math.prod, default=(1,)))
    return min(max(_REFERENCE_RATE * (_REFERENCE_WIDTH / width) ** 2, _LOWEST_RATE), _HIGHEST_RATE)


def _with_defaults(job: Job, model: Model) -> Settings:
    settings = job.settings
    is_language = settings.task == "causal-lm"
    batch_size = settings.batch_size or (_LANGUAGE_BATCH_SIZE if is_language else _BATCH_SIZE)
    per_epoch = math.ceil(len(job.split()[0]) / batch_size)
    epochs = _LANGUAGE_EPOCHS if is_language else min(max(_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch)), _MOST_EPOCHS)
    rate = _default_rate(job, model) if settings.learning_rate is None else settings.learning_rate
    steps = settings.steps or (settings.epochs or epochs) * per_epoch
    return dataclasses.replace(
        settings,
        batch_size=batch_size,
        learning_rate=rate,
        steps=steps,
        epochs=None,
        eval_steps=settings.eval_steps or per_epoch,
    )
