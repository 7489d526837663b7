"""A program's variants as data, and back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ferrule.graph import Node
from ferrule.module import Callee, ModuleProvider, NodeCallee
from ferrule.plan.control import Control
from ferrule.plan.program import Program, Variant
from ferrule.storage import Unstorable


def store(program: Program) -> list[Any]:
    """Each part's variants, or else its origins. Parts name each other by position, so nothing nests."""
    parts = [program]
    stored = []

    def number(part: Program) -> int:
        parts.append(part)
        return len(parts) - 1

    for part in parts:
        variants = [_store_variant(variant, number) for variant in part.variants]
        stored.append([variants, set() if variants else part.origins(), part.may_guess])
    return stored


def _store_variant(variant: Variant, number: Callable[[Program], int]) -> list[Any]:
    callees = [_store_callee(callee, number) for callee in variant.callees]
    notes = [variant.forwarded, variant.rest_start, variant.placed, variant.result_names]
    return [variant.entry.module, callees, variant.rest and number(variant.rest), notes]


def _store_callee(callee: Callee, number: Callable[[Program], int]) -> Any:
    if isinstance(callee, Control):
        return [replace(callee, bodies=[]), [number(body) for body in callee.bodies]]
    if not isinstance(callee, NodeCallee) or callee.is_foreign:
        raise Unstorable(f"{callee.subject} is defined outside Ferrule")
    if callee.node.attributes.get("seed") is not None:
        raise Unstorable(f"{callee.node} would repeat its numbers if a restored plan had to start over")
    return callee.node


def restore(program: Program, stored: list[Any], provider: ModuleProvider) -> None:
    """Only `program` itself has a graph to compile further variants from."""
    parts = [program, *(Program(None, origins.copy) for _, origins, _ in stored[1:])]

    def callee(data: Any) -> Callee:
        if isinstance(data, Node):
            assert provider.evaluator is not None
            return NodeCallee(data, provider.evaluator)
        control, bodies = data
        return replace(control, bodies=[parts[body] for body in bodies])

    for part, (variants, _, may_guess) in zip(parts, stored, strict=True):
        part.may_guess = may_guess
        for module, stored_callees, rest, notes in variants:
            callees = list(map(callee, stored_callees))
            part.variants += (Variant(provider.load(module, callees), callees, rest and parts[rest], *notes),)
