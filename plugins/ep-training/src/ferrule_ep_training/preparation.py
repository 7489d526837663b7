"""Makes a job of a model, data and settings: checks and tokenizes the data, and chooses the defaults."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model, read_model
from ferrule.generation.text import TextFiles
from ferrule_ep_training.data.encoding import TextEncoder, encode_tensors
from ferrule_ep_training.data.examples import ExampleWriter
from ferrule_ep_training.data.rows import read_rows, records
from ferrule_ep_training.job import Job
from ferrule_ep_training.models import sources
from ferrule_ep_training.models.config import class_names, pad_token, token_limit
from ferrule_ep_training.models.sources import MODEL_FILE
from ferrule_ep_training.settings import Settings

MAX_LABELS = 100_000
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
    path, parts = sources.find_onnx(origin), [part for part in (data, eval_data) if part is not None]
    folder.mkdir(parents=True)
    if settings.loss is not None:
        if path is None:
            raise InvalidArgument("a model with its own loss must be an ONNX file")
        source = sources.from_onnx(path, folder, None, settings.seed, is_text=False)
        model, config, shapes, ends = read_model(folder / MODEL_FILE), {}, dict[str, Any](), [0]
        with ExampleWriter(folder / "examples") as writer:
            for part in parts:
                encode_tensors(records(part, settings), model, writer, shapes)
                ends.append(writer.count)
            digest = writer.finish()
    else:
        spools = [folder / f"rows-{n}.jsonl" for n in range(len(parts))]
        labels = _spool(parts[0], spools[0], settings)
        settings = dataclasses.replace(settings, task="causal-lm" if labels is None else "classification")
        for part, spool in zip(parts[1:], spools[1:], strict=True):
            _spool(part, spool, settings, needs_two=False)
        if path is None:
            say(f"Exporting {origin} to ONNX")
            source = sources.from_hugging_face(origin, folder, labels, settings.seed)
        else:
            source = sources.from_onnx(path, folder, labels, settings.seed, is_text=True)
        model, files = read_model(folder / MODEL_FILE), TextFiles(folder / MODEL_FILE)
        if labels is None:
            sources.require_causal(model, files)
        config, settings = (
            files.settings,
            dataclasses.replace(settings, max_length=max_length(files, settings.max_length)),
        )
        ends, digest = _tokenize(spools, files, folder, settings)
    if any(start == end for start, end in zip(ends, ends[1:], strict=False)):  # noqa: RUF007
        raise InvalidArgument(f"the {'evaluation ' * (ends[1] > 0)}data makes no example")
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


def _spool(data: Any, path: Path, settings: Settings, *, needs_two: bool = True) -> list[str] | None:
    """Keep the checked rows, since the data may be readable only once. Returns the labels, if there are any."""
    counts = Counter[str]()
    with path.open("w") as file:
        for row in read_rows(data, settings):
            file.write(json.dumps(row) + "\n")
            counts.update([row["label"]] if "label" in row else ())
            if len(counts) > MAX_LABELS:
                raise InvalidArgument(
                    f"{row['place']} brings the labels to over {MAX_LABELS}. Is that the right column?"
                )
    if not counts or not needs_two:
        return None
    if len(counts) == 1:
        raise InvalidArgument(f"every row has the label {min(counts)!r}, but there must be two classes or more")
    if len(counts) > max(counts.total() / 2, 20):
        warnings.warn(f"{counts.total()} rows have {len(counts)} labels. Is that the right column?", stacklevel=2)
    spellings = Counter(label.casefold() for label in counts)
    if alike := [label for label in counts if spellings[label.casefold()] > 1]:
        warnings.warn(f"labels that differ only in case are different classes: {sorted(alike)[:6]}", stacklevel=2)
    is_numbers = all(label.removeprefix("-").isdecimal() and len(label) < 20 for label in counts)
    return sorted(counts, key=int) if is_numbers else sorted(counts)


def _spooled(path: Path) -> Iterator[dict[str, Any]]:
    with path.open() as file:
        yield from map(json.loads, file)
    path.unlink()


def max_length(files: TextFiles, asked: int | None) -> int:
    limit = token_limit(files)
    if asked is not None and limit is not None and asked > limit:
        raise InvalidArgument(f"max_length is {asked}, but the model reads at most {limit} tokens")
    return asked or min(limit or 512, 512)


def _tokenize(spools: list[Path], files: TextFiles, folder: Path, settings: Settings) -> tuple[list[int], str]:
    assert settings.max_length is not None
    labels, ends = class_names(files.settings) if settings.task == "classification" else None, [0]
    with ExampleWriter(folder / "examples", pad_token(files.settings)) as writer:
        encoder = TextEncoder(files, writer, settings.max_length, skips_bad_rows=settings.skip_bad_rows)
        for spool in spools:
            encoder.encode(_spooled(spool), labels)
            ends.append(writer.count)
        return ends, writer.finish()


def _fingerprint(model: Model) -> str:
    digest = hashlib.sha256(" ".join(node.op for node in model.graph.nodes).encode())
    for name, constant in sorted(model.initializers.items()):
        digest.update(f"{name}{constant.type}".encode())
        if constant.dtype.is_float:
            digest.update(np.ascontiguousarray(constant.read()).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _with_defaults(job: Job, model: Model) -> Settings:
    settings = job.settings
    batch_size = settings.batch_size or (8 if settings.task == "causal-lm" else 32)
    per_epoch = -(-len(job.split()[0]) // batch_size)
    epochs = 3 if settings.task == "causal-lm" else min(max(5, -(-_FEWEST_STEPS // per_epoch)), 50)
    rate = settings.learning_rate
    if rate is None and settings.optimizer == "sgd":
        rate = 0.01
    elif rate is None and (settings.lora or settings.loss):
        rate = 1e-3 if settings.loss or settings.task == "classification" else 5e-4
    elif rate is None:  # Wider models want smaller steps: 3e-4 at a width of 384, and 7.5e-5 at 768.
        tables = [shape for name in job.source.weights if len(shape := model.initializers[name].shape) == 2]
        width = min(max(tables, key=math.prod, default=(1,)))
        rate = min(max(3e-4 * (384 / width) ** 2, 1e-5), 1e-3)
    steps = settings.steps or (settings.epochs or epochs) * per_epoch
    return dataclasses.replace(
        settings, batch_size=batch_size, learning_rate=rate, steps=steps, epochs=None,
        eval_steps=settings.eval_steps or per_epoch,
    )  # fmt: skip
