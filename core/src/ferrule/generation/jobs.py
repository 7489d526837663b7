"""One prompt on its way: its tokens so far, the text that is safe to show, and why it has ended."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule.generation.sampling import Rules, log_softmax, sample, top
from ferrule.generation.settings import Settings
from ferrule.graph import Array


@dataclass(eq=False)
class Job:
    prompt: list[int]  # The decoder's.
    source: Mapping[str, Array] | None  # The encoder's results.
    settings: Settings
    own: Mapping[str, Any]  # An encoder-decoder's own settings.
    ends: set[int]
    room: int  # For new tokens.
    decode: Callable[[int], str]  # Each next token to the text that it completes.
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    log_probabilities: list[dict[int, float]] = field(default_factory=list)
    reused_tokens: int = 0
    finish_reason: str | None = None
    error: BaseException | None = None
    _held: str = ""  # It may be the start of a stop text.

    def __post_init__(self) -> None:
        self.rules = Rules(self.settings, self.own, self.prompt, self.ends, self.room)
        self._random = np.random.default_rng(self.settings.seed)

    @property
    def beams(self) -> int:
        return self.settings.beams or (1 if self.settings.temperature else self.own.get("num_beams") or 1)

    def choose(self, logits: Array) -> None:
        """A fault in the caller's hook, or in these logits, ends only this job."""
        try:
            logits = self.rules(self.tokens, logits)
            token = sample(logits, self.settings, self._random)
            self.add(token, None if self.settings.log_probabilities is None else log_softmax(logits))
        except Exception as error:
            self.fail(error)

    def add(self, token: int, scores: Array | None = None) -> None:
        if token in self.ends:
            self.finish("end")
            return
        if scores is not None:
            others = top(scores, self.settings.log_probabilities).tolist() if self.settings.log_probabilities else []
            self.log_probabilities.append({each: float(scores[each]) for each in (token, *others)})
        self.tokens.append(token)
        text = self._held + self.decode(token)
        stops = self.settings.stop_texts
        found = [place for stop in stops if (place := text.find(stop)) >= 0]
        cut = min(found) if found else len(text) - _longest_start(text, stops)
        self._held = "" if found else text[cut:]
        if cut:
            self.pieces.append(text[:cut])
        if found or len(self.tokens) == self.room:
            self.finish("stop" if found else "length")

    def finish(self, reason: str) -> None:
        if self.finish_reason is None:
            if self._held:
                self.pieces.append(self._held)
            self.finish_reason = reason

    def fail(self, error: BaseException) -> None:
        if self.finish_reason is None:
            self.error = error
            self.finish_reason = "error"


def _longest_start(text: str, stops: Sequence[str]) -> int:
    """Of a stop text, at the end of `text`."""
    return max(
        (n for stop in stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n])), default=0
    )
