"""Writes the trained model: for ONNX runtimes, and for transformers or peft if it came from there."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from ferrule.graph import Array
from ferrule_ep_training.job import Job
from ferrule_ep_training.models.config import MODEL_FILE
from ferrule_ep_training.models.editing import load_proto, save_proto, switch_off_dropout
from ferrule_ep_training.models.huggingface import CACHED_FILE, DECODER_FILE, ENCODER_FILE, UNUSED_FILE
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.models.sources import SIDE_FILES
from ferrule_ep_training.tasks import TASKS, task_class

_GRAPH_FILES = (MODEL_FILE, ENCODER_FILE, DECODER_FILE)


def result_files() -> list[str]:
    """All that a result may hold, whatever its task. The model comes first."""
    return [
        *(f"{name}{suffix}" for name in _GRAPH_FILES for suffix in ("", ".data")),
        *SIDE_FILES,
        *(name for task in TASKS for name in task_class(task).side_files),
        "model.safetensors",
        "adapter_model.safetensors",
        "adapter_config.json",
    ]


def write_result(job: Job, network: Network, trained: Mapping[str, Array], folder: Path) -> None:
    for name in (*SIDE_FILES, *job.task_class.side_files):
        if (job.folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(job.folder / name, folder / name)
    for name in _GRAPH_FILES:
        has_cache = name == MODEL_FILE and (job.folder / CACHED_FILE).exists()
        if (source := job.folder / (CACHED_FILE if has_cache else name)).exists():
            _write_graph(source, folder / name, network, trained)
    if job.source.stored is None:
        return
    if network.adapters and not (job.settings.merge or job.task_class.head.is_always_merged):
        _write_adapter(job, network, trained, folder)
    else:
        tensors = {name: network.initializer(name, trained) for name in job.source.stored}
        _save(tensors | safetensors.numpy.load_file(job.folder / UNUSED_FILE), folder / "model.safetensors")


def _write_graph(source: Path, target: Path, network: Network, trained: Mapping[str, Array]) -> None:
    proto = load_proto(source)
    switch_off_dropout(proto.graph)
    save_proto(proto, target, {*trained, *network.adapters}, lambda name: network.initializer(name, trained))


def _save(tensors: Mapping[str, Array], path: Path) -> None:
    safetensors.numpy.save_file({name: np.require(x, None, "C") for name, x in tensors.items()}, path, {"format": "pt"})
    shutil.copymode(path.with_name(MODEL_FILE), path)  # The library makes its files private.


def _write_adapter(job: Job, network: Network, trained: Mapping[str, Array], folder: Path) -> None:
    settings = job.settings
    tensors = {name: network.initializer(name, trained) for name in (*trained, *job.source.head)}
    _save({f"base_model.model.{name}": x for name, x in tensors.items()}, folder / "adapter_model.safetensors")
    # peft takes a module whole, and always takes the ones named `classifier` and `score`.
    modules = {name.rpartition(".")[0] for name in job.source.head}
    modules = {module.partition(".")[0] if module.startswith("classifier.") else module for module in modules}
    config = {
        "peft_type": "LORA",
        "task_type": job.task_class.head.peft_type,
        "base_model_name_or_path": job.origin,
        "r": settings.lora,
        "lora_alpha": 2 * settings.lora if settings.lora_alpha is None else settings.lora_alpha,
        "lora_dropout": 0.0,
        "target_modules": [name.removesuffix(".weight") for name in network.adapters],
        "modules_to_save": sorted(modules) or None,
        "fan_in_fan_out": not any(adapter.is_transposed for adapter in network.adapters.values()),
        "bias": "none",
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
