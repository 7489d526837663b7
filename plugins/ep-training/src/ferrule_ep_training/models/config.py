"""What a model's config.json says."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument

MODEL_FILE = "model.onnx"
USUAL_LENGTH = 512  # Tokens that most text models can read.
PAIRS_KEY = "classifies_text_pairs"
RECORD_KEY = "ferrule_training"  # What the model was trained for, and on which columns.
RECORD_VERSION = 1
_SHIFTED_POSITIONS = ("roberta", "camembert", "mpnet")


def beside(model: Path, name: str) -> Path | None:
    """In the model's folder, or one up if that has no settings or tokenizer: hubs keep the model in `onnx/`."""
    folder = model.absolute().parent
    is_whole = any((folder / own).is_file() for own in ("tokenizer.json", "preprocessor_config.json"))
    return next((home / name for home in (folder, folder.parent)[: 2 - is_whole] if (home / name).is_file()), None)


def read_json(path: Path | None) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path and path.is_file() else {}
    except ValueError as error:
        raise InvalidArgument(f"'{path}' is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise InvalidArgument(f"'{path}' must hold a JSON object")
    return found


def read_config(model: Path) -> dict[str, Any]:
    runtime, config, generation = (
        read_json(beside(model, name)) for name in ("genai_config.json", "config.json", "generation_config.json")
    )
    return runtime.get("model", {}) | config | generation


def read_record(config: dict[str, Any]) -> dict[str, Any]:
    record = config.get(RECORD_KEY, {})
    if record and (not isinstance(record, dict) or record.get("version") != RECORD_VERSION):
        raise InvalidArgument(
            f"{RECORD_KEY!r} in config.json is not of version {RECORD_VERSION}. Use the release that wrote it."
        )
    return record


def class_names(config: dict[str, Any]) -> list[str]:
    try:
        return [str(config["id2label"][str(n)]) for n in range(len(config["id2label"]))]
    except (KeyError, TypeError):
        raise InvalidArgument("the model has no config.json that names its classes in id2label") from None


def is_encoder(config: Mapping[str, Any]) -> bool:
    """Whether the model is known to be BERT or one of its kin."""
    return bool(re.search("bert|mpnet|electra", str(config.get("model_type")))) and not config.get("is_decoder")


def pad_token(config: dict[str, Any]) -> int:
    token = config.get("pad_token_id")
    return token if isinstance(token, int) and token >= 0 else 0


def token_limit(config: dict[str, Any]) -> int | None:
    """RoBERTa and its kin count positions from the one after the padding token's."""
    lengths = (config.get(name) for name in ("context_length", "max_position_embeddings", "n_positions"))
    limit = next((length for length in lengths if isinstance(length, int)), None)
    is_shifted = str(config.get("model_type")).endswith(_SHIFTED_POSITIONS)
    return limit - pad_token(config) - 1 if limit and is_shifted else limit
