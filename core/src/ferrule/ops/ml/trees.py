"""Reads ONNX's three tree ensembles."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ferrule.graph import Array, Builder, Checker, Constant, DType, Value
from ferrule.graph.rules import composite
from ferrule.ops.common import Ints, Strings, cast
from ferrule.ops.ml.forest import Leaves, Mode, Splits, evaluate_forest
from ferrule.ops.ml.scores import TRANSFORMS, as_rows, class_labels, classified, transformed

_LEAF = -1
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{mode.name}": int(mode) for mode in Mode if mode is not Mode.MEMBER}

# Hit rates only hint at the likelier branch.
_SPLITS = frozenset(
    f"nodes_{name}"
    for name in ("featureids", "modes", "truenodeids", "falsenodeids", "missing_value_tracks_true", "hitrates")
)
_BY_IDS = _SPLITS | {"nodes_treeids", "nodes_nodeids", "nodes_values", "base_values"}
_BY_IDS |= {"nodes_values_as_tensor", "nodes_hitrates_as_tensor", "base_values_as_tensor"}
_LEAF_COLUMNS = ("ids", "treeids", "nodeids", "weights", "weights_as_tensor")
_OF_REGRESSOR = _BY_IDS | {f"target_{name}" for name in _LEAF_COLUMNS}
_OF_CLASSIFIER = _BY_IDS | {f"class_{name}" for name in _LEAF_COLUMNS}
_OF_ENSEMBLE = _SPLITS | {"nodes_splits", "nodes_trueleafs", "nodes_falseleafs", "membership_values"}
_OF_ENSEMBLE |= {"tree_roots", "leaf_targetids", "leaf_weights"}


class _Columns:
    """Attributes as vectors, whether they are lists or tensors."""

    def __init__(self, check: Checker, attributes: dict[str, Any], known: frozenset[str]) -> None:
        if unknown := attributes.keys() - known:
            check.fail(f"it has no attribute '{min(unknown)}'")
        self.check = check
        self.attributes = attributes

    def read(self, name: str, dtype: type = np.int64, length: int | None = None, *, optional: bool = False) -> Array:
        given = self.attributes.get(f"{name}_as_tensor", self.attributes.get(name, ()))
        column: Array = np.array(given.read() if isinstance(given, Constant) else given, dtype).reshape(-1)
        if length is not None and optional and not len(column):
            return np.zeros(length, dtype)
        if length is not None and len(column) != length:
            self.check.fail(f"the attribute '{name}' has {len(column)} entries, but must have {length}")
        return column


def _by_ids(columns: _Columns, prefix: str) -> tuple[Array, Splits, Leaves]:
    """Before version 5, leaves are among the nodes, and a node is known by the ids of its tree and itself."""
    check = columns.check
    read = columns.read
    names = columns.attributes.get("nodes_modes", ())
    for name in set(names):
        check.choice("nodes_modes", name, *_MODES)
    modes = np.array([_MODES[name] for name in names], np.int64)
    count = len(names)
    trees = read("nodes_treeids", length=count)
    ids = read("nodes_nodeids", length=count)
    inner = modes != _LEAF
    links = np.where(inner, np.cumsum(inner) - 1, ~(np.cumsum(~inner) - 1))

    def key(tree: Array, node: Array) -> Array:
        if max(np.abs(tree).max(initial=0), np.abs(node).max(initial=0)) >= 2**31:
            check.fail("the id of a tree or a node is 2**31 or more")
        return tree * 2**32 + node

    known, first = np.unique(key(trees, ids), return_index=True)
    if len(known) != count or not count:
        check.fail("two nodes of one tree have the same id" if count else "it has no nodes")

    def find(tree: Array, node: Array) -> Array:
        wanted = key(tree, node)
        place = np.minimum(np.searchsorted(known, wanted), count - 1)
        for lost in np.flatnonzero(known[place] != wanted)[:1]:
            check.fail(f"tree {tree[lost]} points to its node {node[lost]}, which does not exist")
        return links[first[place]]

    splits = Splits(
        read("nodes_featureids", length=count)[inner],
        modes[inner],
        read("nodes_values", np.float64, count)[inner],
        find(trees[inner], read("nodes_truenodeids", length=count)[inner]),
        find(trees[inner], read("nodes_falsenodeids", length=count)[inner]),
        read("nodes_missing_value_tracks_true", bool, count, optional=True)[inner],
    )
    targets = read(f"{prefix}_ids")
    owners = find(read(f"{prefix}_treeids", length=len(targets)), read(f"{prefix}_nodeids", length=len(targets)))
    weights = read(f"{prefix}_weights", np.float64, len(targets))
    at_leaf = owners < 0
    leaves = Leaves(int((~inner).sum()), ~owners[at_leaf], targets[at_leaf], weights[at_leaf])
    # A tree's root is its first node that is no other's child. A tree with none has a cycle, which is found later.
    is_child = np.isin(links, np.concatenate([splits.on_true, splits.on_false]))
    order = np.lexsort((is_child, trees))
    return links[order[np.unique(trees[order], return_index=True)[1]]], splits, leaves


def _plus_base(g: Builder, y: Value, base: Array) -> Value:
    if len(base) not in (0, 1, y.shape[1]):
        g.check.fail(f"it has {len(base)} base values for {y.shape[1]} targets")
    return y + g.constant(base, y.dtype) if len(base) else y


@composite("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regressor(
    g: Builder,
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **tables: Any,
) -> Value:
    g.check.choice("aggregate_function", aggregate_function, "AVERAGE", "SUM", "MIN", "MAX")
    columns = _Columns(g.check, tables, _OF_REGRESSOR)
    y = evaluate_forest(g, as_rows(g, x), *_by_ids(columns, "target"), n_targets, aggregate_function.lower())
    return cast(
        g, transformed(g, _plus_base(g, y, columns.read("base_values", np.float64)), post_transform), DType.FLOAT
    )


@composite("ai.onnx.ml.TreeEnsembleClassifier")
def tree_classifier(
    g: Builder,
    x: Value,
    *,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **tables: Any,
) -> list[Value]:
    x = as_rows(g, x)
    columns = _Columns(g.check, tables, _OF_CLASSIFIER)
    labels = class_labels(g.check, classlabels_int64s, classlabels_strings)
    roots, splits, leaves = _by_ids(columns, "class")
    base = columns.read("base_values", np.float64)
    if len(labels) != 2 or len(np.unique(leaves.targets)) != 1:
        scores = _plus_base(g, evaluate_forest(g, x, roots, splits, leaves, len(labels), "sum"), base)
        return classified(g, scores, labels, post_transform)
    # With two classes, converters keep only the second one's score: a probability, or else a margin.
    leaves = replace(leaves, targets=np.zeros_like(leaves.targets))
    score = _plus_base(g, evaluate_forest(g, x, roots, splits, leaves, 1, "sum"), base[-1:])
    is_probability = post_transform in ("NONE", "PROBIT") and (leaves.weights >= 0).all()
    return classified(g, g.Concat(1 - score if is_probability else -score, score, axis=1), labels, post_transform)


@composite("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    g: Builder, x: Value, *, n_targets: int = 1, aggregate_function: int = 1, post_transform: int = 0, **tables: Any
) -> Value:
    g.check.choice("aggregate_function", aggregate_function, 0, 1, 2, 3)
    g.check.choice("post_transform", post_transform, *range(len(TRANSFORMS)))
    read = _Columns(g.check, tables, _OF_ENSEMBLE).read
    modes = read("nodes_modes")
    targets = read("leaf_targetids")
    roots = read("tree_roots")
    count = len(modes)
    ids = [read(f"nodes_{side}nodeids", length=count) for side in ("true", "false")]
    if min(numbers.min(initial=0) for numbers in (*ids, roots)) < 0:
        g.check.fail("one of its trees points to a node or a leaf that does not exist")
    on_true, on_false = (
        np.where(read(f"nodes_{side}leafs", bool, count), ~numbers, numbers)
        for side, numbers in zip(("true", "false"), ids, strict=True)
    )
    splits = Splits(
        read("nodes_featureids", length=count),
        modes,
        read("nodes_splits", np.float64, count),
        on_true,
        on_false,
        read("nodes_missing_value_tracks_true", bool, count, optional=True),
    )
    leaves = Leaves(len(targets), np.arange(len(targets)), targets, read("leaf_weights", np.float64, len(targets)))
    aggregate = ("average", "sum", "min", "max")[aggregate_function]
    y = evaluate_forest(
        g, as_rows(g, x), roots, splits, leaves, n_targets, aggregate, read("membership_values", np.float64)
    )
    return cast(g, transformed(g, y, TRANSFORMS[post_transform]), x.dtype)
