"""Matrix products."""

from __future__ import annotations

import re
from collections import Counter

from ferrule.graph import Builder, Checker, Dim, DType, Shape, TensorType, Value, dims
from ferrule.graph.rules import composite, decomposition, type_rule
from ferrule.ops.common import (
    BYTES,
    FLOATS,
    NUMBERS,
    cast,
    expand,
    move_axis,
    positions,
    reshape,
    transpose,
    widen,
    with_size,
)


def product_shape(check: Checker, a: Shape, b: Shape) -> Shape:
    if not a or not b:
        check.fail("a scalar cannot be a factor of a matrix product")
    check.equal(a[-1], b[-min(len(b), 2)], "the shapes {} and {} cannot be multiplied", a, b)
    return (*check.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


@type_rule("MatMul")
def matmul_type(check: Checker, a: Value, b: Value) -> TensorType:
    return TensorType(check.dtype(a, b, among=NUMBERS), product_shape(check, a.shape, b.shape))


@type_rule("MatMulInteger")
def matmul_integer_type(
    check: Checker, a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> TensorType:
    """A zero point of rank 1 has one element, or one for each row of `a` or column of `b`."""
    check.dtype(a, a_zero_point, among=BYTES)
    check.dtype(b, b_zero_point, among=BYTES)
    shape = product_shape(check, a.shape, b.shape)
    if a_zero_point is not None and a_zero_point.size != 1:
        column = (*a_zero_point.shape, 1) if a_zero_point.rank == 1 else a_zero_point.shape
        check.broadcasts(column, with_size(a.shape, -1, 1))
    if b_zero_point is not None and b_zero_point.size != 1:
        check.broadcasts(b_zero_point.shape, with_size(b.shape, -2, 1))
    return TensorType(DType.INT32, shape)


@type_rule("Gemm")
def gemm_type(
    check: Checker,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> TensorType:
    left = (*a.shape[:-2], *a.shape[-2:][::-1]) if transA else a.shape
    shape = product_shape(check, left, check.rank(b, 2)[:: -1 if transB else 1])
    if c is not None:
        check.broadcasts(c.shape, shape)
    return TensorType(check.dtype(a, b, c, among=NUMBERS), shape)


def scaled(g: Builder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS else cast(g, cast(g, x, DType.DOUBLE) * factor, x.dtype)


@decomposition("Gemm")
def gemm(
    g: Builder, a: Value, b: Value, c: Value | None, *, alpha: float, beta: float, transA: int, transB: int
) -> Value:
    left = move_axis(g, a, -1, -2) if transA and a.rank > 1 else a
    right = transpose(g, b, 1, 0) if transB else b
    # A 16-bit product may overflow before alpha scales it.
    product = left @ right if alpha == 1 else cast(g, scaled(g, widen(g, left) @ widen(g, right), alpha), a.dtype)
    return product if c is None or beta == 0 else product + scaled(g, c, beta)


@composite("GroupedMatMul")
def grouped_matmul(
    g: Builder, x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    rows, depth = g.check.rank(x, 2)
    _, picks = g.check.rank(groups, 2)
    g.check.shape(groups, rows, picks)
    g.check.rank(weights, 3)
    weights = transpose(g, weights, 0, 2, 1) if transB else weights
    count, _, width = weights.shape
    # Each row meets every group, and keeps the chosen ones: copying a matrix for each row would cost more.
    every = transpose(g, reshape(g, x, [1, rows, depth]) @ weights, 1, 0, 2)
    if bias is not None:
        g.check.shape(bias, count, width)
        every = every + bias
    return g.GatherND(every, reshape(g, groups, [rows, picks, 1]), batch_dims=1)


@type_rule("Det")
def det_type(check: Checker, x: Value) -> TensorType:
    check.equal(x.shape[check.axis(-2, x.rank)], x.shape[-1], "the matrices in {} are not square", x.shape)
    return TensorType(check.dtype(x, among=FLOATS), x.shape[:-2])


def _parse_equation(check: Checker, equation: str, inputs: tuple[Value, ...]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input and of the result. The axes under an ellipsis are ".1", ".2" and so on, from the end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs) or not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", t) for t in [*terms, right]):
        check.fail(f"{equation!r} is not an equation for {len(inputs)} inputs")

    def labels(term: str, hidden: int) -> list[str]:
        head, dots, tail = term.partition("...")
        return [*head, *(f".{i}" for i in range(hidden if dots else 0, 0, -1)), *tail]

    operands = [labels(term, x.rank - len(term) + 3) for term, x in zip(terms, inputs, strict=True)]
    for found, x in zip(operands, inputs, strict=True):
        check.rank(x, len(found))
    counts = Counter(label for found in operands for label in found)
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and label.isalpha()))
    result = labels(right, sum(not label.isalpha() for label in counts))
    if len(set(result)) != len(result) or not counts.keys() >= set(result):
        check.fail(f"the result of {equation!r} repeats a label, or has one that no input has")
    return operands, result


def _take_diagonals(g: Builder, x: Value, labels: list[str]) -> tuple[Value, list[str]]:
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        a, b = [axis for axis, label in enumerate(labels) if label == twice][:2]
        size = g.check.equal(x.shape[a], x.shape[b], "the label '{}' has two sizes in the shape {}", twice, x.shape)
        others = [axis for axis in range(x.rank) if axis not in (a, b)]
        flat = reshape(g, transpose(g, x, *others, a, b), [*(x.shape[axis] for axis in others), size * size])
        x = g.Gather(flat, positions(g, size) * (size + 1), axis=-1)
        labels = [*(labels[axis] for axis in others), twice]
    return x, labels


def _keep_only(g: Builder, x: Value, labels: list[str], wanted: set[str]) -> tuple[Value, list[str]]:
    gone = [axis for axis, label in enumerate(labels) if label not in wanted]
    return g.ReduceSum(x, gone, keepdims=0) if gone else x, [label for label in labels if label in wanted]


def _contract(
    g: Builder, a: Value, left: list[str], b: Value, right: list[str], needed: set[str]
) -> tuple[Value, list[str]]:
    batch = [label for label in left if label in right and label in needed]
    summed = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    of_a = dict(zip(left, a.shape, strict=True))
    of_b = dict(zip(right, b.shape, strict=True))
    depth = {label: g.check.broadcast([of_a[label]], [of_b[label]])[0] for label in summed}

    def matrices(x: Value, labels: list[str], size: dict[str, Dim], first: list[str], second: list[str]) -> Value:
        x = transpose(g, expand(g, x, [size[label] for label in labels]), *map(labels.index, batch + first + second))
        sides = [dims.product(size[label] for label in group) for group in (first, second)]
        return reshape(g, x, [*x.shape[: len(batch)], *sides])

    a = matrices(a, left, of_a | depth, rows, summed)
    b = matrices(b, right, of_b | depth, summed, columns)
    product = a @ b if summed else a * b
    shape = [*product.shape[:-2], *(of_a[label] for label in rows), *(of_b[label] for label in columns)]
    return reshape(g, product, shape), batch + rows + columns


@composite("Einsum")
def einsum(g: Builder, first: Value, *others: Value, equation: str) -> Value:
    inputs = (first, *others)
    g.check.dtype(*inputs, among=NUMBERS)
    operands, result = _parse_equation(g.check, equation, inputs)
    x, labels = _take_diagonals(g, widen(g, first), operands[0])
    for position, other in enumerate(others, 1):
        needed = set(result).union(*operands[position + 1 :])
        y, theirs = _keep_only(g, *_take_diagonals(g, widen(g, other), operands[position]), needed | set(labels))
        x, labels = _contract(g, *_keep_only(g, x, labels, needed | set(theirs)), y, theirs, needed)
    x, labels = _keep_only(g, x, labels, set(result))
    return cast(g, transpose(g, x, *map(labels.index, result)), first.dtype)


def squared_distances(g: Builder, a: Value, b: Value) -> Value:
    """Between each row of `a` and each row of `b`. In float64, since the three terms cancel for near points."""
    g.check.shape(b, g.check.rank(b, 2)[0], g.check.rank(a, 2)[1])
    a = cast(g, a, DType.DOUBLE)
    b = transpose(g, cast(g, b, DType.DOUBLE), 1, 0)
    return g.Max(g.ReduceSumSquare(a, [1]) + g.ReduceSumSquare(b, [0]) - (a @ b) * 2, 0)
