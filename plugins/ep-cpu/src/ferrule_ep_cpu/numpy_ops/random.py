"""Random tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.graph import Array, DType, Node
from ferrule.toolkit import seeds
from ferrule_ep_cpu.numpy_ops.table import prepared


def _generator(node: Node, seed: float | None) -> np.random.Generator:
    return seeds.generator(seed, f"{node.name} {node.output.name}")  # Two nodes may share a name.


def _precision(node: Node) -> Any:
    return np.float64 if node.output.dtype is DType.DOUBLE else np.float32


@prepared("RandomUniformLike")
def uniform(node: Node, *, low: float, high: float, seed: float | None, **_: object) -> Callable[[Array], Array]:
    generator = _generator(node, seed)
    dtype = _precision(node)
    return lambda x: generator.random(x.shape, dtype) * (high - low) + low


@prepared("RandomNormalLike")
def normal(node: Node, *, mean: float, scale: float, seed: float | None, **_: object) -> Callable[[Array], Array]:
    generator = _generator(node, seed)
    dtype = _precision(node)
    return lambda x: generator.standard_normal(x.shape, dtype) * scale + mean
