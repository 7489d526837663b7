"""A program's variants as data, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from ferrule.graph import Graph, Sizes
from ferrule.graph.constraints import Constraints
from ferrule.plan.control import Control
from ferrule.plan.program import NO_SIZES, Program, Variant, VariantCompiler, compiling
from ferrule.plan.steps import Action, Launch, Plan, Read, Run, Step, copy_result
from ferrule.providers.selection import OpenProvider
from ferrule.storage import StoringProvider, Unstorable

# What binding a run needs of `Constraints`.
_BINDING = ("signature", "contents", "pinned", "definitions", "conditions", "unknown")


class _NotStored(Exception):
    """A run needs a variant that was not among those stored."""


class _NoCompiler:
    def compile(self, source: Graph, inputs: Sequence[Any] | None, earlier: Sizes, stage: int) -> Variant:
        raise _NotStored


class _RestoredPart(Program):
    def __init__(self, origins: set[str]) -> None:
        super().__init__(_NoCompiler(), Graph())
        self._origins = origins

    def origins(self) -> set[str]:
        return self._origins


class RestoredProgram(Program):
    """It has no graph. For a run that needs another variant of any part, it starts over from what `thaw` gives.

    The stored variants stay until such a run has succeeded, so an invalid feed does not cost them.
    """

    def __init__(
        self, validate: Callable[[Sequence[Any]], None], thaw: Callable[[], tuple[VariantCompiler, Graph]]
    ) -> None:
        super().__init__(_NoCompiler(), Graph(), validate=validate)
        self._thaw = thaw
        self._successor: Program | None = None

    @property
    def is_restored(self) -> bool:
        return isinstance(self._compiler, _NoCompiler)

    @contextmanager
    def _starting_over(self) -> Iterator[Program]:
        with compiling.held:
            self._successor = fresh = self._successor or Program(*self._thaw(), validate=self._validate)
        yield fresh
        with compiling.held:
            if self.is_restored:
                self._compiler, self.source, self.variants = fresh._compiler, fresh.source, fresh.variants
            self._bound = {}

    def run(self, inputs: list[Any], run: Run | None = None) -> list[Any]:
        try:
            return Program.run(self, inputs, run)
        except _NotStored:
            pass
        with self._starting_over() as fresh:
            return fresh.run(inputs, run)

    def select(self, inputs: list[Any], earlier: Sizes = NO_SIZES) -> tuple[Variant, Sizes, Sizes]:
        try:
            return Program.select(self, inputs, earlier)
        except _NotStored:
            pass
        with self._starting_over() as fresh:
            return fresh.select(inputs, earlier)


def store(program: Program) -> list[Any]:
    """Each part's variants, or else its origins. Parts name each other by position, so nothing nests."""
    parts, stored = [program], []

    def number(part: Program) -> int:
        parts.append(part)
        return len(parts) - 1

    for part in parts:
        variants = [_store_variant(variant, number) for variant in part.variants]
        stored.append([variants, set() if variants else part.origins()])
    return stored


def _store_variant(variant: Variant, number: Callable[[Program], int]) -> list[Any]:
    plan = variant.plan
    return [
        [getattr(variant.constraints, name) for name in _BINDING],
        [[_store_action(step.action, number), step.reads, step.writes] for step in plan.steps],
        [plan.slot_count, plan.results, plan.result_names],
        variant.types,
        variant.rest and number(variant.rest),
    ]


def _store_action(action: Action, number: Callable[[Program], int]) -> list[Any]:
    if isinstance(action, Launch):
        if not isinstance(provider := action.provider.provider, StoringProvider):
            raise Unstorable(f"part of it runs on '{action.provider.name}'")
        return ["launch", provider.store(action.executable), action.nodes]
    if isinstance(action, Control):
        return ["control", replace(action, bodies=[]), [number(body) for body in action.bodies]]
    if isinstance(action, Read):
        return ["read", action.value]
    if action is copy_result:
        return ["copy"]
    raise Unstorable(f"it has the step {action}")


def restore(program: RestoredProgram, stored: list[Any], provider: OpenProvider) -> None:
    parts = [program, *(_RestoredPart(origins) for _, origins in stored[1:])]
    for part, (variants, _) in zip(parts, stored, strict=True):
        part.variants = tuple(_restore_variant(variant, parts, provider) for variant in variants)


def _restore_variant(stored: list[Any], parts: list[Program], provider: OpenProvider) -> Variant:
    binding, actions, (slot_count, results, names), types, rest = stored
    constraints = Constraints()
    vars(constraints).update(zip(_BINDING, binding, strict=True))
    steps = [Step(_restore_action(action, parts, provider), reads, writes) for action, reads, writes in actions]
    plan = Plan(steps, len(constraints.signature), slot_count, results)
    plan.result_names = names
    return Variant(constraints, plan, types, rest and parts[rest])


def _restore_action(stored: list[Any], parts: list[Program], provider: OpenProvider) -> Action:
    match stored:
        case ["launch", executable, nodes]:
            return Launch(provider, cast(StoringProvider, provider.provider).restore(executable), nodes)
        case ["control", control, bodies]:
            return replace(control, bodies=[parts[body] for body in bodies])
        case ["read", value]:
            return Read(value)
    return copy_result
