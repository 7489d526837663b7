"""The output layer and its cross-entropy as one operator, which holds the scores of only some tokens at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

from ferrule.graph import Builder, DType, Value, composite
from ferrule.ops import OPTIMIZATION_BARRIER, cast, positions, reshape, section, transpose
from ferrule_ep_training.gradients import gradient
from ferrule_ep_training.gradients.rules import Gradient

LINEAR_CROSS_ENTROPY = "ferrule.LinearCrossEntropy"


def _chunks(
    g: Builder, x: Value, table: Value, bias: Value | None, axis: int, width: int
) -> Iterator[tuple[int, int, Value, Value]]:
    """Where each starts and ends in the vocabulary, its [inputs, tokens] weights, and its scores."""
    size = table.shape[axis]
    assert isinstance(size, int)
    for start in range(0, size, width):
        end = min(start + width, size)
        weights = transpose(g, section(g, table, axis, start, end), 1 - axis, axis)
        scores = x @ weights
        yield start, end, weights, scores if bias is None else scores + section(g, bias, 0, start, end)


@composite(LINEAR_CROSS_ENTROPY)
def linear_cross_entropy(
    g: Builder, x: Value, table: Value, tokens: Value, bias: Value | None = None, *, axis: int, width: int
) -> tuple[Value, Value]:
    """Each row's loss, and the logarithm of its softmax's denominator. The vocabulary is the table's `axis`."""
    count = x.shape[0]
    tokens = reshape(g, g.Gather(positions(g, table.shape[axis]), tokens, axis=0), [count, 1])  # It checks the range.
    sums = []
    right = g.constant(0.0)
    for start, end, _, scores in _chunks(g, x, table, bias, axis, width):
        sums.append(g.ReduceLogSumExp(scores, [1]))
        own = g.GatherElements(scores, g.Min(g.Max(tokens - start, 0), end - start - 1), axis=1)
        right = right + g.ReduceSum(g.Where(g.And(g.Less(tokens, end), g.Less(start - 1, tokens)), own, 0), [1])
    whole = g.ReduceLogSumExp(g.Concat(*sums, axis=1), [1])
    return reshape(g, whole - right, [count]), whole


@gradient(LINEAR_CROSS_ENTROPY)
def linear_cross_entropy_gradient(
    g: Builder, dy: Value, y: Value, x: Value, table: Value, tokens: Value, bias: Value | None, *, axis: int, width: int
) -> list[Gradient]:
    """The scores are computed again."""
    (x,) = g.emit(OPTIMIZATION_BARRIER, x)
    dy, tokens = (reshape(g, column, [x.shape[0], 1]) for column in (dy, tokens))
    dx: list[Value] = []
    dtable = []
    dbias = []
    for start, end, weights, scores in _chunks(g, x, table, bias, axis, width):
        is_right = g.Equal(tokens - start, positions(g, end - start, 1, 2))
        dscores = (g.Exp(scores - g.results[1]) - cast(g, is_right, DType.FLOAT)) * dy
        dx = [functools.reduce(operator.add, [*dx, dscores @ transpose(g, weights, 1, 0)])]
        dtable.append((start, end, transpose(g, x, 1, 0) @ dscores if axis else transpose(g, dscores, 1, 0) @ x))
        dbias.append(g.ReduceSum(dscores, [0], keepdims=0))

    def add_to(total: Value) -> Value:
        return g.Concat(*(section(g, total, axis, start, end) + part for start, end, part in dtable), axis=axis)

    return [dx[0], add_to, None, g.Concat(*dbias, axis=0)]
