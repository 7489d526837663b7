"""What became of a model's nodes: which were fused, where each runs and why, and what is copied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ferrule.diagnosis.page import render
from ferrule.diagnosis.reports import CopyReport, NodeReport, SegmentReport
from ferrule.formats import Model
from ferrule.formats.model import listing
from ferrule.graph.graphs import all_nodes
from ferrule.graph.nodes import Node
from ferrule.module import Call, Copy, Operand
from ferrule.module.interpreter import HOST
from ferrule.partition import ENGINE
from ferrule.plan.callees import PlacedNode, SegmentCallee
from ferrule.plan.control import Control
from ferrule.plan.program import Program, Variant
from ferrule.providers.contract import KernelTime
from ferrule.terminal import printable


@dataclass
class Explanation:
    source: str
    segments: list[SegmentReport] = field(default_factory=list)
    copies: list[CopyReport] = field(default_factory=list)
    nodes: list[NodeReport] = field(default_factory=list)
    is_complete: bool = True  # False if part of the model compiles only once a run reaches it.
    cache: str = ""  # Whether the load found a stored plan, or why not.

    def summary(self) -> Iterator[str]:
        yield f"{self.source}: {len(self.nodes)} nodes, {len(self.segments)} segments, {len(self.copies)} copies"
        for number in range(len(self.segments) + 1):
            yield from (f"  copy '{c.value}' from {c.source} to {c.target}" for c in self.copies if c.before == number)
            for segment in self.segments[number : number + 1]:
                kinds = Counter(kernel.kind for kernel in segment.kernels)
                launches = "".join(f", {count} {kind} kernels" for kind, count in kinds.items())
                yield f"  segment {number} on {segment.provider}: {len(segment.nodes)} nodes{launches}"
        kernels = [kernel for segment in self.segments for kernel in segment.kernels]
        fused = Counter(
            n.op for segment in self.segments for n in segment.kernels or segment.nodes if len(n.origins) > 1
        )
        if fused:
            yield "fused: " + ", ".join(f"{count} {op}" for op, count in fused.most_common())
        if slow := [kernel.name for kernel in kernels if kernel.kind == "numpy"]:
            yield f"in NumPy: {listing(slow)}"
        if self.cache:
            yield f"cache: {self.cache}"
        if not self.is_complete:
            yield "Some nodes compile only when a run reaches them. Give inputs that do, to see where they go."

    def __str__(self) -> str:
        rows = [
            (n.name, n.op, "+".join(n.providers) or "-", "; ".join(filter(None, (n.runs_as, n.reason))))
            for n in self.nodes
        ]
        widths = [min(60, max((len(row[column]) for row in rows), default=0)) for column in range(3)] + [0]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(printable(line, keep="") for line in (*self.summary(), "", *table))

    def html(self) -> str:
        """One page that needs no other file."""
        return render(self.source, list(self.summary()), self.segments, self.copies, self.nodes)


def explain(model: Model, program: Program, cache: str) -> Explanation:
    found = Explanation(model.source.strip("'"), cache=cache)
    for variant in program.all_variants(newest_only=True):
        _add_variant(found, variant)
    waiting = {name for part in program.parts() if not part.variants for name in part.origins()}
    found.is_complete = not waiting
    placed: dict[str, list[tuple[int, PlacedNode]]] = {}
    launched: dict[str, list[KernelTime]] = {}
    for number, segment in enumerate(found.segments):
        for part in segment.nodes:
            for name in part.origins:
                placed.setdefault(name, []).append((number, part))
        for kernel in segment.kernels:
            for name in () if kernel.op == ENGINE else kernel.origins:  # That one only passes an engine its sizes.
                launched.setdefault(name, []).append(kernel)
    for node in all_nodes(model.graph.nodes):
        parts = placed.get(node.name, [])
        numbers = tuple(dict.fromkeys(number for number, _ in parts))
        providers = tuple(dict.fromkeys(found.segments[number].provider for number in numbers))
        reasons = dict.fromkeys(f"not on {name}: {why}" for _, part in parts for name, why in part.refusals)
        fate = _fate(node, launched.get(node.name) or [part for _, part in parts], node.name in waiting)
        found.nodes.append(NodeReport(node.name, node.op, providers, numbers, fate, "; ".join(reasons)))
    return found


def _add_variant(found: Explanation, variant: Variant) -> None:
    module = variant.entry.module
    kernels = variant.entry.kernels()
    for runner, nodes in variant.placed.items():
        kinds = {"core": (), "custom": ("python",)}.get(runner, ("native", "numpy"))
        found.segments.append(SegmentReport(runner, nodes, [kernel for kernel in kernels if kernel.kind in kinds]))
    for callee in variant.callees if variant.placed else ():
        if isinstance(callee, SegmentCallee):
            found.segments.append(SegmentReport(callee.provider.name, callee.nodes, callee.executable.kernels() or []))
    homes: dict[int, str] = {}  # Where each buffer lies, given a feed on the host.
    for statement in () if variant.placed else module.body:
        if isinstance(statement, Call):
            callee = variant.callees[statement.callee]
            if isinstance(callee, SegmentCallee):
                homes.update((result.buffer, str(callee.device or HOST)) for result in statement.results)
                found.segments.append(
                    SegmentReport(callee.provider.name, callee.nodes, callee.executable.kernels() or [])
                )
            elif isinstance(callee, Control):
                found.segments.append(SegmentReport("core", [callee.node], []))
        elif isinstance(statement, Copy) and isinstance(statement.source, Operand):
            source = homes.get(statement.source.buffer, HOST)
            target = homes[statement.target.buffer] = statement.device or source
            if source != target:
                found.copies.append(CopyReport(statement.name, source, target, len(found.segments)))
    for operand, name in zip(module.outputs, variant.result_names, strict=False):
        if homes.get(operand.buffer, HOST) != HOST:
            found.copies.append(CopyReport(name, homes[operand.buffer], HOST, len(found.segments)))


def _fate(node: Node, parts: list[KernelTime] | list[PlacedNode], is_waiting: bool) -> str:
    if not parts:
        return "not compiled yet" if is_waiting else "computed at load, or not needed"
    kinds = "".join(f" ({kind})" for kind in dict.fromkeys(p.kind for p in parts if isinstance(p, KernelTime)))
    if len(parts) > 1:
        return f"runs as {', '.join(dict.fromkeys(part.op for part in parts))}{kinds}"
    if len(parts[0].origins) > 1:
        return f"fused into {parts[0].op} '{parts[0].name}'{kinds}"
    return f"runs as {parts[0].op}{kinds}"
