"""A provider's compiled segment, as a module calls it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.graph import Node, Sizes
from ferrule.module import Callee, Event, Run, record
from ferrule.providers.contract import Executable
from ferrule.providers.selection import OpenProvider


@record
@dataclass(frozen=True, slots=True)
class PlacedNode:
    name: str
    op: str
    origins: tuple[str, ...]
    refusals: tuple[tuple[str, str], ...]


def describe(nodes: Sequence[PlacedNode]) -> str:
    first = nodes[0]
    last = nodes[-1]
    return f"node '{first.name}' ({first.op})" if first is last else f"the nodes '{first.name}' to '{last.name}'"


class SegmentCallee(Callee):
    takes_targets = True

    def __init__(self, provider: OpenProvider, executable: Executable, nodes: list[PlacedNode]) -> None:
        self.provider = provider
        self.executable = executable
        self.nodes = nodes
        self.subject = f"the provider '{provider.name}', while running {describe(nodes)},"
        self.device = provider.provider.device
        self.allows_overlap = executable.allows_overlap

    def __call__(self, inputs: list[Any], sizes: Sizes, run: Run | None, targets: list[Any] | None) -> Sequence[Any]:
        if run is None:
            return self.executable.run(inputs, sizes, targets)
        if run.events is None:
            return self.executable.run_until(run.stop_address, inputs, sizes, targets)
        start = time.perf_counter()
        results, kernels = self.executable.profile(inputs, sizes)
        seconds = time.perf_counter() - start
        run.events.append(Event(describe(self.nodes), self.provider.name, start, seconds, kernels or ()))
        return results

    def release_memory(self) -> None:
        self.executable.release_memory()


def engine_callee(claim: Node) -> SegmentCallee:
    executable = claim.attributes["executable"]
    nodes = [PlacedNode(node.name, node.op, node.origins, ()) for node in executable.nodes]
    callee = SegmentCallee(executable.entry, executable, nodes)
    callee.keeps_inputs = False
    return callee
