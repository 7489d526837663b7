"""The one primitive that every tree ensemble becomes, and the way from ONNX's seven kinds of split to its one."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

import numpy as np

from ferrule.graph import Array, Builder, Checker, Constant, DType, TensorType, Value, le
from ferrule.graph.rules import type_rule

# The most numbers in the table of leaves, and in one row of the result.
_LARGEST_TABLE = 2**31 - 1
_NO_MEMBERS = np.zeros(0)


@type_rule("ferrule.Forest")
def forest_type(
    check: Checker,
    x: Value,
    *,
    roots: Constant,
    features: Constant,
    thresholds: Constant,
    children: Constant,
    nan_goes_high: Constant,
    leaf_values: Constant,
    leaf_columns: Constant,
    targets: int,
    aggregate: str = "sum",
) -> TensorType:
    """For each row of `x`, [rows, features], walk every tree and combine the leaves into [rows, targets].

    A *link* is a node's number, or `~leaf` for a leaf. `roots`, int32[trees], are links. Node `n` looks at
    `v = row[features[n]]` (int32[nodes]) and follows the link `children[n, high]` (int32[nodes, 2]), where `high` is
    `v > thresholds[n]` (of `x`'s type, never NaN), or `nan_goes_high[n]` (bool[nodes]) if `v` is NaN. A child's number
    exceeds its parent's, so every walk ends. Nodes may share children; those of a tree lie together, level by level.

    Leaf `i` gives `leaf_values[i]` ([leaves, width], of `x`'s type) to the `width` columns from `leaf_columns[i]`
    (int32[leaves]). "sum" starts from 0, "min" from +inf and "max" from -inf. This rule checks every index.
    """
    dtype = check.dtype(x, among=[DType.FLOAT, DType.DOUBLE])
    rows, width = check.rank(x, 2)
    check.choice("aggregate", aggregate, "sum", "min", "max")
    nodes = features.size
    leaves, columns = leaf_values.shape
    expected = [
        (roots, DType.INT32, [roots.size]),
        (features, DType.INT32, [nodes]),
        (thresholds, dtype, [nodes]),
        (children, DType.INT32, [nodes, 2]),
        (nan_goes_high, DType.BOOL, [nodes]),
        (leaf_values, dtype, [leaves, columns]),
        (leaf_columns, DType.INT32, [leaves]),
    ]
    if any(table.type != TensorType(kind, shape) for table, kind, shape in expected):
        check.fail("the types and shapes of its tables do not fit together")
    links = children.read()
    if not (
        all(_within(table.read(), -leaves, nodes) for table in (roots, children))
        and ((links < 0) | (links > np.arange(nodes)[:, None])).all()
        and _within(leaf_columns.read(), 0, targets - columns + 1)
        and _within(features.read(), 0, 2**31)
        and not np.isnan(thresholds.read()).any()
        and 0 < targets <= _LARGEST_TABLE
    ):
        check.fail("its tables point outside themselves")
    needed = int(features.read().max(initial=-1)) + 1
    check.require(le(needed, width), "the input has {} features, but the trees read {}", width, needed)
    return TensorType(dtype, [rows, targets])


def _within(numbers: Array, low: int, high: int) -> bool:
    return not numbers.size or (low <= int(numbers.min()) and int(numbers.max()) < high)


class Mode(enum.IntEnum):
    LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)


@dataclass(frozen=True)
class Splits:
    """Interior nodes as ONNX has them. Links are as in `forest_type`, but nothing is checked or ordered yet."""

    features: Array
    modes: Array
    thresholds: Array
    on_true: Array
    on_false: Array
    nan_is_true: Array

    def with_copies(self, which: Array) -> Splits:
        """The nodes `which` once more, at the end."""
        return Splits(*(np.concatenate([column, column[which]]) for column in vars(self).values()))


@dataclass(frozen=True)
class Leaves:
    """Entry `i` gives `weights[i]` to the target `targets[i]` at the leaf `owners[i]`, one of `count`."""

    count: int
    owners: Array
    targets: Array
    weights: Array


def _expand_sets(check: Checker, splits: Splits, members: Array) -> Splits:
    """Each test for membership as a chain of tests for equality. A NaN in `members` ends a node's set."""
    heads = np.flatnonzero(splits.modes == Mode.MEMBER)
    if not len(heads):
        return splits
    members = members if len(members) and np.isnan(members[-1]) else np.append(members, np.nan)
    is_end = np.isnan(members)
    if is_end.sum() != len(heads):
        check.fail(f"membership_values has {is_end.sum()} sets for {len(heads)} nodes")
    # A node for each entry. That of a NaN equals nothing, and leads on to the false branch.
    first = len(splits.modes)
    owner = np.cumsum(is_end) - is_end
    result = splits.with_copies(heads[owner])
    result.thresholds[first:] = members
    result.on_false[first:][~is_end] = first + np.flatnonzero(~is_end) + 1
    result.on_false[heads] = first + np.searchsorted(owner, np.arange(len(heads)))
    result.thresholds[heads] = np.nan
    return replace(result, modes=np.where(result.modes == Mode.MEMBER, Mode.EQ, result.modes))


def _as_upper_bounds(splits: Splits, dtype: DType) -> tuple[Array, Array, Array, Array]:
    """The features, thresholds, children and `nan_goes_high` that choose exactly as `splits` do."""
    # Equality is "at most", and then "not less".
    equal = np.flatnonzero((splits.modes == Mode.EQ) | (splits.modes == Mode.NEQ))
    count = len(splits.modes)
    s = splits.with_copies(equal)
    differ = np.flatnonzero(s.modes == Mode.NEQ)
    s.on_true[differ], s.on_false[differ], s.nan_is_true[differ] = s.on_false[differ], s.on_true[differ], False
    s.modes[equal] = Mode.LEQ
    s.on_true[equal] = count + np.arange(len(equal))
    s.modes[count:] = Mode.GTE

    strict = np.isin(s.modes, (Mode.LT, Mode.GTE))
    true_is_high = np.isin(s.modes, (Mode.GT, Mode.GTE))
    with np.errstate(all="ignore"):
        bounds = s.thresholds.astype(dtype.numpy)
        too_high = np.where(strict, bounds >= s.thresholds, bounds > s.thresholds)
        bounds = np.where(too_high, np.nextafter(bounds, dtype.numpy.type(-np.inf)), bounds)
    # Where every number goes one way, that way becomes the low one, under a bound of infinity.
    never = np.isnan(s.thresholds)
    below_all = strict & (s.thresholds == -np.inf)
    true_is_high = (true_is_high ^ below_all) | never
    bounds[never | below_all] = np.inf
    children = np.stack([s.on_true, s.on_false], 1)
    return (
        s.features,
        bounds,
        np.where(true_is_high[:, None], children[:, ::-1], children),
        s.nan_is_true == true_is_high,
    )


def _parents_first(check: Checker, roots: Array, children: Array) -> Array:
    """An order of the nodes: tree by tree, and level by level."""
    waiting = np.bincount(children[children >= 0], minlength=len(children))
    tree = np.full(len(children), -1)
    level = np.zeros(len(children), np.intp)
    tree[roots[roots >= 0]] = np.flatnonzero(roots >= 0)
    ready = np.flatnonzero(waiting == 0)
    depth = 0
    while len(ready):
        level[ready] = depth
        depth = depth + 1
        parent, side = np.nonzero(children[ready] >= 0)
        reached = children[ready[parent], side]
        np.maximum.at(tree, reached, tree[ready[parent]])
        np.subtract.at(waiting, reached, 1)
        ready = np.unique(reached[waiting[reached] == 0])
    if waiting.any():
        check.fail("one of its trees has a cycle")
    return np.lexsort((level, tree))


def _leaf_table(check: Checker, leaves: Leaves, targets: int, aggregate: str) -> tuple[Array, Array]:
    if not _within(leaves.targets, 0, targets):
        check.fail(f"a leaf adds to a target outside its {targets} targets")
    columns = np.zeros(leaves.count, np.int64)
    columns[leaves.owners] = leaves.targets
    width = 1 if (columns[leaves.owners] == leaves.targets).all() else targets
    if leaves.count * width > _LARGEST_TABLE:
        check.fail(f"it has {leaves.count} leaves of {width} values; the limit is {_LARGEST_TABLE} values")
    columns *= width == 1
    combine, start = {"sum": (np.add, 0.0), "min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}[aggregate]
    values = np.full((leaves.count, width), start)
    combine.at(values, (leaves.owners, leaves.targets - columns[leaves.owners]), leaves.weights)
    return values, columns


def evaluate_forest(
    g: Builder,
    x: Value,
    roots: Array,
    splits: Splits,
    leaves: Leaves,
    targets: int,
    aggregate: str,
    members: Array = _NO_MEMBERS,
) -> Value:
    """`aggregate` may also be "average". A target that no leaf reaches is 0."""
    check = g.check
    if not all(_within(links, -leaves.count, len(splits.modes)) for links in (roots, splits.on_true, splits.on_false)):
        check.fail("one of its trees points to a node or a leaf that does not exist")
    if not _within(splits.features, 0, 2**31) or not _within(splits.modes, 0, len(Mode)):
        check.fail("a node has a negative feature or an unknown mode")
    splits = _expand_sets(check, splits, members)
    features, bounds, children, nan_goes_high = _as_upper_bounds(splits, x.dtype)
    order = _parents_first(check, roots, children)
    # Indexed by a link, this gives the new one: those of leaves count from the end, and stay as they are.
    renumber = np.concatenate([np.argsort(order), np.arange(-leaves.count, 0)]).astype(np.int32)
    combine = "sum" if aggregate == "average" else aggregate
    values, columns = _leaf_table(check, leaves, targets, combine)
    y = g.emit(
        "ferrule.Forest",
        x,
        roots=Constant.of(renumber[roots]),
        features=Constant.of(features[order], DType.INT32),
        thresholds=Constant.of(bounds[order]),
        children=Constant.of(renumber[children[order]]),
        nan_goes_high=Constant.of(nan_goes_high[order]),
        leaf_values=Constant.of(values, x.dtype),
        leaf_columns=Constant.of(columns, DType.INT32),
        targets=targets,
        aggregate=combine,
    )[0]
    if combine != "sum":
        return g.Where(g.Equal(y, np.inf if combine == "min" else -np.inf), 0, y)
    return y / max(len(roots), 1) if aggregate == "average" else y
