"""The way from an untyped graph to a loaded module: specialize, optimize, place, lower."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ferrule import passes
from ferrule.errors import FallbackWarning, FerruleError, InvalidGraph, RuntimeException
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.model import listing
from ferrule.graph import Graph, NeedsExample, Node, WrongGuess
from ferrule.graph.checker import NeedsValue
from ferrule.graph.regions import pass_constants_in
from ferrule.graph.specialize import Stage, specialize
from ferrule.locks import Lock, no_fork
from ferrule.module import Callee, Interpreter, ModuleProvider, NodeCallee
from ferrule.module.verifier import finished
from ferrule.partition import ENGINE, RUN_BY_CORE, Outcome, Placement, place, widen_for
from ferrule.plan.callees import PlacedNode, engine_callee
from ferrule.plan.collector import without_full_collections
from ferrule.plan.control import UNTYPED_CONTROL
from ferrule.plan.program import Program, Variant, origins_of
from ferrule.plan.segmented import SegmentedModule
from ferrule.plan.stages import hand_over
from ferrule.providers import EngineProvider
from ferrule.providers.custom import CustomOperators, custom_provider
from ferrule.providers.discovery import HOST, plugins
from ferrule.providers.kernels import data_type
from ferrule.providers.selection import OpenProvider

if TYPE_CHECKING:
    from ferrule.engines import Claims

# Each stage copies the nodes that are still to come, so their number has to be bounded.
MAX_STAGES = 1000


class Compiler:
    """Serves one session. With `strict`, a node that falls back to the CPU provider is an error.

    A lone provider that makes modules gets each graph whole, unless `in_segments` is set. Engines in host memory are
    calls in that module.
    """

    def __init__(
        self,
        providers: Sequence[OpenProvider],
        level: int = 99,
        *,
        strict: bool = False,
        in_segments: bool = False,
        stores_engines: bool = True,
    ) -> None:
        others = [entry for entry in providers if not isinstance(entry.provider, EngineProvider)]
        self.providers = [*others, *custom_provider()]
        self.claims: Claims | None = None
        if len(others) < len(providers):
            with no_fork:
                from ferrule.engines import Claims  # It imports `onnx`, which is slow.

            self.claims = Claims(providers, keeps_all=strict, may_store=stores_engines)
        self.level = level
        self.strict = strict
        self.compilations = 0
        self.has_devices = any(entry.provider.device is not None for entry in providers)
        self.evaluator = next(filter(None, (entry.provider.evaluator for entry in providers)), None)
        self.rewrites = _plugin_rewrites(providers)
        self.has_warned = False
        self._engine_warnings = iter([True])  # Copies of this compiler share it.
        lone = others[0].provider if len(others) == 1 and not in_segments and not self.has_devices else None
        self._whole = lone if isinstance(lone, ModuleProvider) else None
        self._lock = Lock()  # For what the providers share between the session's modules.

    def program(
        self,
        source: Graph,
        stage: int = 0,
        validate: Callable[[Sequence[Any]], None] | None = None,
        *,
        may_guess: bool = True,
    ) -> Program:
        """`source` is untyped, or a typed graph of one stage. It must not change afterwards."""
        compile_variant = functools.partial(self.compile, source, stage=stage)
        return Program(compile_variant, functools.partial(origins_of, source), validate, may_guess=may_guess)

    def compile(self, source: Graph, inputs: Sequence[Any] | None, *, may_guess: bool, stage: int = 0) -> Variant:
        if stage >= MAX_STAGES:
            raise InvalidGraph(f"more than {MAX_STAGES} shapes in a row depend on the data computed before them")
        reads_sizes = may_guess and self._whole is not None and self._whole.reads_sizes
        try:
            with self._lock.held, without_full_collections(len(source.nodes) + len(source.inputs)):
                try:
                    variant = self._compile(source, inputs, stage, reads_sizes=reads_sizes)
                except WrongGuess:
                    variant = self._compile(source, inputs, stage, reads_sizes=False)
                self.compilations += 1
                return variant
        except (FerruleError, MemoryError, NeedsExample, Warning):
            raise
        except Exception as error:
            raise RuntimeException(
                f"Ferrule failed to compile the graph '{source.name}': {error!r}. This is a fault in Ferrule; "
                "a lower graph_optimization_level may avoid it."
            ) from error

    def _compile(self, source: Graph, inputs: Sequence[Any] | None, stage: int, *, reads_sizes: bool) -> Variant:
        typed = self.specialize(source, inputs, stage, reads_sizes=reads_sizes)
        graph = typed.graph
        forwarded = [] if typed.rest is None else hand_over(graph, typed.rest)
        has_regions = any(node.regions for node in graph.nodes)
        try:
            outcome = Outcome()
            placements = self.optimize_and_place(graph, outcome)
            self._check(placements, outcome)
            controls = {node: self._control(node) for node in placements if node.op in UNTYPED_CONTROL}
            engines = {node: engine_callee(node) for node in placements if node.op == ENGINE}
            controls |= engines
            if self._whole is not None and not 0 < len(engines) == len(placements):
                variant = self._as_whole(self._whole, graph, placements, controls)
            else:
                variant = self._in_segments(graph, placements, controls)
        except (FerruleError, NeedsValue) as error:
            if has_regions or graph.constraints.latest_guess or isinstance(error, NeedsValue):
                raise WrongGuess from error  # A run need not meet this fault.
            raise
        if typed.rest is None:
            variant.result_names = [value.name for value in graph.outputs]
        else:
            variant.rest = self.program(typed.rest, stage + 1, may_guess=reads_sizes)
            variant.forwarded = forwarded
            variant.rest_start = str(typed.rest.nodes[0])
        return variant

    def specialize(self, source: Graph, inputs: Sequence[Any] | None, stage: int, *, reads_sizes: bool) -> Stage:
        return specialize(source, self.evaluator, inputs, f"{stage}." if stage else "", reads_sizes=reads_sizes)

    def runner(self, graph: Graph, claims: Claims) -> Callable[[list[Any]], list[Any]]:
        """For a segment that an engine has failed on. `claims` keep it from those nodes."""
        other = copy.copy(self)
        other.claims = claims
        other.has_warned = True  # The engine's own warning has the cause.
        return other.program(graph).run

    def take_engine_warning(self) -> bool:
        """True once in a session."""
        return next(self._engine_warnings, False)

    def optimize_and_place(self, whole: Graph, outcome: Outcome | None = None) -> dict[Node, Placement]:
        outcome = outcome or Outcome()
        placements: dict[Node, Placement] = {}
        for graph in whole.with_regions():
            if self.claims is not None:
                self.claims.make(whole, graph, outcome, self)
            widen_for(graph, self.providers)
            passes.optimize(graph, self.level, self.rewrites)
            placements |= place(graph, self.providers, self.level)
            pass_constants_in(graph)
        if outcome.reasons:
            for node, found in placements.items():
                placements[node] = Placement(found.provider, (*outcome.refusals(node), *found.refusals))
        return placements

    def _control(self, node: Node) -> Callee:
        """The node is left with only the operands that a call needs."""
        control, operands = UNTYPED_CONTROL[node.op].of(node, self.program)
        node.detach()
        node.inputs = list(operands)
        for value in operands:
            value.users[node] = None
        return control

    def _as_whole(
        self,
        provider: ModuleProvider,
        graph: Graph,
        placements: Mapping[Node, Placement],
        controls: Mapping[Node, Callee],
    ) -> Variant:
        placed: dict[str, list[PlacedNode]] = {}
        for node, found in placements.items():
            if node.op == ENGINE:
                continue
            runner = "core" if node in controls else (found.provider or self.providers[0]).name
            placed.setdefault(runner, []).append(PlacedNode(node.name, node.op, node.origins, found.refusals))
        module, called = provider.lower(graph)
        callees = [controls.get(node) or self._node_callee(node) for node in called]
        return Variant(provider.load(module, callees), callees, placed=placed)

    def _node_callee(self, node: Node) -> Callee:
        if node.op in CustomOperators.kernel_list():
            return NodeCallee(node, CustomOperators.bound_kernel, is_foreign=True)
        assert self.evaluator is not None
        return NodeCallee(node, self.evaluator)

    def _in_segments(
        self, graph: Graph, placements: Mapping[Node, Placement], controls: Mapping[Node, Callee]
    ) -> Variant:
        built = SegmentedModule(graph, placements, controls, has_devices=self.has_devices)
        return Variant(Interpreter(finished(built.module), built.callees, built.devices), built.callees)

    def _check(self, placements: Mapping[Node, Placement], outcome: Outcome) -> None:
        refused = {n: found for n, found in placements.items() if found.provider is None and n.op not in RUN_BY_CORE}
        if refused:
            raise Unsupported(f"no provider in use can run these nodes:\n{summarize(refused)}")
        fallen = {n: found for n, found in placements.items() if found.refusals and _name_of(found) == HOST}
        if fallen and self.strict:
            raise Unsupported(
                f"session.disable_cpu_ep_fallback is set, but these nodes need the CPU:\n{summarize(fallen)}"
                + "".join(f"\nThe cause: {failure}" for failure in outcome.failures[:1])
            )
        if outcome.failures:
            self.has_warned = True
            if self.take_engine_warning():
                warnings.warn(
                    f"{outcome.failures[0]}. The next provider takes its place.", FallbackWarning, stacklevel=2
                )
        if fallen and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"{len(fallen)} of {len(placements)} nodes fall back to the CPU provider (`ferrule explain` shows "
                f"them all):\n{summarize(fallen, most=5)}",
                FallbackWarning,
                stacklevel=2,
            )


def _name_of(placement: Placement) -> str | None:
    return None if placement.provider is None else placement.provider.name


def summarize(placements: Mapping[Node, Placement], most: int | None = None) -> str:
    """A line for each operator, type and reason."""
    groups: dict[str, dict[str, None]] = {}
    for node, placement in placements.items():
        reasons = "; ".join(f"{name}: {reason}" for name, reason in placement.refusals)
        groups.setdefault(f"{node.op} on {data_type(node) or 'no tensor'} ({reasons})", {})[node.name] = None
    lines = [f"  {kind}: {listing(names, 3)}" for kind, names in groups.items()]
    if most is not None and len(lines) > most:
        lines[most:] = [f"  and {len(lines) - most} more kinds"]
    return "\n".join(lines)


def _plugin_rewrites(providers: Sequence[OpenProvider]) -> list[passes.Rewrites]:
    in_use = [entry.plugin for entry in providers]
    offering = [plugin for plugin in plugins() if "rewrites" in plugin.manifest.features]
    active = [plugin for plugin in offering if plugin.manifest.kind == "extension" or plugin in in_use]
    return [group for plugin in active for group in plugin.call("ferrule_rewrites") or ()]
