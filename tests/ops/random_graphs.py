"""Random valid graphs, and feeds for them, as functions of a seed.

Each step adds an operator, or a pattern that a rewrite looks for, with one of its details sometimes changed.
Inputs are small multiples of 1/4, so most arithmetic is exact. A result that two correct programs may round
differently is marked, and never feeds an operator that would magnify the difference.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from ops.harness import make_model

Shape = tuple[int | str, ...]  # Sizes with the same name are equal.

SYMBOLS = ("n", "m", "k")
FIXED_SIZES = (1, 1, 2, 3, 4, 5, 8, 17, 33, 70)
MOST_ELEMENTS = 30_000
REALS = ("float32",) * 7 + ("float64",)
WHOLES = ("int64", "int64", "int32", "int32", "int8", "uint8")
TYPES = REALS + WHOLES[1:5] + WHOLES[:1] + WHOLES[5:] + ("bool",)


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: Shape
    exact: bool = True

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_real(self) -> bool:
        return self.dtype in REALS


def without(shape: Shape, axis: int, *sizes: int | str) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def bulk(shape: Shape) -> int:
    return math.prod(size if isinstance(size, int) else 12 for size in shape)


def numbers(rng: np.random.Generator, dtype: str, shape: Sequence[int], *, wild: bool = False) -> np.ndarray:
    """With `wild`, some are NaN, infinite, or at the ends of their type."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.6)
    real = dtype in REALS
    x = np.asarray(rng.integers(-8, 9, shape) / (4 if real else 1)).astype(dtype if real else np.int64).astype(dtype)
    edges = [np.nan, np.inf, -np.inf, -0.0] if real else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    if wild and x.size:
        x.flat[rng.integers(0, x.size, 2)] = rng.choice(np.array(edges, dtype), 2)
    return x


