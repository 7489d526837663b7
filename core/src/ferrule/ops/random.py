"""Random tensors. A seed fixes the stream of a compiled node, which goes on from run to run."""

from __future__ import annotations

from typing import Any

from ferrule.graph import Builder, Checker, DType, TensorType, Value, le
from ferrule.graph.rules import composite, decomposition, shortcut, type_rule
from ferrule.ops.common import FLOATS, INDICES, Ints, cast, full, reshape, widen


def _like(check: Checker, x: Value, dtype: int | None) -> TensorType:
    check.choice("dtype", x.dtype if dtype is None else dtype, *FLOATS)
    return TensorType(DType(dtype or x.dtype), x.shape)


@type_rule("RandomUniformLike", random=True)
def uniform_type(
    check: Checker,
    x: Value,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> TensorType:
    return _like(check, x, dtype)


@type_rule("RandomNormalLike", random=True)
def normal_type(
    check: Checker,
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> TensorType:
    return _like(check, x, dtype)


@composite("RandomUniform", "RandomNormal", inline=True)
def of_shape(g: Builder, *, shape: Ints, **attributes: Any) -> Value:
    return g.emit(f"{g.check.op}Like", full(g, shape, 0, DType.FLOAT), **attributes)[0]


@composite("Bernoulli", inline=True)
def bernoulli(g: Builder, p: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    wide = widen(g, p)
    return cast(g, g.Less(g.RandomUniformLike(wide, seed=seed), wide), g.check.element_type(dtype or p.dtype))


@composite("Multinomial", inline=True)
def multinomial(g: Builder, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    g.check.choice("dtype", dtype, *INDICES)
    g.check.positive(sample_size=sample_size)
    batch, classes = g.check.rank(logits, 2)
    g.check.require(le(1, classes), "there are no classes to draw from")
    totals = g.CumSum(g.Softmax(reshape(g, cast(g, logits, DType.DOUBLE), [batch, 1, classes])), 2)
    draws = g.RandomUniformLike(full(g, [batch, sample_size, 1], 0, DType.DOUBLE), seed=seed)
    passed = g.LessOrEqual(totals, draws * g.ReduceMax(totals, [2]))
    return g.ReduceSum(cast(g, passed, DType(dtype)), [2], keepdims=0)


@type_rule("Dropout", random=True)
def dropout_type(
    check: Checker, x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int | None = None
) -> list[TensorType]:
    for setting in filter(None, (ratio, training_mode)):
        check.single(setting)
    return [x.tensor, TensorType(DType.BOOL, x.shape)]


@shortcut("Dropout")
def inactive_dropout(
    g: Builder, x: Value, ratio: Value | None = None, training_mode: Value | None = None, **_: object
) -> list[Value] | None:
    is_off = training_mode is None or training_mode.scalar() is False
    return [x, full(g, x.shape, True, DType.BOOL)] if is_off else None


@decomposition("Dropout")
def dropout(g: Builder, x: Value, ratio: Value | None, training_mode: Value, *, seed: int | None) -> list[Value]:
    wide = x if x.dtype is DType.DOUBLE else cast(g, x, DType.FLOAT)
    share = g.constant(0.5, wide.dtype) if ratio is None else reshape(g, cast(g, ratio, wide.dtype), [])
    share = g.Where(reshape(g, training_mode, []), share, 0)
    keep = g.LessOrEqual(share, g.RandomUniformLike(wide, seed=seed))
    return [cast(g, g.Where(keep, wide / (1 - share), 0), x.dtype), keep]
