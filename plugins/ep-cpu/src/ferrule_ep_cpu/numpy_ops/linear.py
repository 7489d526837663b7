"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.graph import Array, Node
from ferrule_ep_cpu.numpy_ops.table import kernel, wide


def _product(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:  # One large product is faster than a stack of small ones.
        return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)


@kernel("MatMul")
def matmul(node: Node, a: Array, b: Array) -> Array:
    return _product(wide(a), wide(b))


@kernel("MatMulInteger")
def matmul_integer(node: Node, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    # float64 holds these sums exactly, and has a fast product.
    left = a.astype(np.float64)
    right = b.astype(np.float64)
    if a_zero is not None:
        left -= a_zero.reshape(()) if a_zero.size == 1 else a_zero[:, None] if a_zero.ndim == 1 else a_zero
    if b_zero is not None:
        right -= b_zero.reshape(()) if b_zero.size == 1 else b_zero
    return _product(left, right).astype(np.int64).astype(np.int32)


@kernel("com.microsoft.Inverse")
def inverse(node: Node, x: Array) -> Array:
    try:
        return np.linalg.inv(x.astype(np.float64))
    except np.linalg.LinAlgError:
        raise InvalidArgument(f"{node} has a singular matrix, which has no inverse") from None


@kernel("Det")
def det(node: Node, x: Array) -> Array:
    return np.linalg.det(x.astype(np.float64))
