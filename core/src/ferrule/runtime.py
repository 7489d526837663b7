"""For plugins that compile graphs without a session: to run them here, or to ship them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Evaluator, Graph
from ferrule.graph.specialize import Stage, specialize
from ferrule.plan import Program
from ferrule.plan.ahead import AheadCompiler
from ferrule.plan.compiler import Compiler
from ferrule.providers.devices import Device, fill
from ferrule.providers.selection import OpenProvider, open_providers, requests

__all__ = ["AheadCompiler", "Function", "Runtime"]


class Runtime:
    """Open providers, given as to `InferenceSession`. One that is unavailable is an error."""

    def __init__(self, providers: Any = None, threads: int = 0) -> None:
        self._providers = open_providers(requests(providers), threads, strict=True)

    @property
    def device(self) -> Device | None:
        """The first provider's memory."""
        return self._providers[0].provider.device

    @property
    def evaluator(self) -> Evaluator | None:
        """For a `Graph` that is built by hand, so that its constants fold."""
        return next(filter(None, (entry.provider.evaluator for entry in self._providers)), None)

    def compile(self, graph: Graph, transform: Callable[[Graph], None] | None = None) -> Function:
        """`graph` is untyped, or typed and of one stage. It is compiled when it first runs.

        `transform` sees each typed variant before it is optimized, and may change all of it but its inputs.
        """
        compiler = Compiler(self._providers) if transform is None else _Transforming(self._providers, transform)
        return Function(compiler.program(graph))


class Function:
    def __init__(self, program: Program) -> None:
        self._program = program

    def __call__(self, inputs: Sequence[Any], targets: Sequence[Any] = ()) -> list[Any]:
        """Inputs are C-contiguous arrays or buffers. The first results are written to `targets`, which may be inputs.

        The other results are new, and lie on the device that made them.
        """
        return fill(targets, self._program.run(list(inputs), None, targets or None))


class _Transforming(Compiler):
    def __init__(self, providers: Sequence[OpenProvider], transform: Callable[[Graph], None]) -> None:
        super().__init__(providers)
        self._transform = transform

    def specialize(self, source: Graph, inputs: Sequence[Any] | None, stage: int, *, reads_sizes: bool) -> Stage:
        typed = specialize(source, self.evaluator, inputs)
        if typed.rest is not None:
            raise Unsupported(
                f"a shape at {typed.rest.nodes[0]} depends on computed data. Here, every shape must follow from "
                "the sizes of the inputs."
            )
        self._transform(typed.graph)
        return typed
