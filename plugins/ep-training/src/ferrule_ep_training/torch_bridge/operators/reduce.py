"""Reductions, normalisations, products and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ferrule.graph import Dim, Shape, Value, dims
from ferrule.ops import INFINITY, along, full, positions, repeat, reshape, transpose
from ferrule_ep_training.torch_bridge.operators.rules import AtenCall, detach, rule


def _reduction(name: str, op: str) -> None:
    @rule(name)
    def reduce(c: AtenCall, x: Value, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
        axes = [] if axes is None or x.rank == 0 else [axes] if isinstance(axes, int) else list(axes)
        return c.g.emit(op, c.tensor(x), axes, keepdims=int(keepdim))[0]


for _name, _op in (("sum", "Sum"), ("mean", "Mean"), ("amax", "Max"), ("amin", "Min"), ("any", "Max")):
    _reduction(_name, f"Reduce{_op}")


@rule("argmax")
def arg_max(c: AtenCall, x: Value, axis: int | None = None, keepdim: bool = False) -> Value:
    return reshape(c.g, c.g.ArgMax(reshape(c.g, x, [x.size]) if axis is None else x, axis=axis or 0), c.shape)


@rule("cumsum")
def running_sum(c: AtenCall, x: Value, axis: int, dtype: Any = None) -> Value:
    return c.g.CumSum(c.tensor(x), axis)


@rule("_softmax")
def softmax(c: AtenCall, x: Value, axis: int, half_to_float: bool) -> Value:
    return c.g.Softmax(x, axis=axis)


@rule("_safe_softmax")
def safe_softmax(c: AtenCall, x: Value, axis: int, dtype: Any = None) -> Value:
    """A row that is masked whole gives zeros, and so does its gradient."""
    g = c.g
    x = c.tensor(x)
    is_empty = g.Equal(g.ReduceMax(x, [axis]), -INFINITY)
    return g.Where(is_empty, 0, g.Softmax(g.Where(is_empty, 0, x), axis=axis))


@rule("_log_softmax")
def log_softmax(c: AtenCall, x: Value, axis: int, half_to_float: bool) -> Value:
    return c.g.LogSoftmax(x, axis=axis)


@rule("native_layer_norm")
def layer_norm(c: AtenCall, x: Value, shape: Shape, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    scale = full(c.g, shape, 1, x.dtype) if scale is None else scale
    return c.g.LayerNormalization(x, scale, bias, axis=-len(shape), epsilon=epsilon, stash_type=x.dtype)


def _moments(c: AtenCall, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the biased variance and how many elements each covers."""
    mean = c.g.ReduceMean(x, list(axes))
    count = dims.product(x.shape[axis] for axis in axes or range(x.rank))
    return mean, c.g.ReduceMean((x - mean) * (x - mean), list(axes)), c.tensor(count)


@rule("var", "var_mean")
def variance(
    c: AtenCall, x: Value, axes: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    mean, biased, count = _moments(c, x, axes or ())
    unbiased = biased * count / c.g.Max(count - (1 if correction is None else correction), 0)
    return [reshape(c.g, y, c.shape) for y in (unbiased, mean)]


def _scale_and_shift(c: AtenCall, x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = x if scale is None else x * along(c.g, scale, 1, x.rank)
    return x if bias is None else x + along(c.g, bias, 1, x.rank)


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    c: AtenCall,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    _: float,
    epsilon: float,
) -> Value:
    mean, variance = (along(c.g, vector, 1, x.rank) for vector in (mean, variance))
    return _scale_and_shift(c, (x - mean) * (1 / c.g.Sqrt(variance + epsilon)), scale, bias)


@rule("_native_batch_norm_legit_functional")
def batch_norm(
    c: AtenCall,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_variance: Value,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    if not is_training:
        raise NotImplementedError("it is not in training mode")
    *moments, count = _moments(c, x, [0, *range(2, x.rank)])
    mean, variance = (reshape(c.g, moment, running_mean.shape) for moment in moments)
    y = frozen_batch_norm(c, x, scale, bias, mean, variance, momentum, epsilon)
    pairs = (running_mean, mean), (running_variance, variance * count / (count - 1))
    updated = [old * (1 - momentum) + detach(c, new) * momentum for old, new in pairs]
    return [y, mean, 1 / c.g.Sqrt(variance + epsilon), *updated]


@rule("native_group_norm")
def group_norm(
    c: AtenCall,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    area: Dim,
    groups: int,
    epsilon: float,
) -> Value:
    rows = reshape(c.g, x, (batch, groups, dims.floordiv(channels, groups) * area))
    mean, variance, _ = _moments(c, rows, [2])
    return _scale_and_shift(c, reshape(c.g, (rows - mean) / c.g.Sqrt(variance + epsilon), c.shape), scale, bias)


@rule("addmm")
def affine(c: AtenCall, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    c: AtenCall,
    q: Value,
    k: Value,
    v: Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Value:
    g = c.g
    k, v = (repeat(g, x, 1, dims.floordiv(q.shape[1], x.shape[1])) for x in (k, v))
    scores = (q @ transpose(g, k, 0, 1, 3, 2)) * (1 / g.Sqrt(c.tensor(q.shape[3])) if scale is None else scale)
    if is_causal:
        scores = g.Where(g.LessOrEqual(positions(g, k.shape[2]), positions(g, q.shape[2], 0, 2)), scores, -math.inf)
    return (g.Softmax(scores) if attn_mask is None else safe_softmax(c, scores + attn_mask, -1)) @ v
