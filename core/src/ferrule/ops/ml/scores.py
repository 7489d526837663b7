"""What classifiers and regressors do before and after their own sums."""

from __future__ import annotations

import math

import numpy as np

from ferrule.graph import Array, Builder, Checker, DType, Value
from ferrule.ops.common import NUMBERS, Ints, Strings, cast, reshape

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_rows(g: Builder, x: Value) -> Value:
    """[samples, features] in float32 or float64. A vector is one sample."""
    g.check.dtype(x, among=NUMBERS)
    rows = x if len(g.check.rank(x, 1, 2)) == 2 else reshape(g, x, [1, x.size])
    return rows if x.dtype is DType.DOUBLE else cast(g, rows, DType.FLOAT)


def class_labels(check: Checker, numbers: Ints, strings: Strings) -> Array:
    if bool(numbers) == bool(strings):
        check.fail("its labels must be given either as integers or as strings")
    return np.array(strings, object) if strings else np.array(numbers, np.int64)


def transformed(g: Builder, scores: Value, transform: str) -> Value:
    g.check.choice("post_transform", transform, *TRANSFORMS)
    if transform == "SOFTMAX_ZERO":  # A score of zero stays zero.
        powers = g.Where(g.Less(1e-7, g.Abs(scores)), g.Exp(scores - g.ReduceMax(scores, [1])), 0)
        return powers / g.ReduceSum(powers, [1])
    if transform == "PROBIT":
        return _probit(g, scores)
    return scores if transform == "NONE" else g.Softmax(scores) if transform == "SOFTMAX" else g.Sigmoid(scores)


def _probit(g: Builder, p: Value) -> Value:
    """Winitzki's approximation of the inverse of erf, which is what the other runtimes compute."""
    x = p * 2 - 1
    a = 0.147
    log = g.Log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + log * 0.5
    return g.Sign(x) * g.Sqrt(g.Max(g.Sqrt(middle * middle - log / a) - middle, 0)) * math.sqrt(2)


def classified(g: Builder, scores: Value, labels: Array, transform: str) -> list[Value]:
    """The best label and the transformed scores."""
    best = g.Gather(labels, g.ArgMax(scores, axis=1, keepdims=0))
    return [best, cast(g, transformed(g, scores, transform), DType.FLOAT)]
