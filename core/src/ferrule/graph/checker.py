"""What a type rule may ask about its node's inputs, and how it states what it relies on."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from ferrule.errors import InvalidGraph
from ferrule.graph.constants import SMALL, Constant
from ferrule.graph.constraints import Condition, Guard, eq
from ferrule.graph.dims import Dim, Expr, Shape, estimate, floordiv
from ferrule.graph.graphs import Graph
from ferrule.graph.nodes import Value, active_builder
from ferrule.graph.types import Array, DType


class NeedsValue(Exception):
    """The node cannot be typed until an earlier node has run, so it belongs to a later stage."""


class NeedsExample(Exception):
    """The graph cannot be typed until a run shows its inputs."""


class Checker:
    """Serves one node. Nothing here reads data, unless a result's shape depends on it."""

    def __init__(self, graph: Graph, op: str, name: str, output_count: int = 1, part_of: str | None = None) -> None:
        self.graph = graph
        self.constraints = graph.constraints
        self.op = op
        self.name = name
        self.output_count = output_count
        self.part_of = part_of  # The operator that this node helps to replace, which is the one that the user knows.

    @property
    def subject(self) -> str:
        return f"node '{self.name}' ({self.part_of or self.op})"

    def fail(self, message: str) -> NoReturn:
        """The model is invalid whatever it is fed."""
        raise InvalidGraph(f"{self.subject}: {message}")

    def require(self, condition: Condition, message: str, *details: Any) -> None:
        """A run that breaks `condition` fails with `message`. Its `{}`s show `details`: sizes, shapes or names."""
        guard = Guard(self.subject, message, details)
        condition = Condition(self.constraints.resolve(condition.dim), condition.relation)
        proof = condition.proof()
        # The run that gave the examples may never enter a region.
        example = None if self.constraints.parent else self.constraints.example(condition.dim)
        if proof is False or (example is not None and not condition.holds(example)):
            self.constraints.broken = condition, guard
            raise guard.error(self.constraints.examples)
        if proof is None:
            self.constraints.add_requirement(condition, guard)

    def assume(self, condition: Condition) -> bool:
        """Whether `condition` holds in this variant. Without an example the guess is yes, so ask for the usual case."""
        condition = Condition(self.constraints.resolve(condition.dim), condition.relation)
        if (proof := condition.proof()) is not None:
            return proof
        if self.constraints.knows(~condition):
            return False
        example = self.constraints.example(condition.dim)
        holds = example is None or condition.holds(example)
        self.constraints.add_assumption(condition if holds else ~condition)
        return holds

    def equal(self, a: Dim, b: Dim, message: str, *details: Any) -> Dim:
        """Require two sizes to be equal, and return their one spelling."""
        if a == b:
            return a
        self.require(eq(self.constraints.resolve(a), self.constraints.resolve(b)), message, *details)
        return self.constraints.unify(a, b)

    def assume_equal(self, a: Dim, b: Dim) -> bool:
        a, b = self.constraints.resolve(a), self.constraints.resolve(b)
        if a != b and not self.assume(eq(a, b)):
            return False
        self.constraints.unify(a, b)
        return True

    def concrete(self, dim: Dim) -> int:
        """The number that `dim` is in this variant. Each other number compiles anew, so prefer symbols."""
        number = self.constraints.example(self.constraints.resolve(dim))
        if number is None and self.follows_data(dim):
            raise NeedsValue(str(dim))
        if number is None:
            raise NeedsExample(f"{self.subject} needs the value of {dim}")
        self.assume_equal(dim, number)
        return number

    def follows_data(self, dim: Dim) -> bool:
        """Whether a run learns `dim` only on its way. An assumption about it is a guess, so avoid one if you can."""
        return self.constraints.epoch(self.constraints.resolve(dim)) > 0

    def unknown(self) -> Dim:
        """A size that depends on data, which the node's kernel tells by the shape of its result."""
        symbol, dim = self.constraints.fresh()
        self.constraints.unknown.add(symbol)
        return dim

    def choice(self, name: str, value: Any, *allowed: Any) -> None:
        if value not in allowed:
            self.fail(f"the attribute '{name}' is {value!r}, but must be one of {', '.join(map(repr, allowed))}")

    def positive(self, **attributes: int | Sequence[int]) -> None:
        for name, value in attributes.items():
            if any(number < 1 for number in (value if isinstance(value, Sequence) else [value])):
                self.fail(f"the attribute '{name}' is {value}, but must be positive")

    def element_type(self, code: int) -> DType:
        try:
            return DType(code)
        except ValueError:
            self.fail(f"{code} is not the code of an element type")

    def shape(self, value: Value, *expected: Dim) -> None:
        """Require that `value` has this shape."""
        for found, wanted in zip(self.rank(value, len(expected)), expected, strict=True):
            self.equal(found, wanted, "'{}' has the shape {}, but must have {}", value.name, value.shape, expected)

    def single(self, value: Value) -> None:
        """Require that `value` has one element, at any rank."""
        for dim in value.shape:
            self.equal(dim, 1, "'{}' has the shape {}, but must hold one element", value.name, value.shape)

    def quotient(self, size: Dim, divisor: Dim, what: str) -> Dim:
        """`size / divisor`, which must leave no remainder."""
        result = floordiv(self.constraints.resolve(size), self.constraints.resolve(divisor))
        self.require(eq(result * divisor, size), "{} is {}, which is not a multiple of {}", what, size, divisor)
        return result

    def axis(self, axis: int, rank: int) -> int:
        """`axis`, counted from the front."""
        if not -rank <= axis < rank:
            self.fail(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int) -> tuple[int, ...]:
        result = tuple(self.axis(axis, rank) for axis in axes)
        if len(set(result)) != len(result):
            self.fail(f"the axes {list(axes)} repeat an axis")
        return result

    def rank(self, value: Value, *allowed: int) -> Shape:
        if value.rank not in allowed:
            self.fail(f"'{value.name}' is {value.type}, but must have rank {' or '.join(map(str, allowed))}")
        return value.shape

    def dtype(self, *values: Value | None, among: Collection[DType] | None = None) -> DType:
        """The one element type of `values`."""
        first, *others = (value for value in values if value is not None)
        for other in others:
            if other.dtype != first.dtype:
                self.fail(f"'{first.name}' is {first.dtype} and '{other.name}' is {other.dtype}; they must match")
        if among is not None and first.dtype not in among:
            self.fail(f"'{first.name}' is {first.dtype}, but must be one of {', '.join(map(str, sorted(among)))}")
        return first.dtype

    def broadcast(self, *shapes: Sequence[Dim]) -> Shape:
        """NumPy's broadcasting. Two unknown sizes are first taken to be equal."""
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(result) - len(shape)):
                a, b = self.constraints.resolve(result[axis]), self.constraints.resolve(dim)
                if self._seems_single(b, beside=a):
                    continue
                if (
                    a == 1
                    or self._seems_single(a, beside=b)
                    or (b != 1 and not self.assume_equal(a, b) and self.assume_equal(a, 1))
                ):
                    result[axis] = b
                elif b != 1 and self.constraints.resolve(a) != self.constraints.resolve(b):
                    self.equal(b, 1, "the shapes " + " and ".join(["{}"] * len(shapes)) + " do not broadcast", *shapes)
        return tuple(map(self.constraints.resolve, result))

    def broadcasts(self, shape: Sequence[Dim], to: Sequence[Dim]) -> None:
        """Require that `shape` broadcasts to `to`, which stays as it is."""
        if len(shape) > len(to):
            self.fail(f"the shape {list(shape)} has more axes than {list(to)}")
        for dim, target in zip(reversed(shape), reversed(to), strict=False):
            if dim != 1 and not self._seems_single(dim, beside=target) and not self.assume_equal(dim, target):
                self.equal(dim, 1, "the shape {} does not broadcast to {}", shape, to)

    def _seems_single(self, dim: Dim, *, beside: Dim) -> bool:
        """The better guess for a slice of one element, whose length is 1 only if the data is long enough."""
        is_guess = self.follows_data(dim) or self.follows_data(beside)
        return is_guess and estimate(dim) <= 1 < estimate(beside) and self.assume_equal(dim, 1)

    def contents(self, value: Value) -> Array | None:
        """The `Dim`s in a small integer or boolean tensor, if they are known already."""
        if value.symbolic is not None:
            return value.symbolic
        is_whole = value.constant is not None and (value.dtype.is_integer or value.dtype is DType.BOOL)
        if value.constant is None or not is_whole or value.constant.size > SMALL:
            return None
        return np.array([int(n) for n in value.constant.read().flat], object).reshape(value.constant.shape)

    def dims(self, value: Value) -> Shape:
        """The elements of an integer tensor, flattened. Run-time values become symbols and compile nothing."""
        if not (value.dtype.is_integer or value.dtype is DType.BOOL):
            self.fail(f"'{value.name}' is {value.dtype}, but must hold integers")
        if not value.is_known and self._is_computed(value) and self.constraints.reads_sizes:
            value = active_builder.get().read_size(value, [self.concrete(dim) for dim in value.shape])
        elif not value.is_known:
            self._read_as_symbols(value)
        contents = self.contents(value)
        if contents is None:
            self.fail(f"'{value.name}' has {value.size} elements; at most {SMALL} may decide a shape")
        return tuple(map(self.constraints.resolve, contents.flat))

    def ints(self, value: Value) -> tuple[int, ...]:
        """The elements of an integer tensor that decide a rank or an axis."""
        return tuple(map(self.concrete, self.dims(value)))

    def array(self, value: Value) -> Array:
        """The data of any tensor. Each other run-time value compiles anew, so prefer `dims` or `unknown`."""
        if value.symbolic is not None:
            return np.array(self.ints(value), value.dtype.numpy).reshape(value.symbolic.shape)
        if value.constant is None:
            position, data = self._example_of(value)
            if data is None:
                raise NeedsExample(f"{self.subject} needs the content of '{value.name}'")
            self.constraints.pinned[position] = np.array(data)
            value.constant = Constant.of(self.constraints.pinned[position])
            for dim in value.shape:
                self.concrete(dim)
            value.type = value.constant.type
        return value.constant.read()

    def _is_computed(self, value: Value) -> bool:
        return self.constraints.parent is not None or value not in self.graph.inputs

    def _example_of(self, value: Value) -> tuple[int, Any]:
        if self._is_computed(value):
            raise NeedsValue(value.name)
        position = self.graph.inputs.index(value)
        examples = self.constraints.example_inputs
        return position, None if examples is None else examples[position]

    def _read_as_symbols(self, value: Value) -> None:
        position, data = self._example_of(value)
        shape = [self.concrete(dim) for dim in value.shape]
        count = int(np.prod(shape))
        if count > SMALL:
            return
        numbers = [None] * count if data is None else [int(n) for n in np.asarray(data).flat]
        fresh = [self.constraints.fresh(signed=value.dtype is not DType.BOOL, example=n) for n in numbers]
        self.constraints.contents[position] = [symbol for symbol, _ in fresh]
        value.symbolic = np.array([dim for _, dim in fresh], object).reshape(shape)


def is_static(*shapes: Sequence[Dim]) -> bool:
    return not any(isinstance(dim, Expr) for shape in shapes for dim in shape)
