"""Writes the trained model: for ONNX runtimes, and for transformers or peft if it came from there."""

from __future__ import annotations

import fnmatch
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors

from ferrule.graph import Array
from ferrule_ep_training.job import Job
from ferrule_ep_training.models.config import MODEL_FILE
from ferrule_ep_training.models.editing import load_proto, save_proto, switch_off_dropout
from ferrule_ep_training.models.huggingface import CACHED_FILE, DECODER_FILE, ENCODER_FILE, UNUSED_FILE
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.models.sources import SIDE_FILES
from ferrule_ep_training.places import Place
from ferrule_ep_training.tasks import TASKS, task_class
from ferrule_ep_training.tensor_files import Tensor, write_tensors

_GRAPH_FILES = (MODEL_FILE, ENCODER_FILE, DECODER_FILE)
_METADATA = {"format": "pt"}
MOST_FILE_BYTES = 5 * 10**9  # Of safetensors. A larger model is sharded, as transformers expects.


def result_files(folder: Place, *others: str) -> list[str]:
    """Those that are there of all that a result may hold, whatever its task. The model comes first."""
    patterns = [
        *(f"{name}{suffix}" for name in _GRAPH_FILES for suffix in ("", ".data")),
        *SIDE_FILES,
        *(name for task in TASKS for name in task_class(task).side_files),
        "model.safetensors",
        "model.safetensors.index.json",
        "model-?????-of-?????.safetensors",
        "adapter_model.safetensors",
        "adapter_config.json",
        *others,
    ]
    present = [*folder.files(is_deep=False), *(name for name in patterns if "/" in name and (folder / name).is_file())]
    return list(dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(present, pattern)))


def write_result(job: Job, network: Network, trained: Mapping[str, Array], folder: Path) -> None:
    """It holds one weight at a time."""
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
        tensors = _tensors(job.source.stored, network, trained)
        with safetensors.safe_open(job.folder / UNUSED_FILE, "np") as unused:
            for name in unused.keys():  # noqa: SIM118
                data = unused.get_tensor(name)
                tensors[name] = Tensor(data.dtype, data.shape, [data])
        _save_in_shards(tensors, folder)


def _write_graph(source: Path, target: Path, network: Network, trained: Mapping[str, Array]) -> None:
    proto = load_proto(source)
    switch_off_dropout(proto.graph)
    save_proto(proto, target, {*trained, *network.adapters}, lambda name: network.initializer(name, trained))


def _tensors(names: Iterable[str], network: Network, trained: Mapping[str, Array]) -> dict[str, Tensor]:
    def pieces(name: str) -> Iterator[Array]:
        yield network.initializer(name, trained)

    known = network.model.initializers | network.parameters
    return {name: Tensor(np.dtype(known[name].dtype.numpy), known[name].shape, pieces(name)) for name in names}


def _save(tensors: Mapping[str, Tensor], path: Path) -> None:
    with path.open("wb") as file:
        write_tensors(file, tensors, _METADATA)


def _save_in_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = MOST_FILE_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    if len(shards) == 1:
        _save(tensors, folder / "model.safetensors")
        return
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        _save(shard, folder / file)
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_adapter(job: Job, network: Network, trained: Mapping[str, Array], folder: Path) -> None:
    settings = job.settings
    tensors = _tensors((*trained, *job.source.head), network, trained)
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
