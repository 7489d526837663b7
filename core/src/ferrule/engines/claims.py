"""Lets engines claim nodes before any pass has run. Each claim becomes one opaque node, which passes leave alone."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from ferrule import passes
from ferrule.engines.costs import is_worthwhile
from ferrule.engines.executable import EngineExecutable, Runner, SessionServices
from ferrule.engines.offers import Offers, is_core_work
from ferrule.engines.sizes import symbol_ranges
from ferrule.errors import EPFail, FerruleError
from ferrule.graph import Checker, DType, Graph, Node, TensorType, Type, Value, dims, type_rule
from ferrule.graph.graphs import all_nodes
from ferrule.graph.nodes import SIZE_READERS, Copies
from ferrule.partition import ENGINE, Outcome
from ferrule.partition.placement import would_take
from ferrule.partition.segments import alternating_runs
from ferrule.providers import EngineProvider, NodesRefused
from ferrule.providers.selection import OpenProvider

logger = logging.getLogger("ferrule")

# Each round builds a segment again without the nodes that the last one refused.
MAX_ROUNDS = 8

Refusals: TypeAlias = Mapping[tuple[str, str], str]  # By the names of an engine and of a node.


@type_rule(ENGINE, random=True)  # So that it is never folded or merged.
def engine_type(check: Checker, *inputs: Value, executable: Any, types: Any) -> list[Type]:
    return list(types)


class SessionCompiler(Protocol):
    """What a claim needs of its session's compiler."""

    def runner(self, graph: Graph, claims: Claims) -> Runner: ...

    def take_engine_warning(self) -> bool: ...


@dataclass(frozen=True)
class Claims:
    providers: Sequence[OpenProvider]  # All of a session's, in order.
    keeps_all: bool  # Even claims that are too small to pay.
    may_store: bool  # Whether engines may go to disk.
    refused: Refusals = field(default_factory=dict)

    def make(self, whole: Graph, graph: Graph, outcome: Outcome, session: SessionCompiler) -> None:
        """`graph` is `whole` or one of its regions."""
        for position, entry in enumerate(self.providers):
            if isinstance(entry.provider, EngineProvider):
                earlier = [x for x in self.providers[:position] if not isinstance(x.provider, EngineProvider)]
                context = SessionServices(
                    symbol_ranges(whole, entry.provider.shape_ranges),
                    functools.partial(self._runner, session, entry),
                    session.take_engine_warning,
                )
                _Claimant(self, entry, earlier, graph, outcome, context).claim()

    def _runner(
        self, session: SessionCompiler, entry: OpenProvider, graph: Graph, reasons: Mapping[str, str]
    ) -> Runner:
        refused = {**self.refused, **{(entry.name, name): reason for name, reason in reasons.items()}}
        return session.runner(graph, replace(self, refused=refused))


class _Claimant:
    def __init__(
        self,
        claims: Claims,
        entry: OpenProvider,
        earlier: Sequence[OpenProvider],
        graph: Graph,
        outcome: Outcome,
        context: SessionServices,
    ) -> None:
        assert isinstance(entry.provider, EngineProvider)
        self._claims = claims
        self._entry = entry
        self._provider = entry.provider
        self._earlier = earlier
        self._graph = graph
        self._outcome = outcome
        self._context = context
        self._refused = {name: why for (engine, name), why in claims.refused.items() if engine == entry.name}
        self._offers = Offers(entry, graph, self._refused)

    def claim(self) -> None:
        taken = self._acceptable()
        for remaining in reversed(range(MAX_ROUNDS)):
            known = _known_nodes(self._graph, taken)
            nodes = [node for node in self._graph.nodes if node in known]
            is_whole = len(taken) == len(self._graph.nodes) and self._graph.constraints.parent is None
            again: set[Node] = set()
            for is_claimed, run in _runs(self._graph, taken, known):
                try:
                    nodes += self._replaced(run, known, is_whole=is_whole) if is_claimed else run
                except NodesRefused as refusal:
                    nodes += run
                    again.update(self._without_refused(run, known, refusal, is_final=not remaining))
            self._graph.nodes = _with_known_in_place(nodes, known)
            self._graph.remove_dead_nodes()
            if not again:
                return
            taken = again | {node for node in known if node.name not in self._refused}

    def _acceptable(self) -> set[Node]:
        try:
            declined = self._provider.refusals(self._graph)
        except FerruleError:
            raise
        except Exception as error:
            raise EPFail(f"the provider '{self._entry.name}' failed when asked about the graph: {error!r}") from error
        taken = set()
        for node in self._graph.nodes:
            if node.op == ENGINE or is_core_work(node) or any(would_take(self._graph, x, node) for x in self._earlier):
                continue
            reason = declined.get(node) or self._offers.refusal(node)
            if reason is None:
                taken.add(node)
            else:
                self._outcome.note(self._entry, node, str(reason))
        return taken

    def _replaced(self, run: list[Node], known: Mapping[Node, int], *, is_whole: bool) -> list[Node]:
        """The one node that stands for `run`, or `run` itself."""
        segment, inputs, outputs = _segment(self._graph, run, known)
        if not (is_whole or self._claims.keeps_all or is_worthwhile(segment, self._provider.copy_cost)):
            return self._declined(run, "too little work to pay for its copies")
        passes.decompose(segment, lambda node: self._offers.refusal_as_it_is(node) is not None)
        if not _is_proper(segment):
            return self._declined(run, "it leaves nothing to compute")
        executable = EngineExecutable(self._entry, segment, self._context, may_store=self._claims.may_store)
        try:
            executable.prepare()
        except NodesRefused:
            raise
        except EPFail as error:
            self._outcome.failures.append(str(error))
            return self._declined(run, "its build failed")
        operands: list[Value | None] = list(inputs)
        if executable.symbols:
            sizes = np.array([dims.of_atom(symbol) for symbol in executable.symbols], object)
            operands.insert(0, Value("sizes", TensorType(DType.INT64, sizes.shape), symbolic=sizes))
        for node in run:
            node.detach()
        origins = tuple(dict.fromkeys(name for node in all_nodes(segment.nodes) for name in node.origins))
        attributes = {"executable": executable, "types": tuple(value.type for value in outputs)}
        return [Node(ENGINE, operands, outputs, attributes, run[0].name, origins)]

    def _declined(self, run: list[Node], reason: str) -> list[Node]:
        for node in run:
            self._outcome.note(self._entry, node, reason)
        return run

    def _without_refused(
        self, run: list[Node], known: Mapping[Node, int], refusal: NodesRefused, *, is_final: bool
    ) -> list[Node]:
        """The nodes to try again."""
        logger.debug("the provider '%s' refuses %s", self._entry.name, refusal)
        culprits = {
            node: refusal.reasons[name]
            for node in (*run, *known)
            for name in node.origins or (node.name,)
            if name in refusal.reasons and node.name not in self._refused
        }
        if is_final or not culprits:
            self._outcome.failures.append(f"the provider '{self._entry.name}' refuses {refusal}")
            self._declined(run, "its build failed")
            return []
        for node, reason in culprits.items():
            self._refused[node.name] = reason
            self._outcome.note(self._entry, node, reason)
        return [node for node in run if node not in culprits]


