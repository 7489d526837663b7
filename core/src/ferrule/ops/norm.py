"""Normalisations, softmax and losses."""

from __future__ import annotations

from ferrule.graph import Builder, Checker, DType, TensorType, Value, dims
from ferrule.graph.rules import composite, decomposition, type_rule
from ferrule.ops.common import FLOATS, INDICES, Ints, along, cast, positions, reshape, widen, with_size
from ferrule.ops.elementwise import in_float32


@type_rule("Softmax", "LogSoftmax", "Hardmax")
def softmax_type(check: Checker, x: Value, *, axis: int = -1) -> TensorType:
    check.axis(axis, x.rank)
    return TensorType(check.dtype(x, among=FLOATS), x.shape)


@in_float32("Softmax")
def softmax(g: Builder, x: Value, *, axis: int) -> Value:
    powers = g.Exp(x - g.ReduceMax(x, [axis]))
    return powers / g.ReduceSum(powers, [axis])


@in_float32("LogSoftmax")
def log_softmax(g: Builder, x: Value, *, axis: int) -> Value:
    shifted = x - g.ReduceMax(x, [axis])
    return shifted - g.Log(g.ReduceSum(g.Exp(shifted), [axis]))


@decomposition("Hardmax")
def hardmax(g: Builder, x: Value, *, axis: int) -> Value:
    padded = g.Pad(x, [0, 1 - dims.minimum(x.shape[axis], 1)], None, [axis])  # An empty axis has no ArgMax.
    return cast(g, g.Equal(g.ArgMax(padded, axis=axis), positions(g, x.shape[axis], axis, x.rank)), x.dtype)


def _stashed(g: Builder, x: Value, stash_type: int = DType.FLOAT) -> Value:
    """`x` in the type of its statistics, which is never narrower than float32 or than `x`."""
    return cast(g, x, DType.DOUBLE) if stash_type == DType.DOUBLE else widen(g, x)


