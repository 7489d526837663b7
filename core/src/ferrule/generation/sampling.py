"""Picks the next token."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule.errors import Fail
from ferrule.graph import Array


@dataclass(frozen=True)
class Sampler:
    random: np.random.Generator
    temperature: float = 0.0  # 0 always takes the likeliest token.
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise Fail(f"the model's logits hold {logits[best]}. `ferrule compare` finds the node where that starts.")
        if self.temperature == 0:
            return best
        count = min(self.top_k or len(logits), len(logits))
        tokens = np.argpartition(-logits, count - 1)[:count]
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
        totals = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature).cumsum()
        kept = np.searchsorted(totals, self.top_p * totals[-1])
        return int(tokens[np.searchsorted(totals, self.random.random() * totals[kept])])
