"""Random feeds, for a model whose real inputs are not at hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.errors import Fail, InvalidArgument
from ferrule.formats.model import Declaration, describe, listing
from ferrule.graph import DType, OptionalType, TensorType


def random_feed(inputs: Sequence[Declaration], sizes: Mapping[str, int], seed: int = 0) -> dict[str, Any]:
    """A size that `sizes` does not name is 1. Integers are 0 or 1, so that they are valid as indices and masks."""
    rng = np.random.default_rng(seed)
    feed = {}
    for found in inputs:
        if isinstance(found.type, OptionalType):
            continue
        if not isinstance(found.type, TensorType) or found.shape is None:
            raise InvalidArgument(
                f"input '{found.name}' is {describe(found.type)} with no declared shape, so it cannot be made up"
            )
        shape = [
            size if isinstance(size, int) else sizes.get(f"{found.name}:{axis}", sizes.get(size or "", 1))
            for axis, size in enumerate(found.shape)
        ]
        try:
            feed[found.name] = _random(rng, found.type.dtype, shape, is_mask="mask" in found.name.lower())
        except (MemoryError, ValueError):
            raise Fail(f"input '{found.name}' of shape {shape} does not fit in memory") from None
    return feed


def check_size_names(inputs: Sequence[Declaration], sizes: Mapping[str, int]) -> None:
    free = [
        (d.name, axis, size) for d in inputs for axis, size in enumerate(d.shape or ()) if not isinstance(size, int)
    ]
    names = dict.fromkeys(size or f"{name}:{axis}" for name, axis, size in free)
    for name in sizes.keys() - names.keys() - {f"{name}:{axis}" for name, axis, _ in free}:
        raise InvalidArgument(f"the model has no free dimension named {name!r}. Its free ones: {listing(names)}.")


def _random(rng: np.random.Generator, dtype: DType, shape: list[int], *, is_mask: bool) -> Any:
    if dtype is DType.STRING:
        return np.full(shape, "text", object)
    if is_mask:
        return np.ones(shape, dtype.numpy)
    return np.asarray(rng.standard_normal(shape) if dtype.is_float else rng.integers(0, 2, shape)).astype(dtype.numpy)