class RandomGraph:
    def __init__(self, seed: int) -> None:
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick = self.random.choice
        self.nodes, self.initializers, self.inputs, self.made, self.count = [], [], [], [], 0
        for _ in range(self.random.randint(2, 9)):
            self.pick(STEPS)(self)
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [x for x in self.made if x.name not in read or self.chance(0.1)]

    def model(self) -> bytes:
        inputs = [
            helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape)
            for x in self.inputs
        ]
        return make_model(self.nodes, inputs, [x.name for x in self.outputs], self.initializers, 23)

    def feeds(self, *, empty: bool = False, wild: bool = False) -> dict[str, np.ndarray]:
        sizes = {name: self.pick((1, 2, 3, 6, 7, 16, 19)) for name in SYMBOLS}
        if empty:
            sizes[self.pick(SYMBOLS)] = 0
        return {x.name: numbers(self.rng, x.dtype, [sizes.get(d, d) for d in x.shape], wild=wild) for x in self.inputs}

    def chance(self, probability: float = 0.5) -> bool:
        return self.random.random() < probability

    def usually(self, usual: Any, *others: Any) -> Any:
        return usual if self.chance(0.8) else self.pick(others)

    def name(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def size(self) -> int | str:
        return self.pick(SYMBOLS) if self.chance(0.4) else self.pick(FIXED_SIZES)

    def axis(self, x: Tensor) -> int:
        return self.random.randrange(-x.rank, x.rank)

    def constant(self, data: Any, dtype: str = "int64") -> Tensor:
        array = np.asarray(data, dtype)
        self.initializers.append(numpy_helper.from_array(array, self.name("c")))
        return Tensor(self.initializers[-1].name, dtype, array.shape)

    def weight(self, dtype: str, *shape: int) -> Tensor:
        return self.constant(numbers(self.rng, dtype, shape), dtype)

    def leaf(self, dtype: str, shape: Shape) -> Tensor:
        """A constant or an input. A size that is derived from others becomes 1."""
        shape = tuple(size if isinstance(size, int) or size in SYMBOLS else 1 for size in shape)
        if all(isinstance(size, int) for size in shape) and self.chance(0.6):
            return self.weight(dtype, *shape)
        self.inputs.append(Tensor(self.name("x"), dtype, shape))
        return self.inputs[-1]

    def any(self, types: Sequence[str] = TYPES, ranks: Sequence[int] = range(5), wanted: Any = None) -> Tensor:
        """Mostly a recent result, so that operators form chains and share intermediates."""

        def fits(x: Tensor) -> bool:
            return x.dtype in types and x.rank in ranks and bulk(x.shape) <= MOST_ELEMENTS and (not wanted or wanted(x))

        known = [x for x in self.inputs + self.made if fits(x)]
        if known and self.chance(0.93):
            return known[-1] if self.chance(0.7) else self.pick(known)
        while not fits(
            x := Tensor(self.name("x"), self.pick(types), tuple(self.size() for _ in range(self.pick(ranks))))
        ):
            pass
        self.inputs.append(x)
        return x

    def exact(self, types: Sequence[str] = TYPES, ranks: Sequence[int] = range(5), wanted: Any = None) -> Tensor:
        return self.any(types, ranks, lambda x: x.exact and (not wanted or wanted(x)))

    def partner(self, x: Tensor, dtype: str | None = None, *, fresh: bool = False) -> Tensor:
        """Something exact that broadcasts to `x`."""
        dtype = dtype or x.dtype
        known = [y for y in self.inputs + self.made if y.dtype == dtype and y.exact and _broadcasts(y.shape, x.shape)]
        if known and not fresh and self.chance():
            return self.pick(known)
        return self.leaf(dtype, tuple(self.usually(size, 1) for size in x.shape[self.random.randint(0, x.rank) :]))

    def add(self, op: str, *inputs: Any, like: Tensor | None = None, attributes: Any = None, **changes: Any) -> Tensor:
        """The result is as `like`, or the first input, but for `changes`. A float becomes a constant of that type."""
        like = like or inputs[0]
        operands = [
            x
            if x is None or isinstance(x, Tensor)
            else self.constant(x, like.dtype if isinstance(x, float) else "int64")
            for x in inputs
        ]
        result = replace(like, **{"name": self.name("v"), "exact": all(x.exact for x in operands if x)} | changes)
        names = [x.name if x else "" for x in operands]
        self.nodes.append(helper.make_node(op, names, [result.name], f"{op}_{result.name}", **(attributes or {})))
        self.made.append(result)
        return result


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


STEPS: list[Callable[[RandomGraph], Any]] = []
NUMBERS, SOME_AXES = REALS + WHOLES, range(1, 5)


def step(weight: int = 1) -> Callable[[Any], Any]:
    return lambda function: STEPS.extend([function] * weight) or function


def fixed_last(x: Tensor) -> bool:
    return isinstance(x.shape[-1], int)


def tame(g: RandomGraph, x: Tensor) -> Tensor:
    return g.add("Clip", x, -4.0, 4.0)


def finite(g: RandomGraph, x: Tensor) -> Tensor:
    return x if x.name[0] == "c" else tame(g, g.add("Where", g.add("IsNaN", x, dtype="bool"), 0.0, x, like=x))


@step(5)
def arithmetic(g):
    x = g.any(NUMBERS)
    y = (
        g.partner(x)
        if g.chance(0.8)
        else g.constant(np.full([1] * g.random.randint(0, x.rank), g.pick((0, 1))), x.dtype)
    )
    y = y if x.exact else tame(g, y)  # Infinity tells a tiny number from zero.
    g.add(g.pick(("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max")), *g.random.sample([x, y], 2), like=x)


@step()
def outer_broadcast(g):
    x = g.any(NUMBERS, range(4), lambda x: bulk(x.shape) < 500)
    shape = (g.size(), *(g.pick((1, 3, "n")) if size == 1 else 1 for size in x.shape))
    result = (shape[0], *(b if a == 1 else a for a, b in zip(x.shape, shape[1:], strict=True)))
    g.add(g.pick(("Add", "Mul")), x, g.leaf(x.dtype, shape), shape=result)


@step(2)
def division(g):
    x = g.exact(NUMBERS)
    y = g.partner(x, fresh=True)
    if x.is_real:
        return g.add("Div", x, y, exact=False)
    y = g.add("Add", y, g.add("Cast", g.add("Equal", y, 0.0, dtype="bool"), dtype=x.dtype, attributes=_to(x.dtype)))
    op, attributes = g.pick((("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})))
    return g.add(op, x, y, attributes=attributes)


@step(3)
def smooth_function(g):
    x = g.any(REALS)
    op = g.pick(("Tanh", "Sigmoid", "Erf", "Gelu", "Softplus", "HardSwish", "Elu", "LeakyRelu", "Softsign", "Atan"))
    g.add(op, x, exact=False)


@step()
def steep_function(g):
    x = g.exact(REALS)
    op = g.pick(("Sqrt", "Log", "Exp", "Sin", "Cos", "Pow"))
    g.add(op, tame(g, x), *([g.pick((2.0, 3.0, 0.0, 1.0, 1.5))] if op == "Pow" else []), exact=False)


@step(2)
def exact_function(g):
    x = g.exact(REALS + WHOLES[:5])
    g.add(g.pick(("Neg", "Abs", "Relu", "Sign", *(("Floor", "Ceil", "Round") * x.is_real))), x)


@step(2)
def selection(g):
    x = g.exact(NUMBERS)
    op = g.pick(("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"))
    condition = (
        g.add("IsNaN", x, dtype="bool") if x.is_real and g.chance(0.2) else g.add(op, x, g.partner(x), dtype="bool")
    )
    if g.chance(0.3):
        condition = g.add(g.pick(("And", "Or", "Xor")), g.add("Not", condition), g.partner(condition))
    g.add("Where", condition, *g.random.sample([x, g.partner(x)], 2), like=x)


@step()
def bits(g):
    x = g.any(WHOLES)
    g.add(g.pick(("BitwiseAnd", "BitwiseOr", "BitwiseXor")), g.add("BitwiseNot", x), g.partner(x))


def _to(dtype: str) -> dict[str, int]:
    return {"to": helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}


@step(2)
def cast(g):
    x, dtype = g.exact(), g.pick(TYPES)
    if x.is_real and dtype in WHOLES:  # Out of range is undefined.
        x = g.add("Abs", finite(g, x))
    elif x.dtype in WHOLES and dtype in REALS:  # Huge numbers would make sums inexact.
        x = g.add("Mod", x, 7.0)
    g.add("Cast", x, dtype=dtype, attributes=_to(dtype))


@step(3)
def transpose(g):
    x = g.any(ranks=range(2, 5))
    perm = g.random.sample(range(x.rank), x.rank)
    g.add("Transpose", x, shape=tuple(x.shape[axis] for axis in perm), attributes={"perm": perm})


def size_of(g: RandomGraph, x: Tensor, start: int, end: int) -> Tensor:
    return g.add("Shape", x, dtype="int64", shape=(end - start,), exact=True, attributes={"start": start, "end": end})


@step(3)
def reshape(g):
    """Through the arithmetic on sizes that exporters write."""
    x = g.any(ranks=SOME_AXES)
    axis = g.random.randrange(x.rank)
    size, end = x.shape[axis], axis + 1
    if isinstance(size, int) and size % 2 == 0:
        sizes = g.pick(((2, size // 2), (size // 2, 2)))
        middle = g.constant(sizes)
    elif end < x.rank:
        pair, end = x.shape[axis : axis + 2], axis + 2
        sizes = (math.prod(pair) if all(isinstance(n, int) for n in pair) else g.name("d"),)
        middle = g.add("Mul", size_of(g, x, axis, axis + 1), size_of(g, x, axis + 1, end))
    else:
        return g.add("Unsqueeze", x, [axis], shape=without(x.shape, axis, 1, size))
    shape = (*x.shape[:axis], *sizes, *x.shape[end:])
    pieces = size_of(g, x, 0, axis), middle, size_of(g, x, end, x.rank)
    target = g.add("Concat", *pieces, shape=(len(shape),), attributes={"axis": 0})
    return g.add("Reshape", x, target, shape=shape, attributes={"allowzero": 1})


@step(3)
def slice_(g):
    x = g.any(ranks=SOME_AXES)
    axis, stride = g.axis(x), g.usually(1, 2, 3, -1, -2)
    start, end = g.pick((0, 0, 1, 2, -1, -3)), g.pick((1, 3, -1, 2**63 - 1, 2**63 - 1))
    if stride < 0:
        start, end = g.pick((-1, 2, 100)), g.pick((0, -(2**63)))
    size = x.shape[axis]
    size = len(range(size)[start:end:stride]) if isinstance(size, int) else g.name("d")
    g.add("Slice", x, [start], [end], [axis], [stride], shape=without(x.shape, axis, size))


@step(2)
def concat(g):
    x = g.any(ranks=SOME_AXES)
    axis, parts = g.axis(x), [x, g.add("Identity", x) if x.dtype == "bool" else g.add("Add", x, g.partner(x))]
    if all(isinstance(size, int) or size in SYMBOLS for size in x.shape):
        parts.append(g.leaf(x.dtype, without(x.shape, axis, g.usually(g.size(), 0))))
    sizes = [part.shape[axis] for part in parts]
    size = sum(sizes) if all(isinstance(n, int) for n in sizes) else g.name("d")
    g.add("Concat", *g.random.sample(parts, len(parts)), shape=without(x.shape, axis, size), attributes={"axis": axis})


@step()
def pad(g):
    x = g.any(NUMBERS, SOME_AXES)
    axis, pads = g.axis(x), [g.pick((0, 1, 2)), g.pick((0, 1, 2))]
    size, mode = x.shape[axis], "constant"
    if isinstance(size, int) and size > 2:
        mode = g.pick(("constant", "edge", "reflect", "wrap"))
        pads[0] = g.usually(pads[0], -1) if mode == "constant" else pads[0]
    shape = without(x.shape, axis, size + sum(pads) if isinstance(size, int) else g.name("d"))
    g.add("Pad", x, pads, g.pick((None, 0.0, 3.0)), [axis], shape=shape, attributes={"mode": mode})


@step()
def tile_or_expand(g):
    x = g.any(ranks=range(1, 4))
    axis, times = g.axis(x), g.pick((1, 2, 3))
    if g.chance():
        return g.add("Expand", x, [times] + [1] * x.rank, shape=(times, *x.shape))
    size = x.shape[axis] * times if isinstance(x.shape[axis], int) else g.name("d")
    return g.add("Tile", x, without((1,) * x.rank, axis, times), shape=without(x.shape, axis, size))


def with_fixed_axis(g: RandomGraph, types: Sequence[str], *, exact: bool = False) -> tuple[Tensor, int, int]:
    def fixed(x: Tensor) -> list[int]:
        return [axis for axis in range(-x.rank, x.rank) if isinstance(x.shape[axis], int) and x.shape[axis]]

    x = (g.exact if exact else g.any)(types, SOME_AXES, fixed)
    axis = g.pick(fixed(x))
    return x, axis, x.shape[axis]


def indices(g: RandomGraph, size: int, shape: Shape) -> Tensor:
    return g.add("Mod", g.leaf(g.pick(WHOLES[:3]), shape), float(size), attributes={"fmod": 1})


@step(3)
def gather(g):
    x, axis, size = with_fixed_axis(g, TYPES)
    chosen = indices(g, size, tuple(g.size() for _ in range(g.pick((0, 1, 1)))))
    g.add("Gather", x, chosen, shape=without(x.shape, axis, *chosen.shape), attributes={"axis": axis})


@step(2)
def gather_or_scatter_elements(g):
    x, axis, size = with_fixed_axis(g, NUMBERS)
    if any(isinstance(d, str) and d not in SYMBOLS for d in x.shape):
        return g.add("Identity", x)
    chosen = indices(g, size, without(x.shape, axis, g.pick((1, 3, "k"))))
    if g.chance():
        return g.add("GatherElements", x, chosen, shape=chosen.shape, attributes={"axis": axis})
    attributes = {"axis": axis, "reduction": g.pick(("add", "max", "min"))}
    return g.add("ScatterElements", x, chosen, g.leaf(x.dtype, chosen.shape), attributes=attributes)


@step()
def gather_and_scatter_rows(g):
    x = g.any(NUMBERS, SOME_AXES, lambda x: isinstance(x.shape[0], int) and x.shape[0] > 1)
    rows = g.add("GatherND", x, indices(g, x.shape[0], (2, 1)), shape=(2, *x.shape[1:]))
    g.add("ScatterND", x, [[-1], [0]], rows, attributes={"reduction": g.pick(("none", "add"))})


@step(4)
def reduce(g):
    x = g.any(REALS + WHOLES[:4], SOME_AXES)
    axes, keep = g.random.sample(range(x.rank), g.usually(1, g.random.randint(1, x.rank))), g.pick((0, 1))
    op = g.pick(("Sum", "Sum", "Max", "Min", *(("Mean", "L2", "LogSumExp") * x.is_real)))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes)
    exact = x.exact and op in ("Sum", "Max", "Min")
    axes = [axis - x.rank * g.pick((0, 1)) for axis in axes]
    g.add(f"Reduce{op}", x, axes, shape=shape, exact=exact, attributes={"keepdims": keep})


@step()
def arg_extremum(g):
    x, axis, _ = with_fixed_axis(g, NUMBERS, exact=True)
    attributes = {"axis": axis, "select_last_index": g.pick((0, 1))}
    g.add(g.pick(("ArgMax", "ArgMin")), x, dtype="int64", shape=without(x.shape, axis, 1), attributes=attributes)


@step()
def top_k(g):
    x, axis, size = with_fixed_axis(g, NUMBERS, exact=True)
    count = g.random.randint(1, size)
    best = g.add(
        "TopK", x, [count], shape=without(x.shape, axis, count), attributes={"axis": axis, "largest": g.pick((0, 1))}
    )
    g.made.append(replace(best, name=g.name("v"), dtype="int64"))
    g.nodes[-1].output.append(g.made[-1].name)


@step()
def running_total(g):
    x = g.any(REALS + WHOLES[:4], SOME_AXES)
    g.add("CumSum", x, g.axis(x), attributes={"exclusive": g.pick((0, 1)), "reverse": g.pick((0, 1))})


@step(2)
def softmax(g):
    x = g.any(REALS, SOME_AXES)
    g.add(g.pick(("Softmax", "LogSoftmax")), x, exact=False, attributes={"axis": g.usually(-1, g.axis(x))})


@step(5)
def product(g):
    x = g.any(REALS + WHOLES[2:3], SOME_AXES, lambda x: fixed_last(x) or x.shape[-1] in SYMBOLS)
    for _ in range(g.usually(1, 2, 3)):  # Products of one operand get merged.
        batch = tuple(g.usually(size, 1) for size in x.shape[:-2]) if g.chance(0.3) else ()
        width = g.size()
        if g.chance(0.3):
            w = g.leaf(x.dtype, (*batch, width, x.shape[-1]))
            perm = [*range(len(batch)), w.rank - 1, w.rank - 2]
            w = g.add("Transpose", w, shape=tuple(w.shape[axis] for axis in perm), attributes={"perm": perm})
        else:
            w = g.leaf(x.dtype, (*batch, x.shape[-1], width))
        w = w if x.exact or w.name[0] == "c" else tame(g, w)
        y = g.add("MatMul", x, w, shape=(*x.shape[:-1], width), exact=x.exact and (x.name[0] == "x" or not x.is_real))
        y = g.add("Add", y, g.partner(y)) if g.chance() else y
        if g.chance(0.3):
            g.add("Relu", y)


@step()
def gemm(g):
    x, flips = g.any(REALS, [2], lambda x: all(isinstance(d, int) or d in SYMBOLS for d in x.shape)), g.pick((0, 1))
    (rows, depth), width, turned = x.shape[:: -1 if flips else 1], g.size(), g.pick((0, 1))
    w = g.leaf(x.dtype, (width, depth) if turned else (depth, width))
    bias = g.partner(replace(x, shape=(rows, width))) if g.chance() else None
    attributes = {"transA": flips, "transB": turned, "alpha": g.usually(1.0, 0.5), "beta": g.usually(1.0, -2.0)}
    g.add("Gemm", x, w, bias, shape=(rows, width), exact=False, attributes=attributes)


@step()
def quantized_product(g):
    x = g.exact(["float32"], range(2, 4), fixed_last)
    zero, kind = g.constant(g.pick((0, 128, 77)), "uint8"), g.pick(("int8", "uint8"))
    codes, width = g.add("QuantizeLinear", x, 1 / 64, zero, dtype="uint8"), g.pick(FIXED_SIZES)
    w = g.constant(g.rng.integers(0, 256, (x.shape[-1], width)).astype(kind), kind)
    w_zero = g.pick((None, g.weight(kind), g.weight(kind, width)))
    y = g.add("MatMulInteger", codes, w, zero, w_zero, dtype="int32", shape=(*x.shape[:-1], width))
    g.add("Mul", g.add("Cast", y, dtype="float32", exact=False, attributes=_to("float32")), 1 / 8192)


@step(2)
def normalization(g):
    x = g.exact(REALS, SOME_AXES)
    if g.chance(0.3):
        op, attributes = (
            g.pick(("LayerNormalization", "RMSNormalization")),
            {"axis": g.usually(-1, g.axis(x)), "epsilon": 0.1},
        )
        return g.add(op, x, g.leaf(x.dtype, x.shape[attributes["axis"] :]), exact=False, attributes=attributes)

    def mean(y: Tensor) -> Tensor:
        axis = g.usually(-1, g.axis(x))
        return g.add("ReduceMean", y, [axis], shape=without(x.shape, axis, 1), exact=False)

    centred = g.add("Sub", x, mean(x)) if g.chance(0.7) else x
    square = g.add("Pow", centred, g.usually(2.0, 4.0)) if g.chance() else g.add("Mul", centred, centred)
    y = g.add("Div", centred, g.add("Sqrt", g.add("Add", mean(square), 0.1)))
    for op in ("Mul", "Add"):
        y = g.add(op, y, g.leaf(x.dtype, x.shape[-1:]) if g.chance(0.7) else g.partner(x))
    return y


@step()
def gelu(g):
    x = g.any(REALS)
    curve = g.add("Erf", g.add("Div", x, g.usually(math.sqrt(2), 1.4)), exact=False)
    g.add("Mul", g.add("Mul", x, g.add("Add", curve, g.usually(1.0, 2.0))), g.usually(0.5, 0.25))


@step(2)
def attention(g):
    batch, heads, queries, keys = g.pick((1, 2, "n")), g.pick((1, 2, 4)), g.size(), g.size()
    size, width, shared = g.pick((1, 4, 16, 20)), g.pick((3, 16, 64)), g.usually(heads, 1)
    q, k, v = (
        g.leaf("float32", (batch, count, length, last))
        for count, length, last in ((heads, queries, size), (shared, keys, size), (shared, keys, width))
    )
    scores, result = replace(q, shape=(batch, heads, queries, keys)), (batch, heads, queries, width)
    if g.chance(0.4):
        shape = (*(g.pick((n, 1)) for n in scores.shape[g.pick((0, 2)) : 3]), keys)
        mask = g.leaf(g.pick(("bool", "float32")), shape) if g.chance() else None
        lengths = g.add("Abs", g.add("Mod", g.leaf("int64", (batch,)), 9.0)) if g.chance(0.2) else None
        # A kernel need not read the value of a hidden key, so NaN there may or may not spread.
        v = finite(g, v)
        attributes = {"is_causal": g.pick((0, 1)), "softcap": g.usually(0.0, 2.0)}
        return g.add("Attention", q, k, v, mask, None, None, lengths, shape=result, exact=False, attributes=attributes)
    turned = g.add("Transpose", k, shape=(batch, shared, size, keys), attributes={"perm": [0, 1, 3, 2]})
    scores = g.add(g.pick(("Mul", "Div")), g.add("MatMul", q, turned, like=scores), g.usually(2.0, -2.0))
    if g.chance():
        scores = g.add("Add", scores, g.partner(scores))
    elif g.chance():
        scores = g.add("Where", g.partner(scores, "bool"), scores, g.pick((-1e4, -np.inf, 0.0)), like=scores)
    weights = g.add("Softmax", scores, exact=False, attributes={"axis": g.usually(-1, 2)})
    return g.add("MatMul", weights, tame(g, v), shape=result)


@step(4)
def window(g):
    x = g.any(["float32"], (3, 4, 4), lambda x: isinstance(x.shape[1], int) and x.shape[1] and 0 not in x.shape)
    count, channels = x.rank - 2, x.shape[1]
    if any(isinstance(size, str) for size in x.shape[2:]) or g.chance(0.3):  # An empty image has no windows.
        sizes = [size + 2 if isinstance(size, int) else g.name("d") for size in x.shape[2:]]
        x = g.add("Pad", x, ([0, 0] + [1] * count) * 2, g.usually(0.0, 1.0), shape=(*x.shape[:2], *sizes))
    op = g.pick(("Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"))
    kernel, strides = ([g.pick(options) for _ in range(count)] for options in ((1, 2, 3, 3), (1, 1, 2, 3)))
    dilations = [g.usually(1, 2) if "Conv" in op else 1 for _ in range(count)]
    before = [g.random.randrange(taps) for taps in kernel]
    after = [(taps - 1) * gap - pad for taps, gap, pad in zip(kernel, dilations, before, strict=True)]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": before + after}
    if op != "ConvTranspose" and max(dilations) == 1 and g.chance(0.2):
        attributes |= {"pads": None, "auto_pad": g.pick(("SAME_UPPER", "SAME_LOWER"))}
    spatial = [
        g.name("d")
        if isinstance(size, str)
        else (size - 1) * stride + 1
        if op == "ConvTranspose"
        else -(-size // stride)
        for size, stride in zip(x.shape[2:], strides, strict=True)
    ]
    if "Pool" in op:
        attributes |= {"count_include_pad": g.pick((0, 1))} if op == "AveragePool" else {}
        return g.add(op, x, shape=(*x.shape[:2], *spatial), exact=False, attributes=attributes)
    group = g.pick((1, 1, channels, 2 - channels % 2))
    made = g.pick((1, 1, 2) if group > 2 else (1, 3, 16, 20))
    sides = (made * group, channels // group) if op == "Conv" else (channels, made)
    w, bias = g.leaf("float32", (*sides, *kernel)), g.weight("float32", made * group) if g.chance() else None
    # Padding, and the gaps in a transposed convolution, may be skipped or multiplied as zeros.
    x, w = finite(g, x) if op == "ConvTranspose" else x, finite(g, w)
    shape = (x.shape[0], made * group, *spatial)
    y = g.add(op, x, w, bias, shape=shape, exact=False, attributes=attributes | {"group": group})
    if g.chance(0.3):
        variance = g.constant(g.rng.uniform(0.5, 2, made * group), "float32")
        y = g.add("BatchNormalization", y, *(g.weight("float32", made * group) for _ in range(3)), variance)
    return g.add("Relu", y) if g.chance() else y


@step()
def resize(g):
    x = g.any(["float32"], [4], lambda x: bulk(x.shape) < 5000)
    scales = g.constant([1, 1, g.pick((1, 2, 1.5)), g.pick((2, 0.5))], "float32")
    shape = (*x.shape[:2], g.name("d"), g.name("d"))
    g.add("Resize", x, None, scales, shape=shape, exact=False, attributes={"mode": g.pick(("nearest", "linear"))})


@step()
def split_and_gate(g):
    x, axis, size = with_fixed_axis(g, NUMBERS, exact=True)
    if size % 2:
        return g.add("Identity", x)
    left = g.add("Split", x, shape=without(x.shape, axis, size // 2), attributes={"axis": axis, "num_outputs": 2})
    g.made.append(right := replace(left, name=g.name("v")))
    g.nodes[-1].output.append(right.name)
    return g.add("Mul", left, right)


@step()
def half_precision(g):
    """Sixteen bits hold these small numbers and their sums exactly."""
    x = g.leaf("float32", g.any().shape)
    half = g.add("Cast", x, dtype="float16", attributes=_to("float16"))
    half = g.add(g.pick(("Add", "Mul", "Max")), half, g.pick((half, 0.5)))
    g.add("Cast", half, dtype="float32", attributes=_to("float32"))


@step()
def residual_block(g):
    """Wide enough for the blocked and the transformed convolutions."""
    channels, shape = g.pick((16, 32, 70)), (g.pick((4, 9, 14)), g.pick((5, 12, 14)))
    x = y = finite(g, g.leaf("float32", (g.pick((1, 2, "n")), channels, *shape)))
    for _ in range(2):
        taps, group = g.pick((1, 3, 3)), g.usually(1, 2, channels)
        w = g.constant(numbers(g.rng, "float32", (channels, channels // group, taps, taps)) / 16, "float32")
        attributes = {"pads": [taps // 2] * 4, "group": group}
        y = g.add("Relu", g.add("Conv", y, w, g.weight("float32", channels), exact=False, attributes=attributes))
    g.add("Add", x, y)


@step()
def einsum(g):
    x = g.exact(REALS, [3])
    equation, axes = g.pick((("abc,abd->acd", (0, 2, 2)), ("abc,adc->dba", (1, 1, 0)), ("abc,abc->b", (1,))))
    shape = tuple(x.shape[axis] for axis in axes)
    return g.add("Einsum", x, x, shape=shape, exact=False, attributes={"equation": equation})


def body(g: RandomGraph, inputs: Sequence[str], build: Callable[[], Sequence[Tensor]]) -> Any:
    outer, g.nodes, made, g.made = g.nodes, [], g.made, []
    outputs = [ValueInfoProto(name=x.name) for x in build()]
    graph = helper.make_graph(g.nodes, g.name("body"), [ValueInfoProto(name=name) for name in inputs], outputs)
    g.nodes, g.made = outer, made
    return graph


@step()
def branch(g):
    x = g.exact(NUMBERS)
    y, condition = g.partner(x), g.leaf("bool", ())
    branches = {
        "then_branch": body(g, [], lambda: [g.add("Sub", x, y)]),
        "else_branch": body(g, [], lambda: [g.add("Identity", x)]),
    }
    g.add("If", condition, like=x, attributes=branches)


@step()
def loop(g):
    x = g.exact(NUMBERS)
    y, going, state = g.partner(x), Tensor(g.name("b"), "bool", ()), replace(x, name=g.name("b"))
    turn = body(g, [g.name("b"), going.name, state.name], lambda: [g.add("Identity", going), g.add("Add", state, y)])
    g.add("Loop", g.pick((0, 1, 3)), None, x, like=x, attributes={"body": turn})


@step()
def data_dependent_size(g):
    x = g.exact(NUMBERS, SOME_AXES, lambda x: bulk(x.shape) < 300)
    g.add("NonZero", x, dtype="int64", shape=(x.rank, g.name("d")))