def moments(g: Builder, x: Value, axes: Ints) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it and the variance. E[x^2] - E[x]^2 would cancel."""
    mean = g.ReduceMean(x, axes, noop_with_empty_axes=1)
    deviation = x - mean
    return mean, deviation, g.ReduceMean(deviation * deviation, axes, noop_with_empty_axes=1)


@type_rule("LayerNormalization")
def layer_norm_type(
    check: Checker,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[TensorType]:
    axis = check.axis(axis, x.rank)
    for factor in filter(None, (scale, bias)):
        check.broadcasts(factor.shape, x.shape)
    statistics = TensorType(check.element_type(stash_type), x.shape[:axis] + (1,) * (x.rank - axis))
    return [TensorType(check.dtype(x, scale, bias, among=FLOATS), x.shape), statistics, statistics]


@decomposition("LayerNormalization")
def layer_norm(
    g: Builder, x: Value, scale: Value, bias: Value | None, *, axis: int, epsilon: float, stash_type: int
) -> list[Value]:
    mean, deviation, variance = moments(g, _stashed(g, x, stash_type), tuple(range(x.rank)[axis:]))
    inverse = 1 / g.Sqrt(variance + epsilon)
    y = deviation * inverse * cast(g, scale, mean.dtype)
    y = y if bias is None else y + cast(g, bias, mean.dtype)
    return [cast(g, y, x.dtype), cast(g, mean, DType(stash_type)), cast(g, inverse, DType(stash_type))]


@type_rule("RMSNormalization")
def rms_norm_type(
    check: Checker, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> TensorType:
    check.axis(axis, x.rank)
    check.dtype(x, among=FLOATS)
    check.broadcasts(scale.shape, x.shape)
    return TensorType(check.dtype(scale, among=FLOATS), x.shape)


@decomposition("RMSNormalization")
def rms_norm(g: Builder, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    wide = _stashed(g, x, stash_type)
    mean_square = g.ReduceMean(wide * wide, range(x.rank)[axis:])
    return cast(g, wide / g.Sqrt(mean_square + epsilon) * cast(g, scale, wide.dtype), scale.dtype)


@type_rule("BatchNormalization")
def batch_norm_type(
    check: Checker,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[TensorType]:
    for vector in (scale, bias, mean, variance):
        check.dtype(vector, among=FLOATS)
        check.shape(vector, x.shape[1] if x.rank > 1 else 1)
    y = TensorType(check.dtype(x, among=FLOATS), x.shape)
    return [y, mean.tensor, variance.tensor] if training_mode else [y]


@decomposition("BatchNormalization")
def batch_norm(
    g: Builder, x: Value, *vectors: Value, epsilon: float, momentum: float, training_mode: int
) -> list[Value]:
    wide = widen(g, x)
    scale, bias, mean, variance = (along(g, cast(g, v, wide.dtype), min(1, x.rank - 1), x.rank) for v in vectors)
    running = []
    if training_mode:
        old = mean, variance
        mean, _, variance = moments(g, wide, tuple(axis for axis in range(x.rank) if axis != 1))
        for before, now, like in zip(old, (mean, variance), vectors[2:], strict=True):
            running.append(cast(g, reshape(g, before * momentum + now * (1 - momentum), like.shape), like.dtype))
    return [cast(g, (wide - mean) * (scale / g.Sqrt(variance + epsilon)) + bias, x.dtype), *running]


@composite("GroupNormalization")
def group_norm(
    g: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """As before opset 21, `scale` and `bias` may also have one element for each group."""
    g.check.positive(num_groups=num_groups)
    g.check.dtype(x, scale, bias, among=FLOATS)
    width = g.check.quotient(x.shape[g.check.axis(1, x.rank)], num_groups, "the number of channels")
    wide = _stashed(g, x, stash_type)
    area = dims.product(x.shape[2:])
    rows = reshape(g, wide, [x.shape[0], num_groups, width * area])
    y = g.LayerNormalization(rows, g.constant(1, wide.dtype), epsilon=epsilon)
    per_group = not g.check.assume_equal(g.check.rank(scale, 1)[0], x.shape[1])
    y = y if per_group else reshape(g, y, x.shape)
    for vector in (scale, bias):
        g.check.shape(vector, y.shape[1])
    y = y * along(g, cast(g, scale, y.dtype), 1, y.rank) + along(g, cast(g, bias, y.dtype), 1, y.rank)
    return cast(g, reshape(g, y, x.shape), x.dtype)


@composite("InstanceNormalization")
def instance_norm(g: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    g.check.dtype(x, scale, bias, among=FLOATS)
    for vector in (scale, bias):
        g.check.shape(vector, x.shape[g.check.axis(1, x.rank)])
    rows = reshape(g, widen(g, x), [*x.shape[:2], dims.product(x.shape[2:])])
    y = reshape(g, g.LayerNormalization(rows, g.constant(1, rows.dtype), epsilon=epsilon), x.shape)
    return cast(g, y * along(g, widen(g, scale), 1, x.rank) + along(g, widen(g, bias), 1, x.rank), x.dtype)


@composite("MeanVarianceNormalization")
def mean_variance_norm(g: Builder, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    _, deviation, variance = moments(g, widen(g, x), axes or tuple(range(x.rank)))
    return cast(g, deviation / (g.Sqrt(variance) + epsilon), x.dtype)


@composite("LpNormalization")
def lp_norm(g: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    g.check.choice("p", p, 1, 2)
    wide = widen(g, x)
    norm = g.emit(f"ReduceL{p}", wide, [axis])[0]
    return cast(g, g.Where(g.Equal(norm, 0), 0, wide / norm), x.dtype)


@composite("LRN")
def lrn(g: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    g.check.positive(size=size)
    wide = widen(g, x)
    squares = reshape(g, wide * wide, [x.shape[0], 1, x.shape[g.check.axis(1, x.rank)], dims.product(x.shape[2:])])
    mean = g.AveragePool(squares, kernel_shape=(size, 1), pads=((size - 1) // 2, 0, size // 2, 0), count_include_pad=1)
    return cast(g, wide / g.Pow(reshape(g, mean, x.shape) * alpha + bias, beta), x.dtype)


@composite("NegativeLogLikelihoodLoss")
def nll_loss(
    g: Builder,
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    g.check.choice("reduction", reduction, "none", "sum", "mean")
    g.check.dtype(target, among=INDICES)
    g.check.shape(target, *with_size(x.shape, g.check.axis(1, x.rank)))
    ignored = None if ignore_index is None else g.Equal(cast(g, target, DType.INT64), ignore_index)
    classes = target if ignored is None else g.Where(ignored, 0, target)
    picked = g.GatherElements(x, reshape(g, classes, with_size(x.shape, 1, 1)), axis=1)
    loss = -reshape(g, widen(g, picked), target.shape)
    weights = None
    if weight is not None:
        g.check.shape(weight, x.shape[1])
        weights = g.Gather(widen(g, weight), classes)
        loss = loss * weights
    if ignored is not None:
        loss = g.Where(ignored, 0, loss)
        weights = cast(g, g.Not(ignored), loss.dtype) if weights is None else g.Where(ignored, 0, weights)
    if reduction != "none":
        loss = g.ReduceSum(loss, keepdims=0)
    if reduction == "mean":
        loss = loss / (target.size if weights is None else g.ReduceSum(weights, keepdims=0))
    return cast(g, loss, x.dtype)


@composite("SoftmaxCrossEntropyLoss")
def cross_entropy(
    g: Builder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    logs = g.LogSoftmax(widen(g, scores), axis=1)
    loss = g.NegativeLogLikelihoodLoss(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return cast(g, loss, scores.dtype), cast(g, logs, scores.dtype)
