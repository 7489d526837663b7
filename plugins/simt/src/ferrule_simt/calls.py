"""What a step launches, as data with symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ferrule.graph import Dim, dims


@dataclass(frozen=True)
class Call:
    """A kernel, or a library's routine. Its arguments are the step's tensors in `slots`, and then `numbers`."""

    slots: tuple[int, ...]
    numbers: tuple[Dim, ...]
    groups: Dim  # With none, it is not launched.


@dataclass(frozen=True)
class Kernel(Call):
    """With `has_checks`, the run's status follows the tensors, and the step's number follows the numbers."""

    name: str
    text: str
    group_size: int
    has_checks: bool

    @property
    def counts(self) -> tuple[int, int]:
        """Of tensors and of numbers."""
        return len(self.slots) + self.has_checks, len(self.numbers) + self.has_checks


@dataclass(frozen=True)
class Way:
    """A run takes a step's first way in which no number of `needs` is negative."""

    kind: str  # For the profile.
    calls: tuple[Call, ...]
    needs: tuple[Dim, ...] = ()
    is_copy: bool = False  # As in `Nest`.


def calls_of(kernels: Iterable[Iterable[Way]]) -> list[Call]:
    return list(dict.fromkeys(call for ways in kernels for way in ways for call in way.calls))


def symbols_of(ways: Iterable[Way]) -> tuple[Dim, ...]:
    """The sizes that a launch is given. All others follow from them, and only those of one way are ever needed."""
    sizes: list[Dim] = []
    for way in ways:
        sizes += way.needs
        sizes += [size for call in way.calls for size in (call.groups, *call.numbers)]
    symbols = {symbol for size in sizes for symbol in dims.symbols(size)}
    return tuple(map(dims.of_atom, sorted(symbols, key=lambda symbol: symbol.order)))
