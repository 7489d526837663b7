"""What runs a module, and what a module calls."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule.errors import Fail
from ferrule.graph import Graph, Node, Sizes
from ferrule.module.statements import Module
from ferrule.providers import Device, KernelTime, Provider


@dataclass(frozen=True)
class Event:
    """A part of a profiled run. Times are those of `time.perf_counter`."""

    name: str
    provider: str
    start: float
    seconds: float
    kernels: Sequence[KernelTime] = ()


@dataclass(slots=True)
class Run:
    """What one run asks for besides its results. Most runs have none."""

    stop_address: int = 0  # Of an int64 that another thread may set, or 0.
    events: list[Event] | None = None

    def check(self) -> None:
        if self.stop_address and ctypes.c_int64.from_address(self.stop_address).value:
            raise stopped()


def stopped() -> Fail:
    return Fail("the run was stopped, because the terminate flag of its RunOptions is set")


class Callee(abc.ABC):
    """The other end of a `Call`."""

    subject = ""  # How an error names it.
    kind = ""  # How a profile names it, unless it reports its own parts.
    device: Device | None = None  # Where its results lie.
    takes_targets = False  # Whether it writes results into `targets`.
    allows_overlap = False  # Whether those may share memory with its inputs.
    keeps_inputs = True  # Whether it may hold on to an input, other than as a result that is a view of it.

    @abc.abstractmethod
    def __call__(
        self, inputs: list[Any], sizes: Sizes, run: Run | None, targets: list[Any] | None
    ) -> Sequence[Any]: ...

    def release_memory(self) -> None:  # noqa: B027
        """Give back the memory that is kept between runs."""


class Entry(abc.ABC):
    """A loaded module. Several threads may run it at once."""

    module: Module

    @abc.abstractmethod
    def bind(self, inputs: Sequence[Any], parameters: Sizes | None = None) -> Any:
        """Run the prologue. None if the inputs need another variant; otherwise what `run` needs for such inputs."""

    @abc.abstractmethod
    def run(
        self, inputs: Sequence[Any], binding: Any, run: Run | None = None, targets: Sequence[Any] | None = None
    ) -> list[Any]:
        """The results, which belong to the caller. The first ones are `targets`, where they can be."""

    @abc.abstractmethod
    def kernels(self) -> list[KernelTime]:
        """What it launches and calls, in order, with times of zero."""

    def release_memory(self) -> None:  # noqa: B027
        """Give back the memory that is kept between runs."""


class ModuleProvider(Provider):
    """A host provider that can take a whole graph, with its guards, regions and sizes from data, as one module."""

    @property
    @abc.abstractmethod
    def reads_sizes(self) -> bool:
        """Whether `lower` takes regions and the nodes that read sizes."""

    @abc.abstractmethod
    def lower(self, graph: Graph) -> tuple[Module, list[Node]]:
        """The module, and the node behind each callee. Those include the nodes that the provider does not support."""

    @abc.abstractmethod
    def load(self, module: Module, callees: Sequence[Callee]) -> Entry:
        """The module's arrays may be read-only, and mapped from a file."""

    @property
    def plan_folder(self) -> Path | None:
        """Where modules may be kept for later processes."""
        return None

    @property
    def fingerprint(self) -> str:
        """All that decides what `lower` makes, besides the graph, the options and the plugin's own source."""
        return ""
