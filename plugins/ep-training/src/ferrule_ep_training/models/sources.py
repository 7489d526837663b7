"""Puts the model to train, and the files that go with it, into a job's folder."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule.formats import Model, read_model
from ferrule.generation.text import TextFiles
from ferrule.graph import Array
from ferrule.runtime import Runtime
from ferrule_ep_training.models import huggingface
from ferrule_ep_training.models.editing import load_proto, save_proto
from ferrule_ep_training.models.heads import add_head, output_layer
from ferrule_ep_training.models.weights import find_weights
from ferrule_ep_training.tasks import TextInputs, logits_name

MODEL_FILE = "model.onnx"
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "genai_config.json",
)


@dataclass(frozen=True)
class SourceWeights:
    weights: list[str]
    head: list[str]  # New weights, and those of a classifier's last layers.
    stored: list[str] | None = None  # For a Hugging Face model, the initializers that its safetensors file holds.


def find_onnx(model: str) -> Path | None:
    """None for a Hugging Face name or folder. A folder that is both counts as that, if PyTorch is installed."""
    path = Path(model)
    if path.is_file():
        return path
    has_torch = all(importlib.util.find_spec(name) for name in ("torch", "transformers", "onnxscript"))
    is_pretrained = any(path.glob("model*.safetensors*")) and (path / "config.json").exists()
    if path.is_dir() and not (is_pretrained and has_torch):
        files = [p for p in (path / MODEL_FILE, path / "onnx" / MODEL_FILE) if p.exists()] or list(path.glob("*.onnx"))[
            :2
        ]
        if files and (len(files) == 1 or files[0].name == MODEL_FILE == files[1].name):
            return files[0]
        if not is_pretrained:
            raise NoSuchFile(f"'{path}' holds no model.onnx and no model.safetensors. Name the model's file.")
    if not path.is_dir() and (path.suffix == ".onnx" or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model)):
        raise NoSuchFile(f"there is no file or folder '{model}'")
    if not has_torch:
        raise InvalidArgument(
            f"'{model}' is no ONNX file, and a Hugging Face model needs PyTorch. In Ferrule's repository, run: "
            "pip install ./core ./plugins/ep-cpu './plugins/ep-training[torch]'"
        )
    return None


def from_hugging_face(model: str, folder: Path, labels: list[str] | None, seed: int, has_pairs: bool) -> SourceWeights:
    request = json.dumps({"source": model, "folder": str(folder), "labels": labels, "seed": seed, "pairs": has_pairs})
    run = subprocess.run(
        [sys.executable, "-P", huggingface.__file__],
        input=request,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    if run.returncode:
        report = folder / "error.txt"
        cause = (
            report.read_text() if report.exists() else f"it ended with status {run.returncode}. {run.stderr[-2000:]}"
        )
        raise InvalidArgument(f"cannot export '{model}': {cause[:3000]}")
    return SourceWeights(**json.loads((folder / huggingface.WEIGHTS_FILE).read_text()))


def from_onnx(path: Path, folder: Path, labels: list[str] | None, seed: int, *, is_text: bool) -> SourceWeights:
    model = read_model(path)
    model.require_known_operators()
    proto = load_proto(path)
    head: list[str] = []
    if is_text:
        files = TextFiles(path)
        for name in TEXT_FILES:
            if (found := files.find(name)) is not None:
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(found, folder / name)
        if labels is not None:
            head = _fit_head(model, proto, files, labels, folder, np.random.default_rng(seed))
    save_proto(proto, folder / MODEL_FILE, (), lambda name: model.values[name].read({}))
    return SourceWeights(find_weights(read_model(folder / MODEL_FILE)), head)


def _probe(model: Model, files: TextFiles, output: str, tokens: Array) -> Array:
    inputs = TextInputs(model, files.settings)
    feed = inputs.feed(tokens, np.ones_like(tokens)) | {name: x.read() for name, x in inputs.constants.items()}
    graph = model.extract([output], types=inputs.types)
    for node in graph.nodes:
        if node.op == "Dropout":
            del node.inputs[1:]
    return Runtime().compile(graph)([feed[value.name] for value in graph.inputs])[0]


def _fit_head(
    model: Model, proto: Any, files: TextFiles, labels: list[str], folder: Path, rng: np.random.Generator
) -> list[str]:
    """Keep a head that knows these labels, and otherwise make one. config.json gets the order of the classes."""
    config = json.loads(path.read_bytes()) if (path := folder / "config.json").exists() else {}
    output = logits_name(model)
    tokens = np.ones((2, 3), np.int64)
    shape = _probe(model, files, output, tokens).shape
    layer = output_layer(model, output)
    names = config["id2label"] if isinstance(config.get("id2label"), dict) else {}
    known = [str(names.get(str(n), n)) for n in range(shape[-1])]
    gives_scores = layer is not None and not model.value(output).made_by("Softmax")
    if layer is not None and gives_scores and len(shape) == 2 and set(labels) <= set(known):
        labels = known
        head = layer[1]
    else:
        if layer is not None:
            output = layer[0].operands[0].name
            shape = _probe(model, files, output, tokens).shape
        if shape[:-1] not in ((2,), (2, 3)):
            raise InvalidArgument(
                f"'{output}' is neither [batch, width] nor [batch, length, width], so it takes no head"
            )
        head = add_head(proto, output, shape, len(labels), rng)
        config.pop("architectures", None)
    config |= {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    path.write_text(json.dumps(config, indent=2))
    return head


def require_causal(model: Model, files: TextFiles) -> None:
    """A model that sees the next token would learn to copy it, and show a fine loss."""
    scores = _probe(model, files, logits_name(model), np.array([[1, 2, 3], [1, 2, 4]]))
    if scores.ndim != 3 or not np.allclose(scores[0, :2], scores[1, :2], rtol=1e-4, atol=1e-5):
        raise InvalidArgument(
            "the data is text to continue, but the model is not a causal language model. "
            "Use one such as GPT-2 or Llama, or give --label-column to classify."
        )
    if scores.shape[-1] < files.tokenizer.get_vocab_size(with_added_tokens=False):
        raise InvalidArgument(f"the model's output has the width {scores.shape[-1]}, not a score for each token")
