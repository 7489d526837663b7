"""From a segment to the calls that run it. Nothing here needs a device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ferrule.errors import EPFail
from ferrule.graph import Graph
from ferrule.lowering import Attention, Nest, Product, Schedule, Step, lower, prepare
from ferrule.passes import decompose
from ferrule_simt.calls import Call, Kernel, Way
from ferrule_simt.kernels.attention import attention_ways
from ferrule_simt.kernels.nests import nest_ways
from ferrule_simt.kernels.products import CodedProduct, product_ways
from ferrule_simt.kernels.selection import TopK, top_k_ways
from ferrule_simt.operators import NODE_RULES, gpu_rewrites, lower_other_products, refusal
from ferrule_simt.target import Target
from ferrule_simt.weights import arrange_weight

Generators: TypeAlias = Mapping[type, Callable[[Any, Target], list[Way]]]

GENERATORS: Generators = {
    Nest: nest_ways, Product: product_ways, CodedProduct: product_ways, Attention: attention_ways, TopK: top_k_ways,
}  # fmt: skip


@dataclass(frozen=True)
class Program:
    graph: Graph
    schedule: Schedule
    ways: list[list[Way]]  # For each step.
    overwrites: dict[int, set[int]]  # As in `Schedule.overwrites`.

    @property
    def calls(self) -> list[Call]:
        return list(dict.fromkeys(call for ways in self.ways for way in ways for call in way.calls))


@dataclass(frozen=True)
class Compiler:
    target: Target
    fuse: bool = True
    # A provider's own kernels: `adopt` may replace a step's kernel by one that `generators` has.
    adopt: Callable[[Step], None] | None = None
    generators: Generators | None = None

    def compile(self, graph: Graph) -> Program:
        prepare(graph, gpu_rewrites, fuse=self.fuse)
        if any(refusal(node, self.target) for node in graph.nodes):
            decompose(graph, lambda node: refusal(node, self.target) is not None)
        # Fusion can gather more tensors in a kernel than a device has parameters for.
        for fuse in dict.fromkeys((self.fuse, False)):
            program = self._lower(graph, fuse=fuse)
            counts = (call.counts for call in program.calls if isinstance(call, Kernel))
            if all(2 * tensors + numbers <= self.target.most_parameters for tensors, numbers in counts):
                return program
        raise EPFail(f"a kernel of '{graph.name}' has more parameters than the device takes. Use the CPU provider.")

    def _lower(self, graph: Graph, *, fuse: bool) -> Program:
        schedule = lower(
            graph, graph.nodes, graph.inputs, graph.outputs,
            fuse=fuse, node_rules=NODE_RULES, group_rule=lower_other_products,
        )  # fmt: skip
        overwrites, generators = schedule.overwrites(), {**GENERATORS, **(self.generators or {})}
        ways: dict[Hashable, list[Way]] = {}
        for step in schedule.steps:
            if isinstance(step.kernel, Product):
                step.kernel = arrange_weight(step, step.kernel)
            if self.adopt is not None:
                self.adopt(step)
            if step.kernel not in ways:
                ways[step.kernel] = generators[type(step.kernel)](step.kernel, self.target)
        return Program(graph, schedule, [ways[step.kernel] for step in schedule.steps], overwrites)
