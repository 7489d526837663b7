"""Checks the value of one cell. Each check raises a ValueError that completes "the column ..."."""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_WEIGHT_NAMES = ("train", "loss_mask", "loss_weight")  # Other trainers' words for whether to learn a turn.
_VERDICTS = {"1": True, "yes": True, "0": False, "no": False, "-1": False}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d{3})")  # 1,234 could be either.
_LARGEST_NUMBER = 1e15  # Its square is still a float32.
_LONGEST_LITERAL = 1 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")


class ClassName(str):
    """A label from a data set that lists its classes."""

    order: tuple[str, ...]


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
    if isinstance(value, ClassName):
        return value
    if is_list(value):
        raise ValueError("is a list, but a row must have one class (for several, give --task multi-label)")
    value = value.item() if isinstance(value, np.generic) else value
    name = str(value).lower() if isinstance(value, bool) else text(value).strip()
    return name.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", name) else name


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | set | np.ndarray)


def structured(value: Any) -> Any:
    """A table holds a list or an object as text, written as in JSON or as Python or NumPy print it."""
    if is_list(value):
        return value.tolist() if isinstance(value, np.ndarray) else list(value)
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}", "()"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    # NumPy prints no commas, and Python would join neighbouring strings into one.
    spaced = re.fullmatch(r"""\[\s*(?:(?:'[^']*'|"[^"]*"|-?\d+\.?\d*)(?:\s+|(?=]))){2,}]""", value.strip())
    literal = "[" + ",".join(re.findall(r"""'[^']*'|"[^"]*"|[-.\d]+""", value)) + "]" if spaced else value.strip()
    try:
        found = ast.literal_eval(literal) if len(literal) < _LONGEST_LITERAL else value
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
    return list(found) if is_list(found) else found if isinstance(found, dict) else value


def number(value: Any) -> float:
    value = value.item() if isinstance(value, np.generic) else value
    written = text(value).strip().replace("\u2212", "-")
    if _DECIMAL_COMMA.fullmatch(written):
        written = written.replace(",", ".")
    if not _NUMBER.fullmatch(written):
        raise ValueError(f"is {written[:40]!r}, but must be a plain number such as 1234.5, with no unit or grouping")
    if abs(float(written)) > _LARGEST_NUMBER:
        raise ValueError(f"is {written[:40]}, which is over {_LARGEST_NUMBER:g}. Scale the column down")
    return float(written)


def passes(check: Callable[[Any], Any], value: Any) -> bool:
    try:
        check(value)
    except ValueError:
        return False
    return True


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
        data = structured(value)
        data = json.loads(data) if isinstance(data, str) else data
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


def turns(value: Any) -> list[dict[str, Any]]:
    """Every field of a message is kept, since the chat template may read it."""
    if not (found := [_message(turn) for turn in objects(value)]):
        raise ValueError("is empty")
    return found


def text_or_turns(value: Any) -> str | list[dict[str, Any]]:
    """TRL's layouts give a prompt or an answer either way."""
    found = structured(value)
    is_turns = isinstance(found, list) and found and all(isinstance(turn, Mapping) for turn in found)
    if is_turns and (not isinstance(value, str) or all("role" in turn and "content" in turn for turn in found)):
        return turns(found)
    return text(value)


def messages(value: Any) -> list[dict[str, Any]]:
    found = turns(value)
    if not any(turn["role"] == "assistant" for turn in found[1:]):
        roles = sorted({turn["role"][:40] for turn in found})
        raise ValueError(f"has no answer by the assistant to learn, only the roles {roles[:5]}")
    return found


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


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
    if isinstance(content, list) and content and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if content != "" and not (role == "tool" and isinstance(content, dict | list)):
        try:
            content = text(content)
        except ValueError as error:
            raise ValueError(f"has a content that {error}") from None
    return {"role": role, "content": content, **fields}
