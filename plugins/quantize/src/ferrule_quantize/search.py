"""Finds the layers to keep in float so that the error stays within a bound."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence

from ferrule_quantize.layers import Layer

MOST_GROUPS = 48  # Each is tried on its own, which loads a model. Neighbouring layers of a deeper model go together.


def within(bound: float, layers: Sequence[Layer], error: Callable[[Sequence[Layer]], float]) -> list[Layer]:
    """The layers to quantize. `error` quantizes some, and measures the result."""
    if error(layers) <= bound:
        return list(layers)
    size = -(-len(layers) // MOST_GROUPS)
    groups = [layers[start : start + size] for start in range(0, len(layers), size)]
    # Independent errors add up in their squares. First come the groups that cost most of that for their bytes.
    groups.sort(key=lambda group: -(error(group) ** 2) / sum(layer.size for layer in group))

    def without(count: int) -> list[Layer]:
        return [layer for group in groups[count:] for layer in group]

    # Its answer is one that was measured to hold, or else the float model.
    return without(bisect.bisect_left(range(len(groups)), True, 1, key=lambda count: error(without(count)) <= bound))
