"""Applies rewrites to a typed graph, and keeps it valid and recognisable."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ferrule import debug
from ferrule.errors import EPFail
from ferrule.graph import Builder, Graph, NeedsExample, Node, TensorType, Value, decomposition
from ferrule.graph.nodes import SIZE_READERS
from ferrule.graph.rules import Function
from ferrule.graph.verifier import verify

# Proposes what replaces a node's outputs, or None. It changes nothing itself.
Rewrite: TypeAlias = Callable[[Builder, Node], Value | Sequence[Value] | None]

ANY = "*"
# A pair of rewrites that undo each other would otherwise never finish.
MAX_SWEEPS = 32
# A node stands for about this many others at most, so that long chains and many copies cost linear time.
MAX_ORIGINS = 256


class Rewrites:
    """`@rewrites("Mul")` adds a rewrite that looks at every Mul. Earlier ones are tried first."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.plugin: str | None = None  # Whose fault an error is.
        self.by_op: dict[str, list[Rewrite]] = {}

    def __call__(self, *ops: str) -> Callable[[Function], Function]:
        def register(rewrite: Function) -> Function:
            for op in ops:
                self.by_op.setdefault(op, []).append(rewrite)
            return rewrite

        return register

    def for_node(self, node: Node) -> Iterator[Rewrite]:
        yield from self.by_op.get(node.op, ())
        yield from self.by_op.get(ANY, ())


def apply(graph: Graph, *groups: Rewrites, limit: int = sys.maxsize) -> int:
    """Rewrite until nothing changes or `limit` is reached, and return the number of rewrites."""
    total = 0
    for _ in range(MAX_SWEEPS):
        count = _sweep(graph, groups, limit - total)
        if count == 0:
            break
        total += count
        graph.refresh_types()
    finish(graph, " + ".join(group.name for group in groups))
    return total


def decompose(graph: Graph, should: Callable[[Node], bool]) -> None:
    """Replace the nodes that `should` picks by simpler ones, again and again, as far as decompositions exist."""
    rewrites = Rewrites("decompose")

    @rewrites(ANY)
    def expand(g: Builder, node: Node) -> list[Value] | None:
        return g.decompose(node) if node.op in decomposition and should(node) else None

    apply(graph, rewrites)


def finish(graph: Graph, title: str) -> None:
    debug.show("graph", f"after {title}", graph)
    if debug.enabled("verify"):
        verify(graph)


def _sweep(graph: Graph, groups: Sequence[Rewrites], limit: int) -> int:
    placed: list[Node] = []
    dead: set[Node] = set()
    count = 0
    for node in graph.nodes:
        if node in dead:
            continue
        proposal = _propose(graph, groups, node) if count < limit and node.op not in SIZE_READERS else None
        if proposal is None:
            placed.append(node)
            continue
        made, results = proposal
        count += 1
        for old, new in zip(node.outputs, results, strict=True):
            new.name = new.name or old.name
            graph.replace(old, new)
        removed = _remove_unused([node, *made])
        dead.update(removed)
        fresh = set(made)
        # A node that a rewrite has built under another's name stands for that one alone.
        named = {new.name for new in made} - {node.name}
        heirs = [new for new in made if new not in dead and new.name not in named]
        _inherit_names(heirs, [old for old in removed if old not in fresh and old.name not in named], results)
        placed += made
    graph.nodes = [node for node in placed if node not in dead]
    return count


def _propose(graph: Graph, groups: Sequence[Rewrites], node: Node) -> tuple[list[Node], list[Value]] | None:
    for group in groups:
        for rewrite in group.for_node(node):
            try:
                proposal = _try(graph, rewrite, node)
            except Exception as error:
                if group.plugin is None or isinstance(error, NeedsExample | MemoryError):
                    raise
                raise EPFail(
                    f"the rewrite {rewrite.__name__} of the plugin '{group.plugin}' failed at {node}: {error!r}"
                ) from error
            if proposal is not None:
                return proposal
    return None


def _try(graph: Graph, rewrite: Rewrite, node: Node) -> tuple[list[Node], list[Value]] | None:
    with Builder(graph, node) as g:
        found = rewrite(g, node)
    if found is None:
        for unused in g.nodes:
            unused.detach()
        return None
    results = [found] if isinstance(found, Value) else list(found)
    for old, new in zip(node.outputs, results, strict=True):
        _match_types(g, rewrite, node, old, new)
    return g.nodes, results


def _match_types(g: Builder, rewrite: Rewrite, node: Node, old: Value, new: Value) -> None:
    if not isinstance(old.type, TensorType) or not isinstance(new.type, TensorType):
        return
    if old.dtype != new.dtype or old.rank != new.rank:
        raise AssertionError(f"{rewrite.__name__} turned {old.type} into {new.type} at {node}")
    constraints = g.graph.constraints
    for a, b in zip(old.shape, new.shape, strict=True):
        if isinstance(a, int) and isinstance(b, int) and a != b:
            raise AssertionError(f"{rewrite.__name__} turned {old.type} into {new.type} at {node}")
    # The same size may have been derived another way; readers know it by its old spelling.
    if new.producer in g.nodes:
        new.type = TensorType(new.dtype, map(constraints.resolve, old.shape))


def _remove_unused(candidates: list[Node]) -> list[Node]:
    removed: dict[Node, None] = {}
    while candidates:
        node = candidates.pop()
        if node not in removed and not node.is_needed:
            removed[node] = None
            node.detach()
            candidates += [value.producer for value in node.operands if value.producer is not None]
    return list(removed)


def _inherit_names(made: list[Node], removed: list[Node], results: list[Value]) -> None:
    """A new node takes the name of a removed one of its own operator, or else of the node that was rewritten."""
    origins = tuple(dict.fromkeys(name for node in reversed(removed) for name in node.origins))
    if not made:
        heir = next((value.producer for value in results if value.producer is not None), None)
        if heir is not None and len(heir.origins) < MAX_ORIGINS:
            heir.origins = tuple(dict.fromkeys(heir.origins + origins))
        return
    twins = {node.op: node for node in reversed(removed)}
    taken: set[str] = set()
    heirs = {node: twins.pop(node.op) for node in reversed(made) if node.op in twins}
    for node, twin in heirs.items():
        node.name = twin.name
        node.metadata = twin.metadata
        taken.add(twin.name)
    for node in reversed(made):
        node.origins = origins or node.origins
        if node not in heirs:
            if len(made) > 1 or node.name in taken:
                stem = f"{node.name}/{node.op.rpartition('.')[2]}"
                node.name = stem if stem not in taken else f"{stem}_{len(taken)}"
            taken.add(node.name)
        for position, value in enumerate(node.outputs):
            value.name = value.name or f"{node.name}:{position}"
