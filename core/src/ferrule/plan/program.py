"""An untyped graph, and the variants of it that runs have needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ferrule.errors import FerruleError, RuntimeException
from ferrule.graph import Graph, WrongGuess
from ferrule.graph.graphs import all_nodes
from ferrule.locks import Lock
from ferrule.module import Assume, Bind, Callee, Entry, ReadSize, Run
from ferrule.plan.callees import PlacedNode

MAX_VARIANTS = 16  # Of one stage or body. The oldest goes first.
MAX_REMEMBERED_SHAPES = 64


class NotStored(RuntimeException):
    """A later stage or a body of a stored variant lacks what a run needs, and has no graph to compile it from."""


@dataclass(eq=False)
class Variant:
    """One stage as a loaded module. If there is a `rest`, it takes the results and then the `forwarded` inputs."""

    entry: Entry
    callees: Sequence[Callee]
    rest: Program | None = None
    forwarded: Sequence[int] = ()
    rest_start: str = ""  # Its first node.
    # For a module that one provider made whole: the nodes in it, by who runs them.
    placed: dict[str, list[PlacedNode]] = field(default_factory=dict)
    result_names: Sequence[str] = ()

    def __post_init__(self) -> None:
        module = self.entry.module
        self.makes_guesses = any(isinstance(x, Assume) and x.is_guess for x in module.statements())
        self.reads_contents = any(
            isinstance(x, ReadSize) or (isinstance(x, Bind) and x.content is not None) for x in module.prologue
        )

    def parts(self) -> list[Program]:
        bodies = [body for callee in self.callees for body in getattr(callee, "bodies", ())]
        return bodies if self.rest is None else [*bodies, self.rest]


class VariantCompiler(Protocol):
    def __call__(self, inputs: Sequence[Any] | None, *, may_guess: bool) -> Variant: ...


class Program:
    """Runs a graph on any inputs, and compiles what that takes. Threads may share it.

    Inputs are C-contiguous, aligned host arrays, buffers on the providers' devices, lists, dicts or None. Results
    belong to the caller, and lie on the device that made them.
    """

    def __init__(
        self,
        compile_variant: VariantCompiler | None,
        origins: Callable[[], set[str]] = set,
        validate: Callable[[Sequence[Any]], None] | None = None,
        *,
        may_guess: bool = True,
    ) -> None:
        """`origins` gives the user's nodes that it stands for. `validate` sees the inputs that no variant fits."""
        self.variants: tuple[Variant, ...] = ()
        self.origins = origins
        self.may_guess = may_guess
        self._compile = compile_variant
        self._validate = validate
        self._bound: dict[Any, tuple[Variant, Any]] = {}
        self._lock = Lock()

    def prepare(self) -> Variant:
        """Compile for the usual run. Raises `NeedsExample` if the declared types do not say enough."""
        with self._lock.held:
            if not self.variants:
                self._adopt(self._compiled(None, may_guess=self.may_guess))
            return self.variants[0]

    def run(self, inputs: list[Any], run: Run | None = None, targets: Sequence[Any] | None = None) -> list[Any]:
        """A result is its entry of `targets` if it could be written there."""
        variant, binding = self.select(inputs)
        try:
            if variant.rest is None:
                return variant.entry.run(inputs, binding, run, targets)
            return _run_stages(variant, inputs, binding, run)
        except WrongGuess:
            return self._run_instead_of(variant, inputs, run, may_guess=False)
        except NotStored:
            return self._run_instead_of(variant, inputs, run, may_guess=self.may_guess)

    def select(self, inputs: list[Any]) -> tuple[Variant, Any]:
        """The variant for a run, and its binding."""
        try:
            key = tuple([(x.shape, x.dtype) for x in inputs])
        except AttributeError:
            return self._bind(inputs, self.may_guess)
        found = self._bound.get(key)
        if found is None:
            found = self._bind(inputs, self.may_guess)
            if not found[0].reads_contents:
                if len(self._bound) >= MAX_REMEMBERED_SHAPES:
                    self._bound = {}
                self._bound[key] = found
        return found

    def _bind(self, inputs: list[Any], may_guess: bool, unwanted: Variant | None = None) -> tuple[Variant, Any]:
        tried: set[Variant | None] = {unwanted}
        while True:
            for variant in self.variants:
                if variant in tried or (variant.makes_guesses and not may_guess):
                    continue
                tried.add(variant)
                try:
                    if (binding := self._binding(variant, inputs)) is not None:
                        return variant, binding
                except WrongGuess:
                    may_guess = False
            if self._validate is not None:
                self._validate(inputs)
            with self._lock.held:
                if any(v not in tried and (may_guess or not v.makes_guesses) for v in self.variants):
                    continue  # Another thread has compiled one meanwhile.
                variant = self._compiled(inputs, may_guess=may_guess)
                # One that stands in for a failed variant goes behind it, until a run has shown it to be needed.
                self._adopt(variant, is_preferred=unwanted is None and may_guess == self.may_guess)
            try:
                binding = self._binding(variant, inputs)
            except WrongGuess:
                may_guess = False
                continue
            if binding is None:
                raise RuntimeException(
                    f"'{variant.entry.module.name}' does not fit the inputs that it was compiled for"
                )
            return variant, binding

    def _binding(self, variant: Variant, inputs: list[Any]) -> Any:
        try:
            return variant.entry.bind(inputs)
        except FerruleError:
            if self._validate is not None:  # A feed that breaks its declaration is told so first.
                self._validate(inputs)
            raise

    def _compiled(self, inputs: Sequence[Any] | None, *, may_guess: bool) -> Variant:
        if self._compile is None:
            raise NotStored("a stored plan lacks a variant")
        return self._compile(inputs, may_guess=may_guess)

    def _adopt(self, variant: Variant, *, is_preferred: bool = True) -> None:
        others = self.variants[: MAX_VARIANTS - 1]
        self.variants = (variant, *others) if is_preferred else (*others, variant)
        self._bound = {}

    def _run_instead_of(self, failed: Variant, inputs: list[Any], run: Run | None, *, may_guess: bool) -> list[Any]:
        """`failed` stays until this has succeeded, so that an invalid feed does not cost it."""
        variant, binding = self._bind(inputs, may_guess, unwanted=failed)
        try:
            results = _run_stages(variant, inputs, binding, run)
        except (WrongGuess, NotStored) as reason:
            self._drop(failed)
            return self._run_instead_of(variant, inputs, run, may_guess=may_guess and isinstance(reason, NotStored))
        self.may_guess = self.may_guess and may_guess
        self._drop(failed)
        return results

    def _drop(self, failed: Variant) -> None:
        with self._lock.held:
            self.variants = tuple(variant for variant in self.variants if variant is not failed)
            self._bound = {}

    def parts(self, *, newest_only: bool = True) -> Iterator[Program]:
        """This program, and those of the later stages and the bodies that have been met so far."""
        pending = [self]
        while pending:
            yield (part := pending.pop())
            for variant in part.variants[: 1 if newest_only else None]:
                pending += reversed(variant.parts())

    def all_variants(self, *, newest_only: bool = False) -> Iterator[Variant]:
        for part in self.parts(newest_only=newest_only):
            yield from part.variants[: 1 if newest_only else None]


def origins_of(source: Graph) -> set[str]:
    return {name for node in all_nodes(source.nodes) for name in node.origins}


def _run_stages(variant: Variant, inputs: list[Any], binding: Any, run: Run | None) -> list[Any]:
    """In a loop, since there may be more stages than Python has frames."""
    results = variant.entry.run(inputs, binding, run)
    while (rest := variant.rest) is not None:
        inputs = results + [inputs[position] for position in variant.forwarded]
        variant, binding = rest.select(inputs)
        if variant.makes_guesses:  # It alone knows what to do about a wrong one.
            return rest.run(inputs, run)
        results = variant.entry.run(inputs, binding, run)
    return results
