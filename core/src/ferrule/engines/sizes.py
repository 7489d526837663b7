"""The symbols that a segment depends on, and the values of them that one build serves."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ferrule.errors import InvalidArgument
from ferrule.graph import Dim, Expr, Graph, Sizes, TensorType, dims
from ferrule.graph.constraints import Condition, Constraints
from ferrule.graph.dims import Operation, Symbol
from ferrule.providers import ShapeRange


@dataclass(frozen=True)
class Span:
    """For each of a segment's symbols, in order."""

    lowest: tuple[int, ...]
    usual: tuple[int, ...]
    highest: tuple[int, ...]

    def holds(self, numbers: tuple[int, ...]) -> bool:
        return all(a <= n <= b for a, n, b in zip(self.lowest, numbers, self.highest, strict=True))


class SegmentSizes:
    def __init__(self, segment: Graph) -> None:
        levels = list(_levels(segment.constraints))
        self.definitions = {symbol: dim for level in reversed(levels) for symbol, dim in level.definitions.items()}
        self.told = {dim for value in segment.inputs for dim in value.shape if isinstance(dim, Expr)}
        self._shapes = {dim for value in segment.values() for dim in value.shape if isinstance(dim, Expr)}
        contents = [dim for value in segment.values() if value.symbolic is not None for dim in value.symbolic.flat]
        self._can_compute = functools.cache(self._follows_from_shapes)
        # Sizes that nodes read as numbers, and that the shapes of the segment's inputs do not tell.
        self.untold: list[Expr] = list(dict.fromkeys(dim for dim in contents if not self._can_compute(dim)))
        self.symbols = sorted(self.roots([*self._shapes, *contents]), key=lambda symbol: symbol.order)
        known = set(self.symbols)
        self._conditions: list[Condition] = [
            found for level in levels for found in level.conditions if self.roots([found.dim]) <= known
        ]

    def _follows_from_shapes(self, dim: Dim) -> bool:
        if not isinstance(dim, Expr) or dim in self.told:
            return True
        atom = dims.as_atom(dim)
        if atom is None:
            return all(self._can_compute(dims.of_atom(part)) for part in dims.atoms(dim))
        if isinstance(atom, Operation):
            return self._can_compute(atom.left) and self._can_compute(atom.right)
        return isinstance(atom, Symbol) and atom in self.definitions and self._can_compute(self.definitions[atom])

    def roots(self, sizes: Iterable[Dim]) -> set[Symbol]:
        """Their symbols, with each that names a longer size replaced by the symbols of that."""
        seen: set[Symbol] = set()
        pending = [symbol for dim in sizes for symbol in dims.symbols(dim)]
        while pending:
            if (symbol := pending.pop()) not in seen:
                seen.add(symbol)
                pending += dims.symbols(self.definitions.get(symbol, 0))
        return seen - self.definitions.keys()

    def bound(self, numbers: Mapping[Symbol, int] | tuple[int, ...]) -> Sizes:
        """With the defined symbols that follow."""
        sizes = dict(zip(self.symbols, numbers, strict=True)) if isinstance(numbers, tuple) else dict(numbers)
        for symbol, dim in self.definitions.items():
            if dims.symbols(dim) <= sizes.keys():
                sizes[symbol] = dims.evaluate(dim, sizes)
        return sizes

    def grown(self, earlier: Span | None, numbers: tuple[int, ...]) -> Span:
        """From 1 to the next power of two where the model allows, so that few builds serve all sizes."""
        lowest = list(numbers)
        highest = list(numbers)
        pinned = self.roots(self.untold)
        for n, (symbol, number) in enumerate(zip(self.symbols, numbers, strict=True)):
            if symbol in pinned or number < 1:
                continue
            power = 1 << (number - 1).bit_length()
            below = [1, earlier.lowest[n]] if earlier else [1]
            above = [earlier.highest[n], power] if earlier else [power]
            lowest[n] = self._first_allowed(lowest, n, [size for size in below if size < number])
            highest[n] = self._first_allowed(highest, n, [size for size in above if size > number])
        return Span(tuple(lowest), tuple(highest), tuple(highest))

    def _first_allowed(self, corner: list[int], n: int, choices: list[int]) -> int:
        """For entry `n`, which stays as it is if the model allows none."""
        return next((size for size in choices if self._allows([*corner[:n], size, *corner[n + 1 :]])), corner[n])

    def _allows(self, numbers: list[int]) -> bool:
        sizes = self.bound(tuple(numbers))
        holds = all(found.holds(dims.evaluate(found.dim, sizes)) for found in self._conditions)
        return holds and all(dims.evaluate(dim, sizes) > 0 for dim in self._shapes)

    def stated(self, ranges: Mapping[Symbol, tuple[int, int, int]]) -> Span | None:
        """The user's ranges, if they speak of every symbol."""
        if self.untold or not all(symbol in ranges for symbol in self.symbols):
            return None
        return Span(*zip(*(ranges[symbol] for symbol in self.symbols), strict=True))


def symbol_ranges(whole: Graph, shapes: Mapping[str, ShapeRange]) -> dict[Symbol, tuple[int, int, int]]:
    found = {}
    for value in whole.inputs:
        if value.name not in shapes or not isinstance(value.type, TensorType):
            continue
        given = shapes[value.name]
        has_rank = all(len(shape) == value.rank for shape in given)
        if not has_rank or not all(a <= b <= c for a, b, c in zip(*given, strict=True)):
            raise InvalidArgument(
                f"the shapes {', '.join(map(str, map(list, given)))} for input '{value.name}' must have the rank "
                f"{value.rank}, and must not shrink from the smallest to the largest"
            )
        for dim, *sizes in zip(value.shape, *given, strict=True):
            if (symbol := dims.as_symbol(dim)) is not None:
                found[symbol] = (sizes[0], sizes[1], sizes[2])
    return found


def _levels(constraints: Constraints | None) -> Iterator[Constraints]:
    while constraints is not None:
        yield constraints
        constraints = constraints.parent
