"""What a text model's config.json says."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ferrule.generation.text import TextFiles

USUAL_LENGTH = 512  # Tokens that most text models can read.
PAIRS_KEY = "classifies_text_pairs"
_SHIFTED_POSITIONS = ("roberta", "camembert", "mpnet")


def class_names(config: dict[str, Any]) -> list[str]:
    return [str(config["id2label"][str(n)]) for n in range(len(config["id2label"]))]


def record_pairs(path: Path, has_pairs: bool) -> None:
    """So that `ferrule classify` knows what the model takes."""
    config = json.loads(path.read_bytes())
    if config.get(PAIRS_KEY, False) != has_pairs:
        path.write_text(json.dumps(config | {PAIRS_KEY: has_pairs}, indent=2))


def pad_token(config: dict[str, Any]) -> int:
    token = config.get("pad_token_id")
    return token if isinstance(token, int) and token >= 0 else 0


def token_limit(files: TextFiles) -> int | None:
    """RoBERTa and its kin count positions from the one after the padding token's."""
    limit = files.context_length
    is_shifted = str(files.settings.get("model_type")).endswith(_SHIFTED_POSITIONS)
    return limit - pad_token(files.settings) - 1 if limit and is_shifted else limit
