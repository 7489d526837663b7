"""Folds operators over large constants. The builder has already folded the small ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ferrule.errors import FerruleError
from ferrule.graph import Array, Builder, Constant, Node, TensorType, Value, decomposition
from ferrule.graph.constants import SMALL
from ferrule.passes.driver import ANY, Rewrites
from ferrule.passes.duplicates import computation_key, is_pure

fold = Rewrites("fold")

# A result is computed only when it is read, so weights are never all in memory twice. One that would take more
# operators than this to compute again is kept instead.
MAX_DEFERRED = 24


@fold(ANY)
def fold_constants(g: Builder, node: Node) -> list[Value] | None:
    if not node.operands or any(value.constant is None for value in node.operands):
        return None
    constants = [value.constant if value else None for value in node.inputs]
    # A provider may multiply by the quantized weight itself.
    if g.graph.evaluator is None or not is_pure(node) or node.op.endswith("DequantizeLinear"):
        return None
    types = [value.type for value in node.outputs if isinstance(value.type, TensorType) and value.type.is_static]
    read = sum(constant.size for constant in constants if constant)
    if len(types) < len(node.outputs) or sum(_size(found) for found in types) > max(2 * read, SMALL):
        return None
    kernel = g.graph.evaluator(node)
    if kernel is None:
        return g.decompose(node) if node.op in decomposition else None
    depth = 1 + sum(constant.depth for constant in constants if constant)
    if depth > MAX_DEFERRED or all(_size(found) <= SMALL for found in types):
        try:
            return [Value.of(Constant.of(result)) for result in _evaluate(kernel, constants)]
        except FerruleError:
            return None  # The run reports it, if the node is ever reached.
    key = computation_key(node)
    return [
        Value.of(Constant(t.dtype, _shape(t), functools.partial(_result, kernel, constants, i), (key, i), depth))
        for i, t in enumerate(types)
    ]


def _shape(found: TensorType) -> tuple[int, ...]:
    return tuple(dim for dim in found.shape if isinstance(dim, int))


def _size(found: TensorType) -> int:
    size = found.size
    assert isinstance(size, int)
    return size


def _evaluate(kernel: Callable[[Sequence[Any]], list[Any]], constants: list[Constant | None]) -> list[Array]:
    return kernel([constant and constant.read() for constant in constants])


def _result(kernel: Callable[[Sequence[Any]], list[Any]], constants: list[Constant | None], position: int) -> Array:
    return _evaluate(kernel, constants)[position]
