"""Symbolic integers: the sizes of tensors, and the index expressions of loops.

A `Dim` is an `int` or an `Expr`: a polynomial with integer coefficients over atoms. An atom is a `Symbol`, or a
floor division, minimum or maximum that did not simplify. The form is canonical and constants are always plain
`int`s, so `a == b` means "equal for every size", and `a != b` means "not known to be equal".
"""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

from ferrule.locks import Lock

__all__ = [
    "LARGEST_SIZE",
    "Atom",
    "Expr",
    "Operation",
    "Symbol",
    "as_atom",
    "as_symbol",
    "ceildiv",
    "estimate",
    "evaluate",
    "evaluate_shape",
    "exact_quotient",
    "floordiv",
    "from_terms",
    "is_nonnegative",
    "maximum",
    "minimum",
    "of_atom",
    "product",
    "strides",
    "substitute",
    "symbol",
    "symbols",
    "terms_of",
    "variable",
]

# No axis is this long, which lets the INT64_MAX that exporters write for "to the end" simplify away.
LARGEST_SIZE = 2**56
# Stands in for a free size. It is moderate, and a prime, so that it fills no vector or tile by luck.
TYPICAL_SIZE = 61


class Atom:
    """An indivisible factor. Atoms are interned, so identity is equality."""

    __slots__ = ("__weakref__", "alone", "depth", "lowest", "order", "symbols")

    order: int  # The same in every process, so that generated code is too.
    depth: int
    lowest: int | None
    symbols: frozenset[Symbol]
    alone: Expr  # This atom as a size.


class Symbol(Atom):
    __slots__ = ("is_variable", "name")

    name: str
    is_variable: bool

    def __repr__(self) -> str:
        return self.name


class Operation(Atom):
    __slots__ = ("function", "left", "right")

    function: str  # "floordiv", "min" or "max"
    left: Dim
    right: Dim

    def __repr__(self) -> str:
        if self.function == "floordiv":
            left, right = (f"({d})" if " " in str(d) or "*" in str(d) else str(d) for d in (self.left, self.right))
            return f"({left} // {right})"
        return f"{self.function}({self.left}, {self.right})"


Monomial: TypeAlias = tuple[Atom, ...]
Sizes: TypeAlias = Mapping[Symbol, int]

_atoms: WeakValueDictionary[tuple[Any, ...], Atom] = WeakValueDictionary()
_interning = Lock()


