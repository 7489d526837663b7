"""What a typed graph relies on, and how the sizes of one run are found and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import Fail, FerruleError
from ferrule.graph import dims
from ferrule.graph.dims import Atom, Dim, Expr, Sizes, Symbol
from ferrule.graph.types import Array, DType, MapType, OptionalType, SequenceType, TensorType, Type, type_of

# Deeper size expressions get a name of their own, so that walking one never nests far.
DEEPEST_EXPRESSION = 12


@dataclass(frozen=True, slots=True)
class Condition:
    """`dim == 0`, `dim != 0` or `dim >= 0`. Make one with `eq`, `ne`, `le` or `lt`."""

    dim: Dim
    relation: str

    def holds(self, number: int) -> bool:
        return number >= 0 if self.relation == ">=" else (number == 0) == (self.relation == "==")

    def __invert__(self) -> Condition:
        if self.relation == ">=":
            return Condition(-self.dim - 1, ">=")
        return Condition(self.dim, "!=" if self.relation == "==" else "==")

    def proof(self) -> bool | None:
        """True or False where that is so for every size; otherwise None."""
        if not isinstance(self.dim, Expr):
            return self.holds(self.dim)
        if self.relation == ">=":
            return True if dims.is_nonnegative(self.dim) else False if dims.is_nonnegative(-self.dim - 1) else None
        if dims.is_nonnegative(self.dim - 1) or dims.is_nonnegative(-self.dim - 1):
            return self.relation == "!="
        return None

    def __str__(self) -> str:
        right = dims.from_terms((monomial, -factor) for monomial, factor in dims.terms_of(self.dim) if factor < 0)
        return f"{self.dim + right} {self.relation} {right}"


def eq(a: Dim, b: Dim) -> Condition:
    return Condition(a - b, "==")


def ne(a: Dim, b: Dim) -> Condition:
    return Condition(a - b, "!=")


def le(a: Dim, b: Dim) -> Condition:
    return Condition(b - a, ">=")


def lt(a: Dim, b: Dim) -> Condition:
    return Condition(b - a - 1, ">=")


@dataclass(frozen=True, slots=True)
class Guard:
    """The error for a failed requirement. `message` has a `{}` for each of `details`."""

    subject: str
    message: str
    details: tuple[Any, ...]

    def error(self, sizes: Sizes | None) -> FerruleError:
        def show(detail: Any) -> Any:
            if isinstance(detail, tuple | list):
                return f"[{', '.join(str(show(item)) for item in detail)}]"
            return dims.evaluate(detail, sizes) if isinstance(detail, Expr) and sizes is not None else detail

        return Fail(f"{self.subject}: {self.message.format(*map(show, self.details))}")


class Constraints:
    """The signature of a typed graph, and the conditions on its sizes, in the order that they arose.

    A condition with a `Guard` is a requirement: a run that breaks it is the user's error. One without is an
    assumption: a run that breaks it needs another variant of the graph.
    """

    def __init__(self, prefix: str = "", examples: dict[Symbol, int] | None = None) -> None:
        self.signature: list[Type] = []
        self.contents: dict[int, list[Symbol]] = {}  # Inputs whose elements are symbols, by position.
        self.pinned: dict[int, Array] = {}  # Inputs that are assumed to hold exactly this.
        self.definitions: dict[Symbol, Dim] = {}
        self.conditions: dict[Condition, Guard | None] = {}
        self.unknown: set[Symbol] = set()  # Sizes that only running a node reveals.
        self.examples = examples  # The sizes of the run that asked for this graph, if one did.
        self.example_inputs: Sequence[Any] | None = None
        self.prefix = prefix  # Keeps these symbols apart from those of earlier stages.
        self._count = 0
        self._atoms: dict[Atom, Dim] = {}
        self._expressions: dict[Dim, Dim] = {}
        self._resolved: dict[Dim, Dim] = {}

    def fresh(self, *, signed: bool = False, example: int | None = None) -> tuple[Symbol, Expr]:
        self._count += 1
        dim = dims.symbol(f"?{self.prefix}{self._count}", signed=signed)
        symbol = dims.as_symbol(dim)
        assert symbol is not None
        if self.examples is not None and example is not None:
            self.examples[symbol] = example
        return symbol, dim

    def example(self, dim: Dim) -> int | None:
        if not isinstance(dim, Expr):
            return dim
        return None if self.examples is None else dims.evaluate(dim, self.examples)

    def resolve(self, dim: Dim) -> Dim:
        """The one spelling of `dim` under the equalities known so far."""
        if not isinstance(dim, Expr):
            return dim
        if dim not in self._resolved:
            resolved = dims.substitute(dim, self._atoms)
            self._resolved[dim] = self._expressions.get(resolved, resolved)
        return self._resolved[dim]

    def abbreviate(self, dim: Dim) -> Dim:
        dim = self.resolve(dim)
        if not isinstance(dim, Expr) or (dims.depth(dim) < DEEPEST_EXPRESSION and len(dim.terms) < 64):
            return dim
        if dims.symbols(dim) & self.unknown:
            return dim
        symbol, name = self.fresh(example=self.example(dim))
        self.definitions[symbol] = dim
        self._expressions[dim] = self._resolved[dim] = name
        return name

    def unify(self, a: Dim, b: Dim) -> Dim:
        """Spell two sizes alike from now on. The caller has recorded the condition that they are equal."""
        a, b = sorted((self.resolve(a), self.resolve(b)), key=_preference)
        if a == b or not isinstance(b, Expr):
            return a
        atom = dims.as_atom(b)
        if atom is not None and dims.substitute(a, {atom: 0}) == a:
            change = {atom: a}
            self._atoms = {old: dims.substitute(new, change) for old, new in self._atoms.items()} | change
            pairs = [(dims.substitute(x, change), dims.substitute(y, change)) for x, y in self._expressions.items()]
            self._expressions = {old: new for old, new in pairs if isinstance(old, Expr) and old != new}
        else:
            self._expressions = {old: a if new == b else new for old, new in self._expressions.items()} | {b: a}
        self._resolved = {}
        return a

    def assumptions(self) -> list[Condition]:
        """Without those that a size is not 0, which matter only to how Reshape reads a 0 for an empty tensor."""
        assumed = [found for found, guard in self.conditions.items() if guard is None]
        return [found for found in assumed if found.relation != "!=" or not dims.is_nonnegative(found.dim)]

    def bind(self, inputs: Sequence[Any], earlier: Sizes) -> dict[Symbol, int] | None:
        """The sizes of a run on `inputs`, or None if it needs another variant. Raises for a failed requirement.

        `earlier` holds the sizes that previous stages found. Inputs in `contents` and `pinned` are host arrays.
        """
        sizes = dict(earlier)
        for expected, data in zip(self.signature, inputs, strict=True):
            if isinstance(expected, TensorType):
                if not hasattr(data, "shape") or not _bind_tensor(expected, data, sizes):
                    return None
            elif expected != refine(expected, data):
                return None
        for position, array in self.pinned.items():
            if inputs[position].shape != array.shape or not _same_data(np.asarray(inputs[position]), array):
                return None
        for position, symbols in self.contents.items():
            numbers = np.asarray(inputs[position]).reshape(-1).tolist()
            if len(numbers) != len(symbols):
                return None
            sizes.update(zip(symbols, map(int, numbers), strict=True))
        memo: dict[Atom, int] = {}
        for symbol, dim in self.definitions.items():
            sizes[symbol] = dims.evaluate(dim, sizes, memo)
        for condition, guard in self.conditions.items():
            if not condition.holds(dims.evaluate(condition.dim, sizes, memo)):
                if guard is None:
                    return None
                raise guard.error(sizes)
        return sizes


def refine(declared: Type, data: Any) -> Type:
    """The type of a value that is no tensor. An empty sequence or optional says less than its declaration."""
    if isinstance(declared, OptionalType) or (isinstance(declared, MapType) and isinstance(data, dict)):
        return declared
    if isinstance(declared, SequenceType) and isinstance(data, list) and (not data or isinstance(data[0], dict)):
        return declared
    return type_of(data)


def _same_data(a: Array, b: Array) -> bool:
    return a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()


def _bind_tensor(expected: TensorType, data: Any, sizes: dict[Symbol, int]) -> bool:
    if len(data.shape) != len(expected.shape) or DType.from_numpy(data.dtype) != expected.dtype:
        return False
    for dim, size in zip(expected.shape, data.shape, strict=True):
        if isinstance(dim, Expr):
            symbol = dims.as_symbol(dim)
            # Any other expression comes from an earlier stage, which made it true.
            if symbol is not None and sizes.setdefault(symbol, size) != size:
                return False
        elif dim != size:
            return False
    return True


def _preference(dim: Dim) -> tuple[int, ...]:
    """Which of two equal sizes to keep: a number, then the shallower, then a real size, then the user's name."""
    if not isinstance(dim, Expr):
        return (0,)
    found = dims.symbols(dim)
    is_signed = any(symbol.lowest is None for symbol in found)
    is_invented = any(symbol.name.startswith("?") for symbol in found)
    # A lone symbol can be replaced everywhere, and a sum such as `past + new` cannot.
    return (1, dims.depth(dim), is_signed, dims.as_symbol(dim) is not None, is_invented, dim.order)
