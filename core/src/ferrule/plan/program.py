"""An untyped graph, and the variants of it that runs have needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from ferrule.errors import RuntimeException
from ferrule.graph import Graph, Sizes, Type
from ferrule.graph.constraints import Constraints
from ferrule.graph.nodes import all_nodes
from ferrule.plan.binder import Binder, make_binder
from ferrule.plan.locks import Lock
from ferrule.plan.steps import Plan, Run

MAX_VARIANTS = 16  # Of one stage or body. The oldest goes first.
MAX_REMEMBERED_SHAPES = 64
# Writing a binder costs as much as this many slow bindings.
SLOW_BINDINGS = 3

NO_SIZES: Sizes = {}

# Compiling holds the interpreter anyway, so one lock serves all sessions.
compiling = Lock()


class Variant:
    """One stage, compiled under `constraints`. If there is a `rest`, it takes the plan's results."""

    def __init__(self, constraints: Constraints, plan: Plan, types: list[Type], rest: Program | None) -> None:
        self.constraints, self.plan, self.types, self.rest = constraints, plan, types, rest
        self.execute = plan.shortcut(len(constraints.signature)) or plan.execute
        self.reads_contents = bool(constraints.contents or constraints.pinned)
        self.binder: Binder | None = None
        self.slow_bindings = 0


class VariantCompiler(Protocol):
    def compile(self, source: Graph, inputs: Sequence[Any] | None, earlier: Sizes, stage: int) -> Variant: ...


class Program:
    """Runs a graph on any inputs, and compiles what that takes. Threads may share it.

    Inputs are C-contiguous, aligned host arrays, buffers on the providers' devices, lists, dicts or None. Results
    belong to the caller, and lie on the device that made them.
    """

    def __init__(
        self, compiler: VariantCompiler, source: Graph, stage: int = 0,
        validate: Callable[[Sequence[Any]], None] | None = None,
    ) -> None:  # fmt: skip
        """`validate` sees the inputs that no variant is known to fit, before any is compiled."""
        self.source = source
        self.variants: tuple[Variant, ...] = ()
        self._compiler, self._stage, self._validate = compiler, stage, validate
        self._bound: dict[Any, tuple[Variant, Sizes, Sizes]] = {}

    def prepare(self) -> Variant:
        """Compile for the usual run. Raises `NeedsExample` if the declared types do not say enough."""
        with compiling.held:
            if not self.variants:
                self.variants = (self._compiler.compile(self.source, None, NO_SIZES, self._stage),)
            return self.variants[0]

    def run(self, inputs: list[Any], run: Run | None = None) -> list[Any]:
        variant, sizes, _ = self.select(inputs, NO_SIZES)
        results: Any = variant.execute(inputs, sizes, run)
        while variant.rest is not None:
            variant, sizes, _ = variant.rest.select(results, sizes)
            results = variant.execute(results, sizes, run)
        return results

    def select(self, inputs: list[Any], earlier: Sizes = NO_SIZES) -> tuple[Variant, Sizes, Sizes]:
        """The variant for a run, and its sizes. `earlier` comes back too, which keeps its identity from reuse."""
        try:
            key = (id(earlier), *[(x.shape, x.dtype) for x in inputs])
        except AttributeError:
            return *self._bind(inputs, earlier, only_tensors=False), earlier
        found = self._bound.get(key)
        if found is None:
            found = *self._bind(inputs, earlier, only_tensors=True), earlier
            if not found[0].reads_contents:
                if len(self._bound) >= MAX_REMEMBERED_SHAPES:
                    self._bound = {}
                self._bound[key] = found
        return found

    def _bind(self, inputs: list[Any], earlier: Sizes, *, only_tensors: bool) -> tuple[Variant, Sizes]:
        for variant in self.variants if only_tensors else ():
            if variant.binder is not None and (sizes := variant.binder(inputs, earlier)) is not None:
                return variant, sizes
        if self._validate is not None:
            self._validate(inputs)
        known = self.variants
        if (found := self._first_fit(known, inputs, earlier)) is not None:
            return found
        with compiling.held:
            if self.variants is not known and (found := self._first_fit(self.variants, inputs, earlier)) is not None:
                return found
            variant = self._compiler.compile(self.source, inputs, earlier, self._stage)
            self.variants, self._bound = (variant, *self.variants[: MAX_VARIANTS - 1]), {}
        if (found := self._first_fit([variant], inputs, earlier)) is None:
            raise RuntimeException(f"the graph '{self.source.name}' does not fit the inputs that it was compiled for")
        return found

    def _first_fit(
        self, variants: Sequence[Variant], inputs: list[Any], earlier: Sizes
    ) -> tuple[Variant, Sizes] | None:
        for variant in variants:
            if (sizes := variant.constraints.bind(inputs, earlier)) is not None:
                variant.slow_bindings += 1
                if variant.slow_bindings == SLOW_BINDINGS:
                    variant.binder = make_binder(variant.constraints, earlier)
                return variant, sizes
        return None

    def origins(self) -> set[str]:
        """The names of the user's nodes that this part stands for."""
        return {name for node in all_nodes(self.source.nodes) for name in node.origins}

    def parts(self, *, newest_only: bool = True) -> Iterator[Program]:
        """This program, and those of the later stages and the bodies that have been met so far."""
        pending = [self]
        while pending:
            yield (part := pending.pop())
            for variant in part.variants[: 1 if newest_only else None]:
                pending += [variant.rest] if variant.rest else []
                pending += [body for step in variant.plan.steps for body in getattr(step.action, "bodies", ())][::-1]

    def plans(self, *, newest_only: bool = False) -> Iterator[Plan]:
        for part in self.parts(newest_only=newest_only):
            yield from (variant.plan for variant in part.variants[: 1 if newest_only else None])
