"""Group normalisation after a convolution, which leaves the channels innermost and so scatters each group."""

from __future__ import annotations

from ferrule.graph import Builder, DType, Node, Value, dims
from ferrule.ops import expand, reshape
from ferrule.passes import Rewrites

group_norms = Rewrites("group normalisation")

_MIN_CHANNELS = 8
_MAX_AFFINE = 2  # A scale and a bias for each group.


@group_norms("Reshape")
def normalize_in_place(g: Builder, node: Node) -> Value | None:
    """Reshape(LayerNormalization(Reshape(x, [batch, groups, -1])), x.shape), from the statistics of each line of `x`"""
    affine: list[Node] = []
    y = node.operands[0]
    while (step := y.made_by("Mul", "Add")) is not None and y.only_user is not None and len(affine) < _MAX_AFFINE:
        affine.insert(0, step)
        y = step.operands[0]
    norm = y.made_by("LayerNormalization")
    split = norm and norm.operands[0].made_by("Reshape")
    if norm is None or split is None or y.only_user is None or len(norm.outputs) > 1:
        return None
    x = split.operands[0]
    if y.rank != 3 or x.rank < 4 or x.type != node.output.type or x.dtype is not DType.FLOAT or x.producer is None:
        return None
    if norm.attributes["axis"] % 3 != 2 or norm.attributes["stash_type"] != DType.FLOAT:
        return None
    batch, groups, _ = y.shape
    channels = x.shape[1]
    if batch != x.shape[0] or not isinstance(groups, int) or not isinstance(channels, int):
        return None
    if not 0 < groups < channels or channels % groups != 0 or channels < _MIN_CHANNELS:
        return None
    factors = [*zip(("Mul", "Add"), norm.operands[1:], strict=False), *((step.op, step.operands[1]) for step in affine)]
    if any(factor.shape not in ((), (1,), (groups, 1), (1, groups, 1)) for _, factor in factors):
        return None

    width = channels // groups
    lines = [batch, groups, width * dims.product(x.shape[2:-1])]
    length = x.shape[-1]

    def of_channels(of_groups: Value) -> Value:
        spread = expand(g, of_groups, [batch, groups, width])
        return reshape(g, spread, [batch, channels, *[1] * (x.rank - 2)])

    # Variances about each line's own mean add up without cancelling, and the lines give every thread its share.
    line_mean = g.ReduceSum(x, [-1]) / length
    deviation = x - line_mean
    line_variance = reshape(g, g.ReduceSum(deviation * deviation, [-1]) / length, lines)
    line_mean = reshape(g, line_mean, lines)
    mean = g.ReduceSum(line_mean, [-1]) / lines[-1]
    offset = line_mean - mean
    variance = g.ReduceSum(line_variance + offset * offset, [-1]) / lines[-1]
    y = (x - of_channels(mean)) * of_channels(1 / g.Sqrt(variance + norm.attributes["epsilon"]))
    for op, factor in factors:
        y = g.emit(op, y, factor if factor.size == 1 else of_channels(factor))[0]
    return y