def _known_nodes(graph: Graph, taken: set[Node]) -> dict[Node, int]:
    """Those that follow from weights and sizes alone, with their positions.

    Each segment that reads one gets its own copy, so that the engine sees a constant and the others still do.
    """
    known: dict[Node, int] = {}
    for position, node in enumerate(graph.nodes):
        follows = all(value.is_known or value.producer in known for value in node.operands)
        if node in taken and follows and not any(value.is_output for value in node.outputs):
            known[node] = position
    return known


def _runs(graph: Graph, taken: set[Node], known: Mapping[Node, int]) -> Iterator[tuple[bool, list[Node]]]:
    """No node moves past one that gives values to symbols."""
    between: list[Node] = []
    for node in graph.nodes:
        if node.op in SIZE_READERS or node.regions:
            yield from alternating_runs(between, taken.__contains__)
            yield False, [node]
            between = []
        elif node not in known:
            between.append(node)
    yield from alternating_runs(between, taken.__contains__)


def _needed(nodes: Sequence[Node], known: Mapping[Node, int]) -> list[Node]:
    """The known nodes that `nodes` read, in order."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        for value in pending.pop().operands:
            if value.producer is not None and value.producer in known and value.producer not in found:
                found.add(value.producer)
                pending.append(value.producer)
    return sorted(found, key=known.__getitem__)


def _with_known_in_place(nodes: list[Node], known: Mapping[Node, int]) -> list[Node]:
    """Each known node goes right before its first reader, where its sizes have their values."""
    waiting = dict(known)
    ordered: list[Node] = []
    for node in nodes:
        if node not in known:
            for needed in _needed([node], waiting):
                del waiting[needed]
                ordered.append(needed)
            ordered.append(node)
    for unread in waiting:
        unread.detach()
    return ordered


def _segment(graph: Graph, run: list[Node], known: Mapping[Node, int]) -> tuple[Graph, list[Value], list[Value]]:
    """A copy, and the values of `graph` that are its inputs and outputs."""
    nodes = [*_needed(run, known), *run]
    inside = set(nodes)
    read = (value for node in nodes for value in node.operands)
    inputs = list(dict.fromkeys(value for value in read if not value.is_known and value.producer not in inside))
    outputs = [v for node in run for v in node.outputs if v.is_output or not inside.issuperset(v.users)]
    copies = Copies()
    segment = Graph(graph.name, [copies[value] for value in inputs], [], [], graph.constraints, graph.evaluator)
    segment.nodes = [copies.node(node) for node in nodes]
    segment.set_outputs(copies[value] for value in outputs)
    return segment, inputs, outputs


def _is_proper(segment: Graph) -> bool:
    """Taking nodes apart may show that an output is an input, a constant or another output."""
    outputs = segment.outputs
    return len(set(outputs)) == len(outputs) > 0 and all(value.producer is not None for value in outputs)
