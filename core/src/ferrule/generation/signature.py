"""What each input of a decoder means, from its names, its graph and the model's settings."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Declaration, Model
from ferrule.graph import Node, Value

_ROLES = (
    "input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch", "num_logits_to_keep",
    "token_type_ids", "encoder_hidden_states", "encoder_attention_mask",
)  # fmt: skip
_SYNONYMS = {"decoder_input_ids": "input_ids", "logits_to_keep": "num_logits_to_keep"}
_PAST = re.compile(r"^past(_key_values)?")
_GROUPED = "com.microsoft.GroupQueryAttention"
_WINDOW_SLACK = 64  # Rows past a window, so that old tokens are dropped only once in so many steps.
_LENGTH_INPUTS = slice(5, 7)  # Of that operator.
_COUNTING = {
    "Add", "Cast", "Gather", "Greater", "GreaterOrEqual", "ReduceSum", "Reshape", "Shape", "Slice", "Squeeze", "Sub",
    "Unsqueeze",
}  # fmt: skip


class Kind(enum.Enum):
    IN_PLACE = "a buffer with room to spare, into which a step writes"
    WINDOW = "a buffer of a fixed size, from which a step drops old tokens"
    GROWING = "a tensor that a step makes longer"
    FIXED = "a state that a step replaces"
    SOURCE = "what the decoder takes from the encoder's text"


@dataclass(frozen=True)
class DecoderState:
    name: str
    present: str  # The output that follows it.
    kind: Kind
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # Of one sequence that holds nothing. Tokens lie along its axis 1.


class Signature:
    def __init__(self, model: Model, settings: Mapping[str, Any]) -> None:
        self._settings = {**settings, **settings.get("text_config", {}), **settings.get("decoder", {})}
        renamed = {name: role for role, name in self._settings.get("inputs", {}).items() if role in _ROLES}
        outputs = [found.name for found in model.outputs]
        self.inputs: dict[str, Declaration] = {}  # By role.
        self.states: list[DecoderState] = []
        for found in model.inputs:
            role = renamed.get(found.name) or _SYNONYMS.get(found.name, found.name)
            present = self._present(found.name)
            if role in _ROLES:
                self.inputs[role] = found
            elif present is not None and (present in outputs or _is_source(found.name)):
                self.states.append(self._state(found, present, model.values[found.name]))
            else:
                raise _undrivable(f"it has the input '{found.name}'")
        if "input_ids" not in self.inputs:
            raise _undrivable("it has no input 'input_ids'")
        logits = self._settings.get("outputs", {}).get("logits", "logits")
        self.logits = logits if logits in outputs else outputs[0]
        self.kinds = {state.kind for state in self.states}
        batch, length = self.inputs["input_ids"].shape or (None, None)
        self.takes_batches = batch != 1
        self.takes_one_token = length == 1
        self.is_ragged = self._is_ragged(model)
        self.short_context = self._short_context(model)

    def _is_ragged(self, model: Model) -> bool:
        """Whether the sequences of a batch may differ in length."""
        if "attention_mask" not in self.inputs:
            return False
        if any(node.op == _GROUPED for node in model.graph.nodes):
            return Kind.GROWING not in self.kinds and _only_counts(model.values[self.inputs["attention_mask"].name])
        return Kind.GROWING in self.kinds and "position_ids" in self.inputs and "cache_position" not in self.inputs

    def _present(self, name: str) -> str | None:
        for key, pattern in self._settings.get("inputs", {}).items():
            twin = self._settings.get("outputs", {}).get(key.replace("past", "present"))
            if not twin or "%d" not in str(pattern):
                continue
            if match := re.fullmatch(re.escape(pattern).replace("%d", r"(\d+)"), name):
                return twin.replace("%d", match[1])
        return _PAST.sub("present", name) if _PAST.match(name) else None

    def _state(self, found: Declaration, present: str, value: Value) -> DecoderState:
        dtype = numpy_type(found)
        shape = list(found.shape or ())[1:]
        if shape and all(isinstance(size, int) for size in shape) and not _is_source(found.name):
            return DecoderState(found.name, present, Kind.FIXED, dtype, tuple(shape))  # type: ignore[arg-type]
        readers = list(value.users)
        grouped = readers[0] if len(readers) == 1 and readers[0].op == _GROUPED else None
        heads, size = shape[::2] if len(shape) == 3 else (None, None)
        heads = heads if isinstance(heads, int) else self._number("num_key_value_heads", "num_attention_heads")
        size = size if isinstance(size, int) else self._head_size(grouped)
        if len(shape) != 3 or heads is None or size is None:
            raise InvalidArgument(
                f"the cache '{found.name}' has the shape {list(found.shape or ())}, but must be [batch, heads, length, "
                "size], with heads and size fixed in the model, or given as num_key_value_heads and head_dim in "
                "config.json"
            )
        kind = Kind.SOURCE if _is_source(found.name) else Kind.IN_PLACE if grouped else Kind.GROWING
        length = 0
        if grouped and grouped.attributes.get("sliding_window_cache"):
            kind = Kind.WINDOW
            length = grouped.attributes["local_window_size"] + _WINDOW_SLACK
        return DecoderState(found.name, present, kind, dtype, (heads, length, size))

    def _number(self, *names: str) -> int | None:
        return next((found for name in names if isinstance(found := self._settings.get(name), int)), None)

    def _head_size(self, grouped: Node | None) -> int | None:
        size = self._number("head_size", "head_dim")
        width = self._number("hidden_size")
        heads = self._number("num_attention_heads")
        size = size or (width // heads if width and heads else None)
        return size // 2 if size and grouped and grouped.attributes.get("kv_cache_bit_width") == 4 else size

    def _short_context(self, model: Model) -> int | None:
        """LongRoPE has another table for longer texts, so a cache that was made up to this length is void past it."""
        for node in model.graph.nodes:
            test = node.operands[0].made_by("Greater") if node.op == "If" else None
            if test is not None and any("cos" in value.name for value in node.outputs):
                limit = test.operands[1]
                constant = limit.constant or (limit.producer and limit.producer.attributes.get("value"))
                return int(constant.read().item()) if constant else None
        rope = self._settings.get("rope_scaling") or self._settings.get("rope_parameters") or {}
        if rope.get("rope_type", rope.get("type")) in ("longrope", "su"):
            return rope.get("original_max_position_embeddings") or self._number("original_max_position_embeddings")
        return None


def numpy_type(found: Declaration) -> np.dtype[Any]:
    dtype = getattr(found.type, "dtype", None)
    if dtype is None:
        raise _undrivable(f"its input '{found.name}' is no tensor of a known type")
    return dtype.numpy


def _is_source(name: str) -> bool:
    return "encoder" in name or "cross" in name


def _only_counts(mask: Value) -> bool:
    """Whether the mask only tells attention how long each sequence is."""
    seen: set[Node] = set()
    pending = [mask]
    while pending:
        value = pending.pop()
        for node in value.users:
            if node.op in _COUNTING:
                pending += () if node in seen else node.outputs
                seen.add(node)
            elif node.op != "If" and not (node.op == _GROUPED and value in node.inputs[_LENGTH_INPUTS]):
                return False
    return True


def _undrivable(problem: str) -> InvalidArgument:
    advice = " Export it with its embedding table in it." if "inputs_embeds" in problem else ""
    return InvalidArgument(
        f"this is not a language model that Ferrule can drive: {problem}. It takes {', '.join(_ROLES)}, and "
        f"past_key_values.* with a present.* output for each.{advice}"
    )