class Expr:
    """A sum of (monomial, coefficient) terms that is not a constant."""

    __slots__ = ("order", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.order = hash(tuple([(_rank(monomial), factor) for monomial, factor in terms]))

    def __hash__(self) -> int:
        return self.order

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has no value until the model runs; use check.assume() or dims.is_nonnegative()")

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else from_terms([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):  # The common case, in which the terms keep their order.
            factor = operator.index(other)
            return self if factor == 1 else Expr(tuple([(m, x * factor) for m, x in self.terms])) if factor else 0
        return from_terms((_merge(a, b), x * y) for a, x in self.terms for b, y in terms_of(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floordiv(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floordiv(other, self) * self

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in self.terms:
            factors = [repr(atom) for atom in monomial]
            if abs(factor) != 1 or not monomial:
                factors.insert(0, str(abs(factor)))
            parts.append(("- " if factor < 0 else "+ ") + "*".join(factors))
        text = " ".join(parts)
        return text[2:] if text[0] == "+" else "-" + text[2:]


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _rank(monomial: Monomial) -> tuple[int, ...]:
    """Graded lexicographic order, which polynomial division needs."""
    if len(monomial) == 1:
        return -1, monomial[0].order
    return (-len(monomial), *[atom.order for atom in monomial])


def _merge(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=lambda atom: atom.order)) if a and b else a or b


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Expr):
        return dim.terms
    return (((), operator.index(dim)),) if dim else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    kept = [term for term in total.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: _rank(term[0]))
    elif not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    return Expr(tuple(kept))


def of_atom(atom: Atom) -> Expr:
    return atom.alone


def as_atom(dim: Dim) -> Atom | None:
    """The atom, if `dim` is exactly one."""
    if isinstance(dim, Expr) and len(dim.terms) == 1 and dim.terms[0][1] == 1 and len(dim.terms[0][0]) == 1:
        return dim.terms[0][0][0]
    return None


def as_symbol(dim: Dim) -> Symbol | None:
    atom = as_atom(dim)
    return atom if isinstance(atom, Symbol) else None


def symbol(name: str, *, signed: bool = False) -> Expr:
    """The unknown of this name: a size, or any integer if `signed`."""
    return _symbol(name, signed, False)


def variable(name: str) -> Expr:
    """The counter of a loop. It differs from every size, whatever a model calls its dimensions."""
    return _symbol(name, False, True)


def _symbol(name: str, signed: bool, is_variable: bool) -> Expr:
    atom = _atoms.get((name, signed, is_variable))
    if atom is None:
        new = Symbol()
        new.name = name
        new.depth = 0
        new.lowest = None if signed else 0
        new.order = hash((zlib.crc32(name.encode(errors="replace")), len(name), signed, is_variable))
        new.symbols = frozenset([new])
        new.is_variable = is_variable
        new.alone = Expr((((new,), 1),))
        with _interning.held:
            atom = _atoms.setdefault((name, signed, is_variable), new)
    return of_atom(atom)


def _call(function: str, left: Dim, right: Dim, lowest: int | None) -> Expr:
    atom = _atoms.get((function, left, right))
    if atom is None:
        new = Operation()
        new.function = function
        new.left = left
        new.right = right
        new.lowest = lowest
        new.order = hash((zlib.crc32(function.encode()), hash(left), hash(right)))
        new.depth = 1 + max(depth(left), depth(right))
        new.symbols = symbols(left) | symbols(right)
        new.alone = Expr((((new,), 1),))
        with _interning.held:
            atom = _atoms.setdefault((function, left, right), new)
    return of_atom(atom)


def atoms(dim: Dim) -> Iterator[Atom]:
    return (atom for monomial, _ in terms_of(dim) for atom in monomial)


def symbols(dim: Dim) -> frozenset[Symbol]:
    return frozenset().union(*[atom.symbols for monomial, _ in terms_of(dim) for atom in monomial])


def depth(dim: Dim) -> int:
    return max((atom.depth for atom in atoms(dim)), default=0)


def lowest(dim: Dim) -> int | None:
    """A lower bound, if a simple one exists."""
    total = 0
    for monomial, factor in terms_of(dim):
        if monomial and factor < 0:
            return None
        for atom in monomial:
            if atom.lowest is None or (atom.lowest < 0 and len(monomial) > 1):
                return None
            factor *= atom.lowest
        total += factor
    return total


def is_nonnegative(dim: Dim, effort: int = 3) -> bool:
    """Whether `dim >= 0` for every size. False means "not proved"."""
    bound = lowest(dim)
    if bound is not None and bound >= 0:
        return True
    for monomial, factor in terms_of(dim) if effort else ():
        if len(monomial) == 1 and isinstance(call := monomial[0], Operation) and call.function != "floordiv":
            rest = dim - of_atom(call) * factor
            either_suffices = (call.function == "max") == (factor > 0)
            proofs = (is_nonnegative(rest + side * factor, effort - 1) for side in (call.left, call.right))
            return any(proofs) if either_suffices else all(proofs)
    return False


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """The polynomial `a / b`, if nothing remains."""
    if b == 0:
        return None
    divisor, divisor_factor = terms_of(b)[0]
    quotient = []
    while a != 0:
        monomial, factor = terms_of(a)[0]
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % divisor_factor:
            return None
        quotient.append((tuple(rest), factor // divisor_factor))
        a = a - from_terms(quotient[-1:]) * b
    return from_terms(quotient)


def floordiv(a: Dim, b: Dim) -> Dim:
    """Division that rounds down. Dividing by zero gives zero: sizes of empty tensors must not trap."""
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a // b if b else 0
    if b == 0:
        return 0
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Expr):
        return _call("floordiv", a, b, 0 if is_nonnegative(a) and is_nonnegative(b) else None)
    if b < 0:
        return floordiv(-a, -b)
    whole = from_terms((m, f // b) for m, f in terms_of(a) if not m or f % b == 0)
    rest = a - whole * b
    if not isinstance(rest, Expr):
        return whole
    bound = lowest(rest)
    return whole + _call("floordiv", rest, b, None if bound is None else bound // b)


def ceildiv(a: Dim, b: Dim) -> Dim:
    """Division by a positive number that rounds up."""
    return floordiv(a + b - 1, b)


def _is_at_most(a: Dim, b: Dim) -> bool:
    if isinstance(a, Expr) != isinstance(b, Expr):
        constant, other = (b, a) if isinstance(a, Expr) else (-a, b)
        is_size = all(atom.lowest is not None for atom in atoms(other))
        if is_size and isinstance(constant, int) and constant >= LARGEST_SIZE:
            return True
    return is_nonnegative(b - a)


def minimum(a: Dim, b: Dim) -> Dim:
    if _is_at_most(a, b):
        return a
    if _is_at_most(b, a):
        return b
    low_a = lowest(a)
    low_b = lowest(b)
    first, second = sorted((a, b), key=hash)
    return _call("min", first, second, None if low_a is None or low_b is None else min(low_a, low_b))


def maximum(a: Dim, b: Dim) -> Dim:
    if _is_at_most(a, b):
        return b
    if _is_at_most(b, a):
        return a
    first, second = sorted((a, b), key=hash)
    return _call("max", first, second, max((x for x in (lowest(a), lowest(b)) if x is not None), default=None))


def less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, else 0."""
    return minimum(maximum(b - a, 0), 1)


def equal(a: Dim, b: Dim) -> Dim:
    """1 where `a == b`, else 0."""
    return 1 - less(a, b) - less(b, a)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    """`a` where `condition` is 1, and `b` where it is 0."""
    return b + condition * (a - b)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def strides(shape: Iterable[Dim]) -> Shape:
    """Row-major strides, in elements."""
    result: list[Dim] = [1]
    for dim in reversed(tuple(shape)):
        result.append(result[-1] * dim)
    return tuple(reversed(result[:-1]))


_SYMBOLIC: dict[str, Callable[[Dim, Dim], Dim]] = {"floordiv": floordiv, "min": minimum, "max": maximum}
_CONCRETE: dict[str, Callable[[int, int], int]] = {"floordiv": lambda a, b: a // b if b else 0, "min": min, "max": max}


def substitute(dim: Dim, mapping: Mapping[Any, Dim], memo: dict[Atom, Dim] | None = None) -> Dim:
    """Replace the atoms that are keys of `mapping`, all at once, and simplify."""
    if not isinstance(dim, Expr) or not mapping:
        return dim
    memo = {} if memo is None else memo
    changed = False
    for atom in atoms(dim):
        if atom not in memo:
            if atom in mapping:
                memo[atom] = mapping[atom]
            elif isinstance(atom, Operation):
                left = substitute(atom.left, mapping, memo)
                right = substitute(atom.right, mapping, memo)
                same = left is atom.left and right is atom.right
                memo[atom] = of_atom(atom) if same else _SYMBOLIC[atom.function](left, right)
            else:
                memo[atom] = of_atom(atom)
        changed = changed or as_atom(memo[atom]) is not atom
    if not changed:
        return dim
    return from_terms(t for m, factor in dim.terms for t in terms_of(product(memo[atom] for atom in m) * factor))


def evaluate(dim: Dim, sizes: Sizes, memo: dict[Atom, int] | None = None) -> int:
    """Raises KeyError for a symbol that `sizes` lacks."""
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, factor in dim.terms:
        for atom in monomial:
            if isinstance(atom, Symbol):
                factor *= sizes[atom]
            elif isinstance(atom, Operation):
                memo = {} if memo is None else memo
                if atom not in memo:
                    operands = evaluate(atom.left, sizes, memo), evaluate(atom.right, sizes, memo)
                    memo[atom] = _CONCRETE[atom.function](*operands)
                factor *= memo[atom]
        total += factor
    return total


def estimate(dim: Dim) -> int:
    """A size to base choices of layout on. No result depends on it."""
    return evaluate(dim, dict.fromkeys(symbols(dim), TYPICAL_SIZE)) if isinstance(dim, Expr) else dim


def evaluate_shape(shape: Iterable[Dim], sizes: Sizes) -> tuple[int, ...]:
    return tuple([evaluate(dim, sizes) for dim in shape])
