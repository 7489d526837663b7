"""From logits to the next token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.errors import Fail, InvalidArgument
from ferrule.generation.settings import Settings
from ferrule.graph import Array


class Rules:
    """What changes the logits: the caller's settings, and an encoder-decoder's own, which it was trained to need."""

    def __init__(
        self, settings: Settings, own: Mapping[str, Any], prompt: Sequence[int], ends: set[int], room: int
    ) -> None:
        self._settings = settings
        self._own = own
        self._prompt = list(prompt)
        self._ends = sorted(ends)
        self._forced = {0: own.get("forced_bos_token_id")}  # By position.
        if room > 1:
            self._forced[room - 1] = own.get("forced_eos_token_id")

    def __call__(self, generated: Sequence[int], logits: Array) -> Array:
        """`logits` may be changed."""
        own = self._own
        if (penalty := self._settings.repetition_penalty) != 1:
            seen = [token for token in {*self._prompt, *generated} if token < len(logits)]
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if own:
            logits[[token for token in self._banned(generated) if token < len(logits)]] = -np.inf
            if isinstance(forced := self._forced.get(len(generated)), int):
                logits = np.where(np.arange(len(logits)) == forced, 0, -np.inf).astype(logits.dtype)
        if self._settings.process_logits is not None:
            shape = logits.shape
            logits = np.asarray(self._settings.process_logits(tuple(generated), logits))
            if logits.shape != shape or logits.dtype.kind != "f":
                raise InvalidArgument(f"process_logits must return the logits: {shape[0]} floats")
        return logits

    def _banned(self, generated: Sequence[int]) -> list[int]:
        own = self._own
        tokens = [*self._prompt, *generated]
        banned = [*(own.get("suppress_tokens") or ())]
        if not generated:
            banned += own.get("begin_suppress_tokens") or ()
        if len(tokens) < (own.get("min_length") or 0):
            banned += self._ends
        if size := own.get("no_repeat_ngram_size"):
            last = tokens[len(tokens) - size + 1 :]
            banned += [tokens[n + size - 1] for n in range(len(tokens) - size + 1) if tokens[n : n + size - 1] == last]
        return banned


def likeliest(logits: Array) -> int:
    best = int(logits.argmax())
    if logits[best] == -np.inf:
        raise Fail("every token's logit is -inf, so none can follow")
    if not np.isfinite(logits[best]):
        raise Fail(f"the model's logits hold {logits[best]}. `ferrule compare` finds the node where that starts.")
    return best


def top(scores: Array, count: int) -> Array:
    """The positions of the largest, in falling order."""
    count = min(count, len(scores))
    positions = np.argpartition(-scores, count - 1)[:count]
    return positions[np.lexsort((positions, -scores[positions]))]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits[likeliest(logits)]
    return shifted - np.log(np.exp(shifted).sum(dtype=np.float64)).astype(logits.dtype)


def sample(logits: Array, settings: Settings, random: np.random.Generator) -> int:
    best = likeliest(logits)
    if settings.temperature == 0:
        return best
    tokens = top(logits, settings.top_k or len(logits))
    with np.errstate(over="ignore"):
        weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / settings.temperature)
    totals = weights.cumsum()
    last_in_share = int(np.searchsorted(totals, settings.top_p * totals[-1]))
    last_likely = int((weights >= settings.min_p).sum()) - 1
    last = min(last_in_share, last_likely)
    return int(tokens[np.searchsorted(totals, random.random() * totals[last])])
