"""What the core asks of an execution provider."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ferrule.graph import DType, Evaluator, Graph, Node, Sizes
from ferrule.providers.devices import Device

# Runs a recording: `replay(inputs, outputs) -> results`, with arguments and results as in `Executable.run`.
Replay: TypeAlias = Callable[[Sequence[Any], Sequence[Any] | None], list[Any]]
# The element types that each operator takes as its data. None stands for all.
KernelList: TypeAlias = Mapping[str, frozenset[DType] | None]


@dataclass(frozen=True)
class ProviderSettings:
    options: Mapping[str, Any] = field(default_factory=dict)  # Those of the manifest, typed, defaults filled in.
    threads: int = 0  # 0 leaves the choice to the provider.
    optimization_level: int = 99  # Below 2, a provider fuses nothing; below 3, it changes no layout.


@dataclass(frozen=True)
class KernelTime:
    """One launch, for the profile."""

    name: str  # The user's node.
    op: str
    origins: tuple[str, ...]
    kind: str  # How it ran: "native", "numpy" and so on.
    seconds: float
    flops: int = 0
    bytes: int = 0


class Executable(abc.ABC):
    """A compiled segment. Several threads may run it at once."""

    # Whether `run` takes outputs that share memory with its inputs or each other, so that it can update in place.
    allows_overlap = False

    @abc.abstractmethod
    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        """Compute the graph's outputs.

        `inputs` are on the provider's device and must not be changed. Host arrays are C-contiguous, aligned and
        in native byte order, and results must be so too. `sizes` gives every symbol's value; the core has checked
        all requirements, and passes the same object while shapes stay the same. A result is written into the
        matching entry of `outputs` where that is not None. Otherwise it is new, and belongs to the caller.
        """

    def run_until(
        self, stop_address: int, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None
    ) -> list[Any]:
        """`run`, which may raise `Fail` between kernels once the int64 at a nonzero `stop_address` is set."""
        return self.run(inputs, sizes, outputs)

    def profile(self, inputs: Sequence[Any], sizes: Sizes) -> tuple[list[Any], list[KernelTime] | None]:
        """`run`, with each kernel's time if the provider can tell."""
        return self.run(inputs, sizes), None

    def kernels(self) -> list[KernelTime] | None:
        """What a run launches, in order, with times of zero."""
        return None

    def capture(self, inputs: Sequence[Any], sizes: Sizes) -> Replay:
        """Record a run, if the manifest lists the feature `graph_capture`. Dropping the result frees the recording.

        The core replays one at a time, with inputs of these shapes but with other values and at other addresses.
        """
        return lambda inputs, outputs: self.run(inputs, sizes, outputs)

    def release_memory(self) -> None:  # noqa: B027
        """Give back scratch memory that is kept between runs."""


class Provider(abc.ABC):
    """One session's use of one device."""

    def __init__(self, settings: ProviderSettings) -> None:
        self.settings = settings

    @abc.abstractmethod
    def supports(self, node: Node) -> str | None:
        """None if `compile` takes this node as it is; otherwise the reason why not."""

    @abc.abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """`graph` is a typed segment that the provider now owns and may rewrite.

        Its nodes also read constants and symbolic constants (`Value.is_known`), which are not among its inputs.
        Its outputs are distinct results of its nodes.
        """

    @property
    def evaluator(self) -> Evaluator | None:
        """Kernels over NumPy arrays, for constant folding. Only a host provider has them."""
        return None

    @property
    def device(self) -> Device | None:
        """The memory that executables read and write. None is the host's, where tensors are NumPy arrays."""
        return None

    @classmethod
    def kernel_list(cls) -> KernelList | None:
        """What the manifest's `[kernels]` are written from, and checked against."""
        return None
