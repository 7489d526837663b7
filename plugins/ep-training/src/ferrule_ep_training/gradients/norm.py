"""Normalisations, softmax and cross-entropy. Their statistics are computed again, so only the input is kept."""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value
from ferrule.ops import cast, positions, reshape, widen, with_size
from ferrule_ep_training.gradients.rules import gradient


@gradient("Softmax")
def softmax(g: Builder, dy: Value, y: Value, x: Value, *, axis: int) -> Value:
    return y * (dy - g.ReduceSum(dy * y, [axis]))


@gradient("LogSoftmax")
def log_softmax(g: Builder, dy: Value, y: Value, x: Value, *, axis: int) -> Value:
    scatter = dy.made_by("ScatterElements")
    if scatter is not None and _adds_to_zeros_along(scatter, axis % x.rank):
        # A loss picks a few of the classes. Their gradient is added last, so the zeros are never stored.
        _, indices, picked = scatter.operands
        return g.ScatterElements(g.Exp(y) * -g.ReduceSum(picked, [axis]), indices, picked, axis=axis, reduction="add")
    return dy - g.Exp(y) * g.ReduceSum(dy, [axis])


def _adds_to_zeros_along(scatter: Node, axis: int) -> bool:
    start, _, updates = scatter.operands
    filled = start.made_by("Expand")
    is_along = scatter.attributes["axis"] % start.rank == axis and scatter.attributes["reduction"] == "add"
    covers_rows = with_size(updates.shape, axis, 1) == with_size(start.shape, axis, 1)
    return is_along and covers_rows and filled is not None and filled.operands[0].scalar() == 0


@gradient("LayerNormalization", "RMSNormalization")
def normalization(
    g: Builder, dy: Value, y: Value, x: Value, scale: Value, *bias: Value, axis: int, epsilon: float, stash_type: int
) -> list[Value]:
    axes = range(x.rank)[axis:]
    is_centred = g.check.op == "LayerNormalization"
    x = widen(g, x)
    dy = cast(g, dy, x.dtype)
    scale = cast(g, scale, x.dtype)
    if is_centred:
        x = x - g.ReduceMean(x, axes)
    inverse = 1 / g.Sqrt(g.ReduceMean(x * x, axes) + epsilon)
    normal = x * inverse
    scaled = dy * scale
    dx = scaled - normal * g.ReduceMean(scaled * normal, axes)
    return [(dx - g.ReduceMean(scaled, axes) if is_centred else dx) * inverse, dy * normal, dy]


@gradient("SoftmaxCrossEntropyLoss")
def cross_entropy(
    g: Builder,
    dy: Value,
    y: Value,
    scores: Value,
    labels: Value,
    weights: Value | None,
    *,
    ignore_index: int | None,
    reduction: str,
) -> Value:
    """(softmax - one hot) * weight, which is one pass over the scores."""
    if weights is not None:
        return NotImplemented
    scores = widen(g, scores)
    labels = reshape(g, cast(g, labels, DType.INT64), with_size(scores.shape, 1, 1))
    counts = g.Equal(labels, labels) if ignore_index is None else g.Not(g.Equal(labels, ignore_index))
    dy = widen(g, reshape(g, dy, labels.shape) if reduction == "none" else dy)
    if reduction == "mean":
        dy = dy / g.ReduceSum(cast(g, counts, dy.dtype))
    classes = scores.shape[1]
    is_label = g.Equal(g.Where(g.Less(labels, 0), labels + classes, labels), positions(g, classes, 1, scores.rank))
    return (g.Softmax(scores, axis=1) - cast(g, is_label, scores.dtype)) * g.Where(counts, dy, 0)
