"""Linear models and support vector machines."""

from __future__ import annotations

import itertools

import numpy as np

from ferrule.graph import Builder, Checker, DType, TensorType, Value
from ferrule.graph.rules import composite, type_rule
from ferrule.ops.common import Floats, Ints, Strings, cast, transpose
from ferrule.ops.linear import squared_distances
from ferrule.ops.ml.scores import as_rows, class_labels, classified, transformed


def _matrix(g: Builder, x: Value, name: str, numbers: Floats, rows: int) -> Value:
    """An attribute as rows that are as long as those of `x`."""
    if rows < 1 or len(numbers) % rows:
        g.check.fail(f"its {len(numbers)} {name} do not make {rows} rows")
    width = len(numbers) // rows
    g.check.equal(x.shape[1], width, "the input has {} features, but the model was fitted on {}", x.shape[1], width)
    return g.constant(np.array(numbers, x.dtype.numpy).reshape(rows, width))


def _affine(g: Builder, x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    y = x @ transpose(g, _matrix(g, x, "coefficients", coefficients, count), 1, 0)
    if len(intercepts) not in (0, count):
        g.check.fail(f"it has {len(intercepts)} intercepts for {count} targets")
    return y + g.constant(np.array(intercepts), x.dtype) if intercepts else y


@composite("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    y = _affine(g, as_rows(g, x), coefficients, intercepts, targets)
    return cast(g, transformed(g, y, post_transform), DType.FLOAT)


@composite("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    g: Builder,
    x: Value,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = class_labels(g.check, classlabels_ints, classlabels_strings)
    count = len(intercepts) or len(labels)
    scores = _affine(g, as_rows(g, x), coefficients, intercepts, count)
    if (count, len(labels)) == (1, 2):
        scores = g.Concat(-scores, scores, axis=1)
    g.check.equal(scores.shape[1], len(labels), "it has {} intercepts for {} labels", count, len(labels))
    return classified(g, scores, labels, post_transform)


def _kernel(g: Builder, x: Value, vectors: Value, kind: str, parameters: Floats) -> Value:
    g.check.choice("kernel_type", kind, "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind == "RBF":
        return g.Exp(cast(g, squared_distances(g, x, vectors), x.dtype) * -gamma)
    y = x @ transpose(g, vectors, 1, 0)
    return (
        y if kind == "LINEAR" else g.Pow(y * gamma + offset, degree) if kind == "POLY" else g.Tanh(y * gamma + offset)
    )


@composite("ai.onnx.ml.SVMRegressor")
def svm_regressor(
    g: Builder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Value:
    x = as_rows(g, x)
    if n_supports:
        x = _kernel(g, x, _matrix(g, x, "support_vectors", support_vectors, n_supports), kernel_type, kernel_params)
    y = _affine(g, x, coefficients, rho[:1], 1)
    y = g.Where(g.Less(0, y), g.constant(1, y.dtype), -1) if one_class else y
    return cast(g, transformed(g, y, post_transform), DType.FLOAT)


@composite("ai.onnx.ml.SVMClassifier")
def svm_classifier(
    g: Builder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> list[Value]:
    """With support vectors, each pair of classes has a score and a vote."""
    x = as_rows(g, x)
    labels = class_labels(g.check, classlabels_ints, classlabels_strings)
    classes = len(labels)
    vectors = sum(vectors_per_class)
    if not vectors:
        return classified(g, _affine(g, x, coefficients, rho[:1] * classes, classes), labels, post_transform)
    count = classes * (classes - 1) // 2
    if (len(vectors_per_class), len(rho), len(coefficients)) != (classes, count, (classes - 1) * vectors):
        g.check.fail(f"vectors_per_class, rho and coefficients do not fit {classes} classes")
    if min(vectors_per_class) < 0 or len(prob_a) != len(prob_b) or len(prob_a) not in (0, count):
        g.check.fail(f"vectors_per_class, prob_a and prob_b do not fit {classes} classes")
    x = cast(g, x, DType.DOUBLE)  # The terms of a score are large, and cancel.
    similarity = _kernel(g, x, _matrix(g, x, "support_vectors", support_vectors, vectors), kernel_type, kernel_params)

    # shares[n, i, k] is what the vectors of class i add to its score against the k-th other class.
    weights = np.array(coefficients, x.dtype.numpy).reshape(classes - 1, vectors).T
    bounds = itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))
    shares = g.Concat(*(g.Slice(similarity, [a], [b], [1]) @ g.constant(weights[a:b]) for a, b in bounds), axis=1)
    first, second = np.triu_indices(classes, 1)
    scores = g.Gather(shares, first * (classes - 1) + second - 1, axis=1)
    scores = scores + g.Gather(shares, second * (classes - 1) + first, axis=1) + g.constant(np.array(rho), x.dtype)
    winners = g.Where(g.Less(0, scores), first, second)
    none = g.Expand(0, [x.shape[0], classes])
    votes = g.ScatterElements(none, winners, g.Expand(1, winners.shape), axis=1, reduction="add")
    if prob_a:
        odds = scores * g.constant(np.array(prob_a), x.dtype) + g.constant(np.array(prob_b), x.dtype)
        scores = g.emit("ferrule.CouplePairs", g.Min(g.Max(g.Sigmoid(-odds), 1e-7), 1 - 1e-7), classes=classes)[0]
    elif classes == 2:
        scores = g.Concat(-scores, scores, axis=1)
    best = g.Gather(labels, g.ArgMax(votes, axis=1, keepdims=0))
    return [best, cast(g, transformed(g, scores, post_transform), DType.FLOAT)]


@type_rule("ferrule.CouplePairs")
def couple_pairs_type(check: Checker, pairs: Value, *, classes: int) -> TensorType:
    """The probability of each class, from that of `i` against `j` for each pair with `i < j`, as libsvm finds it."""
    check.positive(classes=classes)
    check.shape(pairs, check.rank(pairs, 2)[0], classes * (classes - 1) // 2)
    return TensorType(check.dtype(pairs, among=[DType.FLOAT, DType.DOUBLE]), [pairs.shape[0], classes])
