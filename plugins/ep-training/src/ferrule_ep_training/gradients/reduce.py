"""Reductions and running totals."""

from __future__ import annotations

from ferrule.graph import Builder, Value
from ferrule.ops import cast, expand, reduced_axes, reshape, total
from ferrule_ep_training.gradients.rules import gradient
from ferrule_ep_training.gradients.shape import flip


def _with_axes(
    g: Builder, dy: Value, y: Value, x: Value, axes: Value | None, *, noop_with_empty_axes: int, keepdims: int
) -> tuple[Value, Value, tuple[int, ...]]:
    """`dy` and `y` with the reduced axes back in place, and those axes."""
    gone = reduced_axes(g.check, x, axes, noop_with_empty_axes)
    shape = [1 if axis in gone else size for axis, size in enumerate(x.shape)]
    return reshape(g, dy, shape), reshape(g, y, shape), gone


@gradient("ReduceSum")
def reduce_sum(g: Builder, dy: Value, y: Value, x: Value, axes: Value | None, **options: int) -> Value:
    return expand(g, _with_axes(g, dy, y, x, axes, **options)[0], x.shape)


@gradient("ReduceMax", "ReduceMin")
def reduce_extremum(g: Builder, dy: Value, y: Value, x: Value, axes: Value | None, **options: int) -> Value:
    dy, y, gone = _with_axes(g, dy, y, x, axes, **options)
    wins = cast(g, g.Equal(x, y), x.dtype)
    return wins * (dy / total(g, wins, gone))


@gradient("ReduceProd")
def reduce_prod(g: Builder, dy: Value, y: Value, x: Value, axes: Value | None, **options: int) -> Value:
    dy, y, gone = _with_axes(g, dy, y, x, axes, **options)
    is_zero = cast(g, g.Equal(x, 0), x.dtype)
    others = g.ReduceProd(x + is_zero, gone, noop_with_empty_axes=1) / (x + is_zero)
    return g.Where(g.Equal(total(g, is_zero, gone), is_zero), dy * others, 0)


@gradient("ReduceL2")
def reduce_l2(g: Builder, dy: Value, y: Value, x: Value, axes: Value | None, **options: int) -> Value:
    dy, y, _ = _with_axes(g, dy, y, x, axes, **options)
    return x * g.Where(g.Equal(y, 0), 0, dy / y)


@gradient("ReduceLogSumExp")
def reduce_log_sum_exp(g: Builder, dy: Value, y: Value, x: Value, axes: Value | None, **options: int) -> Value:
    dy, y, _ = _with_axes(g, dy, y, x, axes, **options)
    return dy * g.Exp(x - y)


@gradient("CumSum")
def cum_sum(g: Builder, dy: Value, y: Value, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return g.CumSum(dy, axis, exclusive=exclusive, reverse=1 - reverse)


@gradient("CumProd")
def cum_prod(g: Builder, dy: Value, y: Value, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    """The first zero of a row counts as a one for its own gradient. Past it, all gradients are zero."""
    is_zero = cast(g, g.Equal(x, 0), x.dtype)
    is_first = g.Equal(is_zero * g.CumSum(is_zero, axis, reverse=reverse), 1)
    without = g.CumProd(g.Where(is_first, 1, x), axis, exclusive=exclusive, reverse=reverse)
    usual, at_first = (g.CumSum(dy * z, axis, exclusive=exclusive, reverse=1 - reverse) for z in (y, without))
    return g.Where(is_first, at_first, usual / (x + is_zero))


@gradient("LogCumSumExp")
def log_cum_sum_exp(g: Builder, dy: Value, y: Value, x: Value, *, axis: int) -> Value:
    """exp(x) times the later sums of dy / exp(y), which stay logarithms, one for each sign."""

    def part(weights: Value) -> Value:
        later = g.LogCumSumExp(flip(g, g.Log(g.Max(weights, 0)) - y, axis), axis=axis)
        return g.Exp(x + flip(g, later, axis))

    return part(dy) - part(-dy)
