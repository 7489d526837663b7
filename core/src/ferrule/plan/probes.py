"""Inputs that stand for those which a model's usual variant does not take. Only their shapes take memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ferrule.graph import Array, Dim, Expr, TensorType, dims
from ferrule.graph.dims import Operation, Symbol
from ferrule.module import Assume, Block, Let, Require

_FIRST_GUESS = 64  # Large enough for a network that halves its image five times.
_LARGEST = 1 << 20  # Of the sizes that are tried.
_MOST_SYMBOLS = 16
_MOST_INPUTS = 4  # Whose sizes are made to differ from the others'. A decoder's many caches are all alike.


class Probes:
    """`prologue` is that of the usual variant, if there is one."""

    def __init__(self, types: Sequence[TensorType], prologue: Block) -> None:
        self._types = types
        self._prologue = prologue
        found = (dims.as_symbol(size) for declared in types for size in declared.shape)
        self._symbols = [symbol for symbol in dict.fromkeys(found) if symbol is not None]
        self._usual = self._usual_sizes()

    def usual(self) -> list[Array]:
        return self._inputs(self._usual)

    def as_declared(self) -> Iterator[list[Array]]:
        """One size at a time, and then all at one axis, go to where an assumption may end."""
        groups: list[tuple[Symbol, ...]] = [(symbol,) for symbol in self._symbols[:_MOST_SYMBOLS]]
        for axis in range(max((len(declared.shape) for declared in self._types), default=0)):
            found = (dims.as_symbol(size) for declared in self._types for size in declared.shape[axis : axis + 1])
            groups.append(tuple(symbol for symbol in dict.fromkeys(found) if symbol is not None))
        for size in dict.fromkeys([1, 2, _FIRST_GUESS + 1, *self._edges(Assume), 0]):
            for group in filter(None, dict.fromkeys(groups)):
                yield self._inputs(self._usual | dict.fromkeys(group, size))

    def against_declarations(self) -> Iterator[list[Array]]:
        """Axes of one name differ: first one axis of an input, and then all of them."""
        usual = self.usual()
        for position, declared in enumerate(self._types[:_MOST_INPUTS]):
            free = [axis for axis, size in enumerate(declared.shape) if isinstance(size, Expr)]
            for axes in filter(None, dict.fromkeys([*((axis,) for axis in free), tuple(free)])):
                shape = [size + 1 if axis in axes else size for axis, size in enumerate(usual[position].shape)]
                yield [*usual[:position], _ones(declared, shape), *usual[position + 1 :]]

    def _inputs(self, sizes: dict[Symbol, int]) -> list[Array]:
        return [_ones(declared, dims.evaluate_shape(declared.shape, sizes)) for declared in self._types]

    def _usual_sizes(self) -> dict[Symbol, int]:
        """Change one size at a time, for as long as more of the prologue's conditions then hold."""
        sizes = dict.fromkeys(self._symbols, _FIRST_GUESS)
        values = [1, 2 * _FIRST_GUESS, *self._edges(Assume, Require)]
        while broken := self._broken(sizes):
            changed = (sizes | {symbol: size} for symbol in self._symbols[:_MOST_SYMBOLS] for size in values)
            best = min(changed, key=self._broken, default=sizes)
            if self._broken(best) >= broken:
                break
            sizes = best
        return sizes

    def _broken(self, given: dict[Symbol, int]) -> int:
        sizes = dict(given)
        count = 0
        for statement in self._prologue:
            if isinstance(statement, Let) and dims.symbols(statement.size) <= sizes.keys():
                sizes[statement.symbol] = dims.evaluate(statement.size, sizes)
            elif isinstance(statement, Assume | Require) and dims.symbols(statement.condition.dim) <= sizes.keys():
                count += not statement.condition.holds(dims.evaluate(statement.condition.dim, sizes))
        return count

    def _edges(self, *kinds: type[Assume | Require]) -> list[int]:
        """The numbers that conditions mention, and their neighbours."""
        numbers = {abs(n) for x in self._prologue if isinstance(x, kinds) for n in _constants(x.condition.dim)}
        return sorted({n + step for n in numbers for step in (-1, 0, 1) if 0 < n + step <= _LARGEST})


def _constants(dim: Dim) -> Iterator[int]:
    for monomial, factor in dims.terms_of(dim):
        if not monomial:
            yield factor
        for atom in monomial:
            if isinstance(atom, Operation):
                yield from _constants(atom.left)
                yield from _constants(atom.right)


def _ones(declared: TensorType, shape: Sequence[int]) -> Array:
    return np.broadcast_to(np.ones((), declared.dtype.numpy), shape)
