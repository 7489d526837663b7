"""The table of NumPy kernels, and what they share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.errors import Fail, index_error
from ferrule.graph import Array, Checker, Constant, DType, Graph, Node, Table, TensorType, Value

# `kernel(node, *inputs, **attributes)` returns one result or a tuple. It need not have the node's exact types.
KERNELS: Table[Callable[..., Any]] = Table()
kernel = KERNELS

_PREPARED: set[str] = set()


def prepared(*ops: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Enter `prepare(node, **attributes) -> run(*inputs)`, for a kernel that builds tables or keeps state."""
    _PREPARED.update(ops)
    return KERNELS(*ops)


def numpy_kernel(node: Node) -> Callable[[Sequence[Any]], list[Any]] | None:
    """A function from the data of `node.inputs` to that of `node.outputs`. A result may be a view of an input."""
    if node.op not in KERNELS:
        return None
    function = KERNELS[node.op]
    attributes = node.attributes
    ready = function(node, **attributes) if node.op in _PREPARED else None
    dtypes = [value.dtype.numpy if isinstance(value.type, TensorType) else None for value in node.outputs]

    def run(inputs: Sequence[Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                found = function(node, *inputs, **attributes) if ready is None else ready(*inputs)
                pairs = zip(found if isinstance(found, tuple) else (found,), dtypes, strict=False)
                return [result if dtype is None else np.asarray(result, dtype) for result, dtype in pairs]
        except (MemoryError, ValueError) as error:
            # NumPy reports a size past the address space as a ValueError.
            if (
                isinstance(error, MemoryError)
                or "too big" in str(error)
                or "array of size 0 into" in str(error)
                or "aximum allowed" in str(error)
            ):
                raise Fail(f"{node} needs more memory than this machine has: {error}") from None
            raise

    return run


def checker(node: Node) -> Checker:
    """For calling the core's geometry with the numbers of one run."""
    return Checker(Graph(), node.op, node.name)


def known(x: Array | None) -> Any:
    if x is None:
        return None
    return Value.of(Constant(DType.from_numpy(x.dtype), x.shape, lambda: x))


def is_float(x: Array) -> bool:
    return DType.from_numpy(x.dtype).is_float


def wide(x: Array) -> Array:
    """Floats under 32 bits as float32."""
    return x.astype(np.float32) if x.itemsize < 4 and is_float(x) else x


def extreme(dtype: np.dtype[Any], *, largest: bool) -> Any:
    if dtype.kind == "b":
        return largest
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if largest else np.iinfo(dtype).min
    return np.inf if largest else -np.inf


def check_indices(node: Node, indices: Array, size: int, source: int = 1) -> None:
    """`source` is the input that holds them."""
    if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
        position = tuple(np.argwhere((indices < -size) | (indices >= size))[0].tolist())
        raise index_error(node.name, node.operands[source].name, int(indices[position]), size, position)
