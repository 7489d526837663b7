"""What a text model's config.json says."""

from __future__ import annotations

from typing import Any

from ferrule.generation.text import TextFiles

_SHIFTED_POSITIONS = ("roberta", "camembert", "mpnet")


def class_names(config: dict[str, Any]) -> list[str]:
    return [str(config["id2label"][str(n)]) for n in range(len(config["id2label"]))]


def pad_token(config: dict[str, Any]) -> int:
    token = config.get("pad_token_id")
    return token if isinstance(token, int) and token >= 0 else 0


def token_limit(files: TextFiles) -> int | None:
    """RoBERTa and its kin count positions from the one after the padding token's."""
    limit, is_shifted = files.context_length, str(files.settings.get("model_type")).endswith(_SHIFTED_POSITIONS)
    return limit - pad_token(files.settings) - 1 if limit and is_shifted else limit
