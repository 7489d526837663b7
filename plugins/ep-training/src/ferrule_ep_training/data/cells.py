"""Checks the value of one cell. Each check raises a ValueError that completes "the column ..."."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_WEIGHT_NAMES = ("train", "loss_mask", "loss_weight")  # Other trainers' words for whether to learn a turn.
_VERDICTS = {"1": True, "yes": True, "0": False, "no": False, "-1": False}
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_blank(value: Any) -> bool:
    """pandas fills a gap with NaN, or with its own NA."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"


def truth(value: Any) -> bool | None:
    """None unless the value is plainly true or false."""
    if not isinstance(value, str | bool | np.bool_):
        return None
    return {"true": True, "false": False}.get(str(value).strip().lower())


def text(value: Any) -> str:
    if is_blank(value):
        raise ValueError("is empty")
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"is a {type(value).__name__}, but must be text")
    if not value.isascii() and _SURROGATE.search(value):
        raise ValueError("holds half of a surrogate pair")
    return str(value)


def label(value: Any) -> str:
    """Spreadsheets and pandas turn the class 1 into 1.0."""
    if isinstance(value, list | tuple | set | np.ndarray):
        raise ValueError("is a list, but a row must have one class: training on several labels is not supported")
    value = value.item() if isinstance(value, np.generic) else value
    name = str(value).lower() if isinstance(value, bool) else text(value).strip()
    return name.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", name) else name


def verdict(value: Any) -> bool:
    """Whether an answer is accepted."""
    found = truth(value)
    if found is None:
        found = _VERDICTS.get(label(value).lower())
    if found is None:
        raise ValueError(f"is {str(value)[:40]!r}, but must be true or false, yes or no, or 1 or 0")
    return found


def _json_data(value: Any) -> Any:
    """A table holds a list as JSON text, and pandas holds it as an array."""
    try:
        data = json.loads(value) if isinstance(value, str) else value
        written = json.dumps(data, ensure_ascii=False, default=_as_json)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({error})") from None
    return json.loads(text(written))


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else list(value)


def objects(value: Any) -> list[dict[str, Any]]:
    items = _json_data(value)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("must be a list of objects")
    return items


def variables(value: Any) -> dict[str, Any]:
    found = _json_data(value)
    if not isinstance(found, dict):
        raise ValueError("must be an object")
    if reserved := found.keys() & {"self", "messages", "add_generation_prompt"}:
        raise ValueError(f"may not set {min(reserved)!r}")
    return found


def messages(value: Any) -> list[dict[str, Any]]:
    """Every field of a message is kept, since the chat template may read it."""
    turns = [_message(turn) for turn in objects(value)]
    if not any(turn["role"] == "assistant" for turn in turns[1:]):
        roles = sorted({turn["role"][:40] for turn in turns})
        raise ValueError(f"has no answer by the assistant to learn, only the roles {roles[:5]}")
    return turns


def _message(given: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in given.items() if value is not None}
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if not isinstance(role, str):
        raise ValueError("must be a list of objects, each with a role and a content")
    for name in _WEIGHT_NAMES:
        if name in fields and "weight" not in fields:
            fields["weight"] = fields.pop(name)
    if fields.get("weight", 1) not in (0, 1):
        raise ValueError(f"has a message with the weight {fields['weight']!r}, but only 0 and 1 are supported")
    role = role.strip().lower()
    role = _SPEAKERS.get(role, role)
    if content is None and fields.get("tool_calls"):
        return {"role": role, **fields}
    if content != "" and not (role == "tool" and isinstance(content, dict | list)):
        try:
            content = text(content)
        except ValueError as error:
            raise ValueError(f"has a content that {error}") from None
    return {"role": role, "content": content, **fields}
