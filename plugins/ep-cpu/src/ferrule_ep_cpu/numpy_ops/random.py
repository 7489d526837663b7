"""Random tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.graph import Array, DType, Node
from ferrule_ep_cpu.numpy_ops.table import prepared


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float64(seed).view(np.uint64)))


def _precision(node: Node) -> Any:
    return np.float64 if node.output.dtype is DType.DOUBLE else np.float32


@prepared("RandomUniformLike")
def uniform(node: Node, *, low: float, high: float, seed: float | None, **_: object) -> Callable[[Array], Array]:
    generator, dtype = _generator(seed), _precision(node)
    return lambda x: generator.random(x.shape, dtype) * (high - low) + low


@prepared("RandomNormalLike")
def normal(node: Node, *, mean: float, scale: float, seed: float | None, **_: object) -> Callable[[Array], Array]:
    generator, dtype = _generator(seed), _precision(node)
    return lambda x: generator.standard_normal(x.shape, dtype) * scale + mean
