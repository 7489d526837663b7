"""From a segment to its module. Nothing here needs a device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ferrule.errors import EPFail
from ferrule.graph import Constant, Graph
from ferrule.lowering import (
    Arguments,
    Attention,
    Backend,
    Lowered,
    Nest,
    Product,
    Step,
    assemble,
    constants_of,
    lower,
    prepare,
)
from ferrule.module import Module
from ferrule.passes import decompose
from ferrule_simt.calls import Algorithm, DeviceKernel, calls_of, symbols_of
from ferrule_simt.kernels.attention import attention_algorithms
from ferrule_simt.kernels.nests import nest_algorithms
from ferrule_simt.kernels.products import CodedProduct, product_algorithms
from ferrule_simt.kernels.selection import SimtTopK, top_k_algorithms
from ferrule_simt.operators import NODE_RULES, gpu_rewrites, lower_other_products, refusal
from ferrule_simt.steps.merging import merge_nests
from ferrule_simt.steps.storage import narrow_buffers, without_copies
from ferrule_simt.target import SimtTarget
from ferrule_simt.weights import arrange_weight

Generators: TypeAlias = Mapping[type, Callable[[Any, SimtTarget], list[Algorithm]]]

GENERATORS: Generators = {
    Nest: nest_algorithms,
    Product: product_algorithms,
    CodedProduct: product_algorithms,
    Attention: attention_algorithms,
    SimtTopK: top_k_algorithms,
}


@dataclass(frozen=True)
class SimtCompiler:
    target: SimtTarget
    fuse: bool = True
    # A provider's own kernels: `adopt` may replace a step's kernel by one that `generators` has.
    adopt: Callable[[Step], None] | None = None
    generators: Generators | None = None
    # Whether nests are merged and tensors are kept in 16 bits. `adopt` then sees a `HalfMatrix` in an `Attention`.
    refines: bool = False

    def compile(self, graph: Graph, upload: Callable[[Constant], Any], *, is_whole: bool = False) -> Module:
        """Each of its kernels is a tuple of `Algorithm`s, and a launch has the `symbols_of` them all."""
        prepare(graph, gpu_rewrites, fuse=self.fuse)
        if any(refusal(node, self.target) for node in graph.nodes):
            decompose(graph, lambda node: refusal(node, self.target) is not None)
        # Fusion can gather more tensors in a kernel than a device has parameters for.
        for fuse in dict.fromkeys((self.fuse, False)):
            lowered = lower(graph, Backend(fuse, lambda node: NODE_RULES.get(node.op), lower_other_products))
            if fuse and self.refines:
                self._refine(lowered)
            algorithms = self._algorithms(lowered.steps)
            counts = (call.counts for call in calls_of(algorithms.values()) if isinstance(call, DeviceKernel))
            if all(2 * tensors + numbers <= self.target.most_parameters for tensors, numbers in counts):
                break
        else:
            raise EPFail(f"a kernel of '{graph.name}' has more parameters than the device takes. Use the CPU provider.")
        arguments = {
            kernel: Arguments(number, symbols_of(algorithms[kernel])) for number, kernel in enumerate(algorithms)
        }
        weights = {buffer: upload(constant) for buffer, constant in constants_of(lowered).items()}
        return assemble(
            lowered, lambda step: arguments[step.kernel], list(algorithms.values()), weights, is_whole=is_whole
        )

    def _refine(self, lowered: Lowered) -> None:
        schedule = lowered.schedule
        steps = lowered.steps
        if schedule.block != steps:  # Control flow.
            return
        buffers = {buffer for step in steps for buffer, _ in step.operands}
        private = {x for x in buffers - schedule.shared.numbers.keys() if x.known is None and not x.is_external}
        narrow_buffers(steps, private)
        schedule.block[:] = steps[:] = merge_nests(without_copies(steps, private), private, self.target.most_parameters)

    def _algorithms(self, steps: Sequence[Step]) -> dict[Hashable, tuple[Algorithm, ...]]:
        generators = {**GENERATORS, **(self.generators or {})}
        algorithms: dict[Hashable, tuple[Algorithm, ...]] = {}
        for step in steps:
            if isinstance(step.kernel, Product):
                step.kernel = arrange_weight(step, step.kernel)
            if self.adopt is not None:
                self.adopt(step)
            if step.kernel not in algorithms:
                is_copy = isinstance(step.kernel, Nest) and step.kernel.is_copy
                found = generators[type(step.kernel)](step.kernel, self.target)
                algorithms[step.kernel] = tuple(replace(algorithm, is_copy=is_copy) for algorithm in found)
        return algorithms
