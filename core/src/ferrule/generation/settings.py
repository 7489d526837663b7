"""What a caller may choose for one prompt."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule.formats.model import suggestion
from ferrule.graph import Array

MAX_BEAMS = 64

_COUNTS = {"max_tokens": 1, "top_k": 0, "seed": 0, "log_probabilities": 0, "beams": 1}  # With the least of each.
_NUMBERS = {"temperature": (0, math.inf), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (1e-6, math.inf)}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `Generator`'s methods."""

    max_tokens: int = 256
    """The most to generate. The end of the model's context is a limit too."""
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    top_k: int = 50
    """Sample among this many; 0 is all."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that make up this share."""
    min_p: float = 0.0
    """Sample among the tokens that have this share of the likeliest one's probability."""
    repetition_penalty: float = 1.0
    """Above 1, the tokens of the prompt and of the text so far become less likely."""
    seed: int | None = None
    """Makes sampling repeatable."""
    stop: str | Sequence[str] = ()
    """The text ends before the first of these."""
    end_tokens: Sequence[int] | None = None
    """In place of the model's own."""
    log_probabilities: int | None = None
    """Report each token's, and those of this many of the likeliest."""
    process_logits: Callable[[Sequence[int], Array], Array] | None = None
    """Gets the tokens generated so far and the next one's logits, and returns the logits to use."""
    beams: int | None = None
    """The width of a beam search. The default is 1, or an encoder-decoder's own."""
    language: str | None = None
    """Of speech, as a code such as "en". The default is to detect it."""
    translate: bool = False
    """Write speech down in English."""

    def __post_init__(self) -> None:
        for name, least in _COUNTS.items():
            value = getattr(self, name)
            is_unset = value is None and getattr(Settings, name) is None
            if not is_unset and not (isinstance(value, numbers.Integral) and int(value) >= least):
                raise InvalidArgument(f"{name} is {value!r}, but must be an integer from {least} on")
        for name, (low, high) in _NUMBERS.items():
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and math.isfinite(value) and low <= float(value) <= high):
                raise InvalidArgument(f"{name} is {value!r}, but must be a number from {low:g} to {high:g}")
        if not isinstance(self.stop, Sequence) or not all(isinstance(text, str) and text for text in self.stop_texts):
            raise InvalidArgument(f"stop is {self.stop!r}, but must hold texts that are not empty")
        if (self.beams or 1) > MAX_BEAMS:
            raise InvalidArgument(f"beams is {self.beams}, but the limit is {MAX_BEAMS}")
        if (self.beams or 1) > 1 and self.temperature:
            raise InvalidArgument("a beam search does not sample. Give beams or a temperature, not both.")

    @property
    def stop_texts(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


def settings_of(keywords: Mapping[str, Any]) -> Settings:
    names = [found.name for found in fields(Settings)]
    for name in keywords.keys() - names:
        raise InvalidArgument(f"there is no setting {name!r}.{suggestion(name, names)} There are {', '.join(names)}.")
    return Settings(**keywords)
