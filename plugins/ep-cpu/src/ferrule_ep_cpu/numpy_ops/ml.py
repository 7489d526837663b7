"""The primitives of classical machine learning."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.graph import Array, Constant, DType, Node
from ferrule.ops import class_labels, label_table
from ferrule_ep_cpu.numpy_ops.elementwise import cast
from ferrule_ep_cpu.numpy_ops.table import checker, kernel, prepared

# How many (row, tree) pairs walk at once, which bounds the memory.
_WALKS = 2**16


@prepared("ferrule.Forest")
def forest(node: Node, *, targets: int, aggregate: str, **tables: Constant) -> Callable[[Array], Array]:
    names = "roots", "features", "thresholds", "children", "nan_goes_high", "leaf_values", "leaf_columns"
    roots, features, thresholds, children, nan_goes_high, values, columns = (tables[name].read() for name in names)
    combine, start = {"sum": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}[aggregate]
    links = children.ravel()
    block = max(_WALKS // max(len(roots), 1), 1)

    def walk(x: Array) -> Array:
        at = np.tile(roots, len(x))
        flat = x.ravel()
        live = np.flatnonzero(at >= 0)
        while len(live):
            here = at[live]
            value = flat[live // len(roots) * x.shape[1] + features[here]]
            at[live] = here = links[2 * here + ((value > thresholds[here]) | (np.isnan(value) & nan_goes_high[here]))]
            live = live[here >= 0]
        leaves = ~at.reshape(len(x), len(roots))
        if values.shape[1] == targets:
            return combine.reduce(values[leaves], 1, np.float64, initial=start)
        y = np.full((len(x), targets), start)
        cells = columns[leaves][..., None] + np.arange(values.shape[1])
        combine.at(y, (np.arange(len(x))[:, None, None], cells), values[leaves].astype(np.float64))
        return y

    return lambda x: np.concatenate([walk(x[i : i + block]) for i in range(0, max(len(x), 1), block)])


@kernel("ferrule.CouplePairs")
def couple_pairs(node: Node, pairs: Array, *, classes: int) -> Array:
    """Method 2 of Wu, Lin and Weng (2004). Each row stops where libsvm would, which shows in the third digit."""
    first, second = np.triu_indices(classes, 1)
    r = np.zeros((len(pairs), classes, classes))
    r[:, first, second] = pairs
    r[:, second, first] = 1 - pairs
    q = -r * r.swapaxes(1, 2) + np.eye(classes) * (r * r).sum(1)[:, None]
    p = np.full((len(pairs), classes), 1 / classes)
    for _ in range(max(100, classes)):
        qp = np.einsum("nij,nj->ni", q, p)
        live = ~(np.abs(qp - (p * qp).sum(1, keepdims=True)).max(1) < 0.005 / classes)
        if not live.any():
            break
        for t in range(classes):
            step = live * ((p * qp).sum(1) - qp[:, t]) / q[:, t, t]
            p[:, t] += step
            p = p / (1 + step[:, None])
            qp = (qp + step[:, None] * q[:, t]) / (1 + step[:, None])
    return p


def _finder(keys: Array) -> Callable[[Array], Array]:
    """A function from elements to their last position in `keys`, or `len(keys)`."""
    if keys.dtype == object or not len(keys):
        get = {key: position for position, key in enumerate(keys)}.get
        return lambda x: np.fromiter(map(get, x.flat, itertools.repeat(len(keys))), np.intp, x.size).reshape(x.shape)
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]

    def find(x: Array) -> Array:
        place = np.searchsorted(ordered, x, "right") - 1
        found = ordered[place]
        return np.where((found == x) | (np.isnan(found) & np.isnan(x)), order[place], len(keys))

    return find


@prepared("ai.onnx.ml.LabelEncoder")
def label_encoder(node: Node, **attributes: Any) -> Callable[[Array], Array]:
    keys, values = label_table(checker(node), attributes)
    find = _finder(keys)
    return lambda x: values[find(x)]


@prepared("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(node: Node, *, cats_int64s: Any, cats_strings: Any, zeros: int) -> Callable[[Array], Array]:
    categories = class_labels(checker(node), cats_int64s, cats_strings)
    find = _finder(categories)

    def run(x: Array) -> Array:
        places = find(x if cats_strings else x.astype(np.int64))
        if not zeros and len(unknown := x.ravel()[places.ravel() == len(categories)]):
            shown = ", ".join(map(repr, categories[:10].tolist()))
            if len(categories) > 10:
                shown += ", ..."
            raise InvalidArgument(f"{node} was not fitted on the category {unknown[:1].item()!r}; it knows {shown}")
        y = np.zeros((x.size, len(categories)), np.float32)
        rows = np.flatnonzero(places < len(categories))
        y[rows, places.ravel()[rows]] = 1
        return y.reshape(*x.shape, len(categories))

    return run


@kernel("ai.onnx.ml.ZipMap")
def zip_map(node: Node, x: Array, *, classlabels_int64s: Any, classlabels_strings: Any) -> list[dict[Any, float]]:
    labels = classlabels_strings or classlabels_int64s
    x = np.atleast_2d(x)
    if len(x) <= len(labels):
        return [dict(zip(labels, row, strict=True)) for row in x.tolist()]
    # Copies of one dictionary need no growing, and filling them by column takes no bytecode for each row.
    maps = list(map(dict.copy, itertools.repeat(dict.fromkeys(labels, 0.0), len(x))))
    for label, column in zip(labels, x.T, strict=True):
        collections.deque(map(operator.setitem, maps, itertools.repeat(label), column.tolist()), maxlen=0)
    return maps


@kernel("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(node: Node, x: dict[Any, Any], *, int64_vocabulary: Any, string_vocabulary: Any) -> list[Any]:
    absent = "" if node.output.dtype is DType.STRING else 0
    return [[np.asarray(x.get(key, absent)).item() for key in string_vocabulary or int64_vocabulary]]


@kernel("ai.onnx.ml.CastMap")
def cast_map(node: Node, x: dict[int, Any], *, cast_to: str, map_form: str, max_map: int) -> Array:
    dtype = node.output.dtype
    keys = sorted(key for key in x if map_form == "DENSE" or 0 <= key < max_map)
    given = np.array([np.asarray(x[key]).item() for key in keys])
    given = given.astype(object if given.dtype.kind == "U" else np.float32)
    y = np.full((1, len(keys) if map_form == "DENSE" else max_map), "0" if dtype is DType.STRING else 0, dtype.numpy)
    y[0, slice(None) if map_form == "DENSE" else keys] = cast(node, given, to=dtype, saturate=1, round_mode="up")
    return y
