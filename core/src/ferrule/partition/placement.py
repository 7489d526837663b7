"""Gives each node to the first provider that takes it, whole or in parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule import passes
from ferrule.errors import EPFail, FerruleError
from ferrule.graph import Builder, DType, Graph, Node, TensorType, Value, decomposition
from ferrule.ops.control import CONTROL_FLOW
from ferrule.passes.half_precision import MOVES, WITH_CACHE, can_widen, half_type, widen_halves
from ferrule.providers.selection import OpenProvider

# Decomposing exposes clean-ups and half-precision nodes, and those rarely expose more to decompose.
MAX_ROUNDS = 4

ENGINE = "ferrule.Engine"  # Stands for the nodes that an engine has claimed.
RUN_BY_CORE = frozenset({ENGINE, *CONTROL_FLOW})


@dataclass(frozen=True)
class Placement:
    provider: OpenProvider | None  # None for what the core runs, and for a node that all refuse.
    refusals: tuple[tuple[str, str], ...] = ()  # Each earlier provider, with its reason.


def place(graph: Graph, providers: Sequence[OpenProvider], level: int) -> dict[Node, Placement]:
    """Decomposes the nodes of `graph` as far as the providers need."""
    decomposed: list[Node] = []

    def should_decompose(node: Node) -> bool:
        if remaining and half_type(node) is not None and can_widen(graph, node) and _should_widen(node, providers):
            return False  # A part of another operator, which may have a kernel once it is float32.
        for position, provider in enumerate(providers):
            if refusal(provider, node) is None:
                return False
            later = providers[position + 1 :]
            if not any(refusal(other, node) is None for other in later) or _takes_parts(graph, provider, node):
                break
        decomposed.append(node)
        return True

    for remaining in reversed(range(MAX_ROUNDS)):
        decomposed.clear()
        passes.decompose(graph, should_decompose)
        if not (widen_for(graph, providers) + len(decomposed)):
            break
        if level >= 1 and remaining:
            passes.simplify(graph)
    return {node: _first_taker(node, providers) for node in graph.nodes}


def widen_for(graph: Graph, providers: Sequence[OpenProvider]) -> int:
    """Widen the half-precision nodes that the preferred provider runs only in float32."""
    return widen_halves(graph, lambda node: _should_widen(node, providers))


def _should_widen(node: Node, providers: Sequence[OpenProvider]) -> bool:
    for provider in providers:
        if refusal(provider, node) is None:
            return False
        if provider.manifest.has_kernel(node.op, [DType.FLOAT]):
            return True
        # Its parts would be widened one by one, and fusions should see it whole.
        is_whole = node.op in decomposition and node.op not in MOVES | WITH_CACHE
        if is_whole and provider.manifest.has_kernel("Add", [DType.FLOAT]):
            return refusal(provider, _sum_of(half_type(node) or DType.FLOAT16)) is not None
    return False


def _sum_of(dtype: DType) -> Node:
    a, b, total = (Value("", TensorType(dtype, [2])) for _ in range(3))
    return Node("Add", [a, b], [total])


def refusal(provider: OpenProvider, node: Node) -> str | None:
    try:
        return provider.provider.supports(node)
    except FerruleError:
        raise
    except Exception as error:
        raise EPFail(f"the provider '{provider.name}' failed when asked about {node}: {error!r}") from error


def would_take(graph: Graph, provider: OpenProvider, node: Node) -> bool:
    """As it is, widened to float32, or in parts."""
    is_widened = half_type(node) is not None and provider.manifest.has_kernel(node.op, [DType.FLOAT])
    return is_widened or refusal(provider, node) is None or _takes_parts(graph, provider, node)


def _takes_parts(graph: Graph, provider: OpenProvider, node: Node) -> bool:
    if node.op not in decomposition:
        return False
    g = Builder(graph, node)
    try:
        g.decompose(node)
        return all(refusal(provider, part) is None or _takes_parts(graph, provider, part) for part in g.nodes)
    finally:
        for part in g.nodes:
            part.detach()


def _first_taker(node: Node, providers: Sequence[OpenProvider]) -> Placement:
    refusals: list[tuple[str, str]] = []
    for provider in () if node.op in RUN_BY_CORE else providers:
        reason = refusal(provider, node)
        if reason is None:
            return Placement(provider, tuple(refusals))
        refusals.append((provider.name, str(reason)))
    return Placement(None, tuple(refusals))
