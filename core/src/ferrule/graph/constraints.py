"""What a typed graph relies on: its signature, and conditions on its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.errors import Fail, FerruleError
from ferrule.graph import dims
from ferrule.graph.dims import Atom, Dim, Expr, Sizes, Symbol
from ferrule.graph.types import Array, MapType, OptionalType, SequenceType, Type, type_of

# Deeper or longer size expressions get a name of their own, so that walking one takes bounded time.
DEEPEST_EXPRESSION = 12
LONGEST_EXPRESSION = 8  # Terms.


class WrongGuess(Exception):
    """What was assumed of a size that depends on data is false. A variant that assumes nothing of those is needed."""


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
            is_known = isinstance(detail, Expr) and sizes is not None and dims.symbols(detail) <= sizes.keys()
            return dims.evaluate(detail, sizes or {}) if is_known else detail

        return Fail(f"{self.subject}: {self.message.format(*map(show, self.details))}")


class Constraints:
    """The signature of a typed graph, and the conditions on its sizes, in the order that they arose.

    A condition with a `Guard` is a requirement: a run that breaks it is the user's error. One without is an
    assumption: a run that breaks it needs another variant of the graph.

    A size's *epoch* says when a run learns it. Those of epoch 0 follow from the inputs. Each node that reads a size
    from data starts a new epoch, and so does each region. An assumption about a later epoch is a *guess*.
    """

    def __init__(self, prefix: str = "", examples: dict[Symbol, int] | None = None) -> None:
        self.signature: list[Type] = []
        self.contents: dict[int, list[Symbol]] = {}  # Inputs whose elements are symbols, by position.
        self.pinned: dict[int, Array] = {}  # Inputs that are assumed to hold exactly this.
        self.definitions: dict[Symbol, Dim] = {}
        self.conditions: dict[Condition, Guard | None] = {}
        self.guesses: set[Condition] = set()
        self.broken: tuple[Condition, Guard] | None = None  # The requirement at which typing failed.
        self.unknown: set[Symbol] = set()  # Sizes that only running a node reveals.
        self.examples = examples  # The sizes of the run that asked for this graph, if one did.
        self.example_inputs: Sequence[Any] | None = None
        self.prefix = prefix  # Keeps these symbols apart from those of earlier stages.
        self.reads_sizes = False  # Whether a size from data starts an epoch. Otherwise it ends the stage.
        self.epochs: dict[Symbol, int] = {}
        self.entry = 0  # The epoch in which this graph starts.
        self.latest_guess = 0  # Its epoch.
        self.parent: Constraints | None = None
        self._count = 0
        self._spellings: dict[Atom | Expr, Dim] = {}
        self._mentions: dict[Symbol, list[Atom | Expr]] = {}  # The entries of `_spellings` that each occurs in.
        self._resolved: dict[Dim, Dim] = {}
        self._resolved_for = 0  # The `_version` that those hold for.
        self._version = 0

    @property
    def root(self) -> Constraints:
        return self if self.parent is None else self.parent.root

    def region(self) -> Constraints:
        """For a branch or a loop's body. It knows what this knows, and what it learns stays in it."""
        inner = Constraints(self.prefix, self.examples)
        inner.parent = self
        inner.unknown = self.unknown
        inner.epochs = self.epochs
        inner.reads_sizes = self.reads_sizes
        inner.entry = self.new_epoch()
        return inner

    def new_epoch(self) -> int:
        root = self.root
        root._count += 1
        return root._count

    def fresh(self, *, signed: bool = False, example: int | None = None, epoch: int = 0) -> tuple[Symbol, Expr]:
        dim = dims.symbol(f"?{self.prefix}{self.new_epoch()}", signed=signed)
        symbol = dims.as_symbol(dim)
        assert symbol is not None
        if self.examples is not None and example is not None:
            self.examples[symbol] = example
        if epoch:
            self.epochs[symbol] = epoch
        return symbol, dim

    def epoch(self, *sizes: Dim) -> int:
        """When a run has learnt all of `sizes`."""
        if not self.epochs:
            return 0
        return max((self.epochs.get(symbol, 0) for size in sizes for symbol in dims.symbols(size)), default=0)

    def example(self, dim: Dim) -> int | None:
        if not isinstance(dim, Expr):
            return dim
        return None if self.examples is None or self.epoch(dim) else dims.evaluate(dim, self.examples)

    def knows(self, condition: Condition) -> bool:
        return condition in self.conditions or (self.parent is not None and self.parent.knows(condition))

    def add_requirement(self, condition: Condition, guard: Guard) -> None:
        if self.knows(condition):
            return
        # It is checked as soon as its sizes are known. If that is before a guess, it may only follow from the guess.
        if max(self.epoch(condition.dim), self.entry) < self.root.latest_guess:
            self.conditions[condition] = None
            self.guesses.add(condition)
        else:
            self.conditions[condition] = guard

    def add_assumption(self, condition: Condition) -> None:
        if self.knows(condition):
            return
        root = self.root
        if epoch := self.epoch(condition.dim):
            self.conditions[condition] = None
            self.guesses.add(condition)
            root.latest_guess = max(root.latest_guess, epoch, self.entry)
        else:
            root.conditions[condition] = None

    def resolve(self, dim: Dim) -> Dim:
        """The one spelling of `dim` under the equalities known so far."""
        if not isinstance(dim, Expr):
            return dim
        if self._resolved_for != self.root._version:
            self._resolved = {}
            self._resolved_for = self.root._version
        if dim not in self._resolved:
            outer = dim if self.parent is None else self.parent.resolve(dim)
            resolved = dims.substitute(outer, self._spellings)
            self._resolved[dim] = self._spellings.get(resolved, resolved) if isinstance(resolved, Expr) else resolved
        return self._resolved[dim]

    def abbreviate(self, dim: Dim) -> Dim:
        """`dim`, or a name for it if it is long. It must not be negative."""
        dim = self.resolve(dim)
        if not isinstance(dim, Expr):
            return dim
        epoch = self.epoch(dim)
        if dims.depth(dim) < DEEPEST_EXPRESSION and len(dim.terms) < LONGEST_EXPRESSION:
            return dim
        if dims.symbols(dim) & self.unknown:
            return dim
        symbol, name = self.fresh(example=self.example(dim), epoch=epoch and max(epoch, self.entry))
        (self if epoch else self.root).definitions[symbol] = dim
        self._spell(dim, name)
        self._resolved[dim] = name
        return name

    def unify(self, a: Dim, b: Dim) -> Dim:
        """Spell two sizes alike from now on. The caller has recorded the condition that they are equal."""
        a, b = sorted((self.resolve(a), self.resolve(b)), key=lambda dim: (self.epoch(dim), _preference(dim)))
        if a == b or not isinstance(b, Expr):
            return a
        atom = dims.as_atom(b)
        is_replaceable = atom is not None and dims.substitute(a, {atom: 0}) == a
        for key in dict.fromkeys(self._mentions.get(next(iter(dims.symbols(b))), ())):
            if key not in self._spellings:
                continue
            if is_replaceable:
                spelling = dims.substitute(self._spellings.pop(key), {atom: a})
                respelt = dims.substitute(key, {atom: a}) if isinstance(key, Expr) else key
                if not isinstance(respelt, int) and respelt != spelling:
                    self._spell(respelt, spelling)
            elif isinstance(key, Expr) and self._spellings[key] == b:
                self._spell(key, a)
        self._spell(atom if atom is not None and is_replaceable else b, a)
        self.root._version += 1
        return a

    def _spell(self, key: Atom | Expr, spelling: Dim) -> None:
        self._spellings[key] = spelling
        for symbol in dims.symbols(spelling).union(dims.symbols(key) if isinstance(key, Expr) else ()):
            self._mentions.setdefault(symbol, []).append(key)

    def assumptions(self) -> list[Condition]:
        """Without those that a size is not 0, which matter only to how Reshape reads a 0 for an empty tensor."""
        assumed = [found for found, guard in self.conditions.items() if guard is None]
        return [found for found in assumed if found.relation != "!=" or not dims.is_nonnegative(found.dim)]


def refine(declared: Type, data: Any) -> Type:
    """The type of a value that is no tensor. An empty sequence or optional says less than its declaration."""
    if isinstance(declared, OptionalType) or (isinstance(declared, MapType) and isinstance(data, dict)):
        return declared
    if isinstance(declared, SequenceType) and isinstance(data, list) and (not data or isinstance(data[0], dict)):
        return declared
    return type_of(data)


def _preference(dim: Dim) -> tuple[int, ...]:
    """Which of two equal sizes to keep: a number, then the shallower, then a real size, then the user's name."""
    if not isinstance(dim, Expr):
        return (0,)
    found = dims.symbols(dim)
    is_signed = any(symbol.lowest is None for symbol in found)
    is_invented = any(symbol.name.startswith("?") for symbol in found)
    # A lone symbol can be replaced everywhere, and a sum such as `past + new` cannot.
    return (1, dims.depth(dim), is_signed, dims.as_symbol(dim) is not None, is_invented, dim.order)
