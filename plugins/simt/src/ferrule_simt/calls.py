"""What a step launches, as data with symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ferrule.graph import Dim, dims


@dataclass(frozen=True)
class DeviceCall:
    """A kernel, or a library's routine. Its arguments are the step's tensors in `slots`, and then `numbers`."""

    slots: tuple[int, ...]
    numbers: tuple[Dim, ...]
    groups: Dim  # With none, it is not launched.


@dataclass(frozen=True)
class DeviceKernel(DeviceCall):
    """With `has_checks`, the run's status follows the tensors, and the step's number follows the numbers."""

    name: str
    text: str
    group_size: int
    has_checks: bool

    @property
    def counts(self) -> tuple[int, int]:
        """Of tensors and of numbers."""
        extra = 1 if self.has_checks else 0
        return len(self.slots) + extra, len(self.numbers) + extra


@dataclass(frozen=True)
class Algorithm:
    """A run takes a step's first algorithm in which no number of `needs` is negative."""

    kind: str  # For the profile.
    calls: tuple[DeviceCall, ...]
    needs: tuple[Dim, ...] = ()
    is_copy: bool = False  # As in `Nest`.


def calls_of(kernels: Iterable[Iterable[Algorithm]]) -> list[DeviceCall]:
    return list(dict.fromkeys(call for algorithms in kernels for algorithm in algorithms for call in algorithm.calls))


def symbols_of(algorithms: Iterable[Algorithm]) -> tuple[Dim, ...]:
    """The sizes that a launch is given. All others follow from them, and a run needs only one algorithm's."""
    sizes: list[Dim] = []
    for algorithm in algorithms:
        sizes += algorithm.needs
        sizes += [size for call in algorithm.calls for size in (call.groups, *call.numbers)]
    symbols = {symbol for size in sizes for symbol in dims.symbols(size)}
    return tuple(map(dims.of_atom, sorted(symbols, key=lambda symbol: symbol.order)))
