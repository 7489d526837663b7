"""Feeds a decoder its tokens, and carries its key-value cache from step to step."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.graph import Array, DType
from ferrule.session.session import InferenceSession
from ferrule.session.values import OrtValue

_PAST = re.compile(r"^past(_key_values)?")
_KNOWN = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")


class Decoder:
    """With a `capacity`, past and present share buffers of that length, and a step copies none of the cache."""

    def __init__(self, session: InferenceSession, settings: Mapping[str, Any], capacity: int | None = None) -> None:
        self._session = session
        self._capacity = capacity
        self._seen: list[int] = []
        inputs = session.get_inputs()
        outputs = [found.name for found in session.get_outputs()]
        self._dtypes = {
            found.name: DType[found.type[7:-1].upper()].numpy for found in inputs if "tensor(" in found.type[:7]
        }
        self._present = {found.name: _PAST.sub("present", found.name) for found in inputs if _PAST.match(found.name)}
        unknown = [x.name for x in inputs if x.name not in _KNOWN and self._present.get(x.name) not in outputs]
        if unknown or "input_ids" not in self._dtypes:
            problem = f"it has the input '{unknown[0]}'" if unknown else "it has no input 'input_ids'"
            raise InvalidArgument(
                f"this is not a causal language model that Ferrule can drive: {problem}. It takes "
                f"{', '.join(_KNOWN)}, and past_key_values.* with a present.* output for each."
            )
        self._logits = "logits" if "logits" in outputs else outputs[0]
        self._cache = {
            found.name: np.zeros(_cache_shape(found, settings, capacity or 0), self._dtypes[found.name])
            for found in inputs
            if found.name in self._present
        }
        self._binding = session.io_binding()
        self._binding.bind_output(self._logits)
        for name, array in self._cache.items() if capacity else ():
            self._binding.bind_cpu_input(name, array)
            self._binding.bind_ortvalue_output(self._present[name], OrtValue.ortvalue_from_numpy(array))

    def step(self, tokens: list[int]) -> Array:
        """The logits of what follows `tokens`, which follow those of earlier steps."""
        start = len(self._seen) if self._cache else 0
        self._seen += tokens
        total = len(self._seen)
        given: dict[str, Any] = {
            "input_ids": [self._seen[start:]],
            "attention_mask": np.ones((1, total)),
            "position_ids": [np.arange(start, total)],
            "use_cache_branch": [start > 0],
        }
        feed = {name: np.asarray(x, self._dtypes[name]) for name, x in given.items() if name in self._dtypes}
        if self._capacity:
            for name, array in feed.items():
                self._binding.bind_cpu_input(name, array)
            self._session.run_with_iobinding(self._binding)
            logits = self._binding.get_outputs()[0].numpy()
        else:
            logits, *present = self._session.run([self._logits, *self._present.values()], feed | self._cache)
            self._cache = dict(zip(self._present, present, strict=True))
        return logits.reshape(-1, logits.shape[-1])[-1]

    def generate(self, prompt: list[int], pick: Callable[[Array], int], stops: set[int], limit: int) -> Iterator[int]:
        tokens = prompt
        for _ in range(limit):
            tokens = [pick(self.step(tokens))]
            if tokens[0] in stops:
                return
            yield tokens[0]


def _cache_shape(found: Any, settings: Mapping[str, Any], length: int) -> tuple[int, ...]:
    """[batch, heads, length, size], with what the file leaves open taken from the model's settings."""
    decoder = settings.get("decoder", {})
    heads, size = found.shape[1::2] if len(found.shape) == 4 else (None, None)
    heads = heads if isinstance(heads, int) else decoder.get("num_key_value_heads", settings.get("num_key_value_heads"))
    size = size if isinstance(size, int) else decoder.get("head_size", settings.get("head_dim"))
    if len(found.shape) != 4 or not isinstance(heads, int) or not isinstance(size, int):
        raise InvalidArgument(
            f"the cache '{found.name}' has the shape {found.shape}, but must be [batch, heads, length, size], with "
            "heads and size fixed in the model, or given as num_key_value_heads and head_dim in config.json"
        )
    return 1, heads, length, size
