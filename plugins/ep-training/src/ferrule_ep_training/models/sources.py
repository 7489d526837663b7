"""Puts the model to train, and the files that go with it, into a job's folder."""

from __future__ import annotations

import importlib.util
import json
import re
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule.formats import read_model
from ferrule_ep_training.models import exports, huggingface
from ferrule_ep_training.models.config import MODEL_FILE, beside, read_config, read_json
from ferrule_ep_training.models.draft import NEW_WEIGHT_SPREAD, Draft
from ferrule_ep_training.models.editing import load_proto, save_proto
from ferrule_ep_training.models.weights import find_weights

SIDE_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
    "additional_chat_templates/tool_use.jinja",
    "generation_config.json",
    "genai_config.json",
    "preprocessor_config.json",
)


@dataclass(frozen=True)
class SourceWeights:
    weights: list[str]
    head: list[str]  # New weights, and those of a classifier's last layers.
    stored: list[str] | None = None  # For a Hugging Face model, the initializers that its safetensors file holds.
    new_layer: list[str] = field(default_factory=list)  # Those of a new output layer.


def find_onnx(model: str) -> Path | None:
    """None for a Hugging Face name or folder. A folder that is both counts as that, if PyTorch is installed."""
    path = Path(model)
    if path.is_file():
        return path
    has_torch = all(importlib.util.find_spec(name) for name in ("torch", "transformers", "onnxscript"))
    is_pretrained = any(path.glob("model*.safetensors*")) and (path / "config.json").exists()
    if path.is_dir() and not (is_pretrained and has_torch):
        usual = [file for file in (path / MODEL_FILE, path / "onnx" / MODEL_FILE) if file.exists()]
        if usual or len(others := list(path.glob("*.onnx"))) == 1:
            return (usual or others)[0]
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


class Source:
    """The model that the user named."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.lasting_name = str(Path(origin).resolve()) if Path(origin).exists() else origin
        self.onnx_path = find_onnx(origin)
        self._config_path = None if self.onnx_path else exports.config_path(origin)
        self.config = read_config(self.onnx_path) if self.onnx_path else read_json(self._config_path)

    def draft(
        self, folder: Path, request: dict[str, Any], seed: int, version: int, say: Callable[[str], None]
    ) -> Draft:
        """`request` says how to export a Hugging Face model. It is empty for a graph with its own loss."""
        exported = None
        if self._config_path is not None:
            exports.place_export({"source": self.origin, **request}, self._config_path, folder, say)
            exported = json.loads((folder / huggingface.WEIGHTS_FILE).read_text())
        path = self.onnx_path or folder / MODEL_FILE
        for name in SIDE_FILES if request and exported is None else ():
            if (found := beside(path, name)) is not None:
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(found, folder / name)
        model = read_model(path)
        model.require_known_operators()
        config = read_json(folder / "config.json")
        draft = Draft(path, folder, model, load_proto(path), config, np.random.default_rng(seed), exported, version)
        if exported is not None:
            draft.head = exported["head"]
            _draw_new_weights(draft, exported)
        return draft


def _draw_new_weights(draft: Draft, exported: dict[str, Any]) -> None:
    """One export serves every seed."""
    if "no_cache" in exported:
        warnings.warn(f"the result will have no key-value cache: {exported['no_cache'][:200]}", stacklevel=2)
    initializers = draft.model.initializers
    for name in exported["new"] if draft.version > 1 else ():
        if len(shape := initializers[name].shape) == 2:
            draft.replace(name, draft.rng.normal(0, NEW_WEIGHT_SPREAD, shape))
    if not set(exported["output_layer"]).isdisjoint(exported["new"]):
        draft.new_layer = exported["output_layer"]


def finish(draft: Draft) -> SourceWeights:
    """Write the model into the job's folder."""
    path = draft.folder / MODEL_FILE
    if draft.config:
        (draft.folder / "config.json").write_text(json.dumps(draft.config, indent=2))
    if draft.exported is None:
        save_proto(draft.proto, path, (), lambda name: draft.model.values[name].read({}), may_embed=False)
        return SourceWeights(find_weights(read_model(path)), draft.head, None, draft.new_layer)
    draft.model.close()
    path.unlink()
    path.write_bytes(draft.proto.SerializeToString())
    return SourceWeights(draft.exported["weights"], draft.head, draft.exported["stored"], draft.new_layer)
