"""The way from an untyped graph to a plan: specialize, optimize, place, compile."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule import passes
from ferrule.errors import EPFail, FallbackWarning, FerruleError, InvalidGraph, RuntimeException
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.model import listing
from ferrule.graph import Graph, NeedsExample, Node, Sizes, Value
from ferrule.graph.specialize import Stage, specialize
from ferrule.ops.control import CONTROL_FLOW
from ferrule.partition import Placement, Segment, place, segments, widen_for
from ferrule.plan.control import CONTROL_STEPS
from ferrule.plan.program import Program, Variant
from ferrule.plan.steps import Action, Launch, PlacedNode, Plan, Read, Step, Transfer, copy_result
from ferrule.providers.custom import custom_provider
from ferrule.providers.devices import Device
from ferrule.providers.discovery import HOST, plugins
from ferrule.providers.kernels import data_type
from ferrule.providers.selection import OpenProvider

# Each stage copies the nodes that are still to come, so their number has to be bounded.
MAX_STAGES = 1000


class Compiler:
    """Serves one session. With `strict`, a node that falls back to the CPU provider is an error."""

    def __init__(self, providers: Sequence[OpenProvider], level: int = 99, *, strict: bool = False) -> None:
        self.providers = [*providers, *custom_provider()]
        self.level, self.strict = level, strict
        self.compilations = 0
        self.has_devices = any(entry.provider.device is not None for entry in providers)
        self.evaluator = next(filter(None, (entry.provider.evaluator for entry in providers)), None)
        self.rewrites = _plugin_rewrites(providers)
        self.has_warned = False

    def program(self, source: Graph) -> Program:
        """`source` is untyped, or a typed graph of one stage. It must not change afterwards."""
        return Program(self, source)

    def compile(self, source: Graph, inputs: Sequence[Any] | None, earlier: Sizes, stage: int) -> Variant:
        if stage >= MAX_STAGES:
            raise InvalidGraph(f"more than {MAX_STAGES} shapes in a row depend on the data computed before them")
        try:
            typed, placements = self.analyze(source, inputs, earlier, stage)
            self._check(placements)
            graph, types = typed.graph, [value.type for value in typed.graph.outputs]
            plan = _PlanBuilder(self, graph, placements).build(is_last=typed.rest is None)
        except (FerruleError, MemoryError, NeedsExample, Warning):
            raise
        except Exception as error:
            raise RuntimeException(
                f"Ferrule failed to compile the graph '{source.name}': {error!r}. This is a fault in Ferrule; "
                "a lower graph_optimization_level may avoid it."
            ) from error
        self.compilations += 1
        rest = None if typed.rest is None else Program(self, typed.rest, stage + 1)
        return Variant(graph.constraints, plan, types, rest)

    def analyze(
        self, source: Graph, inputs: Sequence[Any] | None, earlier: Sizes, stage: int
    ) -> tuple[Stage, dict[Node, Placement]]:
        """All but code generation."""
        typed = self.specialize(source, inputs, earlier, stage)
        widen_for(typed.graph, self.providers)
        passes.optimize(typed.graph, self.level, self.rewrites)
        return typed, place(typed.graph, self.providers, self.level)

    def specialize(self, source: Graph, inputs: Sequence[Any] | None, earlier: Sizes, stage: int) -> Stage:
        return specialize(source, self.evaluator, inputs, earlier, f"{stage}." if stage else "")

    def _check(self, placements: Mapping[Node, Placement]) -> None:
        refused = {n: found for n, found in placements.items() if found.provider is None and n.op not in CONTROL_FLOW}
        if refused:
            raise Unsupported(f"no provider in use can run these nodes:\n{summarize(refused)}")
        fallen = {n: found for n, found in placements.items() if found.refusals and _name_of(found) == HOST}
        if fallen and self.strict:
            raise Unsupported(
                f"session.disable_cpu_ep_fallback is set, but these nodes need the CPU:\n{summarize(fallen)}"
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
    return "\n".join(lines[:most] + [f"  and {len(lines) - (most or 0)} more kinds"] * (len(lines[:most]) < len(lines)))


def _plugin_rewrites(providers: Sequence[OpenProvider]) -> list[passes.Rewrites]:
    in_use = [entry.plugin for entry in providers]
    offering = [plugin for plugin in plugins() if "rewrites" in plugin.manifest.features]
    active = [plugin for plugin in offering if plugin.manifest.kind == "extension" or plugin in in_use]
    return [group for plugin in active for group in plugin.call("ferrule_rewrites") or ()]


class _PlanBuilder:
    def __init__(self, compiler: Compiler, graph: Graph, placements: Mapping[Node, Placement]) -> None:
        self._compiler, self._graph, self._placements = compiler, graph, placements
        self._steps: list[Step] = []
        self._slot_count = len(graph.inputs)
        self._slots = {value: slot for slot, value in enumerate(graph.inputs)}
        self._located: dict[tuple[Value, Device | None], int] = {}  # The slots whose memory is known.

    def build(self, *, is_last: bool) -> Plan:
        for segment in segments(self._graph, self._placements):
            if segment.provider is None:
                (node,) = segment.nodes
                control, reads = CONTROL_STEPS[node.op].of(node, self._compiler.program)
                writes = self._add(control, [self._slot(value) for value in reads], len(node.outputs))
                self._slots.update(zip(node.outputs, writes, strict=True))
            else:
                self._launch(segment, segment.provider)
        results: dict[int, None] = {}
        for value in self._graph.outputs:
            slot = self._slot(value)
            if slot in results or (is_last and slot < len(self._graph.inputs)):
                (slot,) = self._add(copy_result, [slot], 1)
            results[slot] = None
        plan = Plan(self._steps, len(self._graph.inputs), self._slot_count, list(results))
        plan.result_names = [value.name for value in self._graph.outputs if is_last]
        return plan

    def _launch(self, segment: Segment, provider: OpenProvider) -> None:
        device = provider.provider.device
        # In the order of the plan's own inputs and results, a lone segment needs no slots.
        segment.inputs.sort(key=self._slots.__getitem__)
        order = {value: position for position, value in enumerate(self._graph.outputs)}
        segment.outputs.sort(key=lambda value: order.get(value, len(order)))
        nodes = [PlacedNode(n.name, n.op, n.origins, self._placements[n].refusals) for n in segment.nodes]
        try:
            executable = provider.provider.compile(segment.graph(self._graph))
        except (FerruleError, MemoryError, NeedsExample):
            raise
        except Exception as error:
            names = listing((node.name for node in nodes), 3)
            raise EPFail(f"the provider '{provider.name}' failed to compile the nodes {names}: {error!r}") from error
        reads = [self._slot_on(value, device) for value in segment.inputs]
        writes = self._add(Launch(provider, executable, nodes), reads, len(segment.outputs))
        for value, slot in zip(segment.outputs, writes, strict=True):
            self._slots[value] = self._located[value, device] = slot

    def _add(self, action: Action, reads: list[int], count: int) -> list[int]:
        writes = list(range(self._slot_count, self._slot_count + count))
        self._slot_count += count
        self._steps.append(Step(action, reads, writes))
        return writes

    def _slot(self, value: Value) -> int:
        if value not in self._slots:
            bare = Value(value.name, value.type, constant=value.constant, symbolic=value.symbolic)
            (self._slots[value],) = self._add(Read(bare), [], 1)
        return self._slots[value]

    def _slot_on(self, value: Value, device: Device | None) -> int:
        if not self._compiler.has_devices:
            return self._slot(value)
        if (value, device) not in self._located:
            (self._located[value, device],) = self._add(Transfer(value.name, device), [self._slot(value)], 1)
        return self._located[value, device]
