"""Where the random operators' streams start."""

from __future__ import annotations

import operator
import zlib

import numpy as np

__all__ = ["generator"]

_process_seed: int | None = None


def set_seed(seed: int) -> None:
    """Make the random operators that have no `seed` of their own repeatable, in the sessions that are made later."""
    global _process_seed
    _process_seed = operator.index(seed) % 2**64


def generator(own_seed: float | None, node_name: str) -> np.random.Generator:
    if own_seed is not None:
        return np.random.default_rng(int(np.float64(own_seed).view(np.uint64)))
    if _process_seed is None:
        return np.random.default_rng()
    return np.random.default_rng([_process_seed, zlib.crc32(node_name.encode(errors="replace"))])
