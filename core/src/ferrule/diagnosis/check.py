"""Says, without running a model, whether a provider can run it, and what stands in the way."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ferrule.errors import FallbackWarning, FerruleError
from ferrule.formats import Model
from ferrule.graph import OPERATORS, NeedsExample, Node, decomposition
from ferrule.graph.graphs import all_nodes
from ferrule.ops.control import CONTROL_FLOW
from ferrule.partition import Placement
from ferrule.plan.compiler import Compiler
from ferrule.providers.kernels import data_type
from ferrule.providers.selection import Request, open_providers


@dataclass(frozen=True)
class Obstacle:
    problem: str
    advice: str
    nodes: Sequence[Node] = ()
    is_fatal: bool = True  # Otherwise the model runs, but partly on another provider.


@dataclass(frozen=True)
class Verdict:
    provider: str
    obstacles: list[Obstacle]
    unchecked: int = 0  # Nodes whose types only a run reveals. Their operators were checked.

    @property
    def works(self) -> bool:
        return not any(obstacle.is_fatal for obstacle in self.obstacles)


def check(model: Model, request: Request) -> Verdict:
    obstacles = [
        Obstacle(
            f"Ferrule does not know the operator {found}",
            "Install the plugin that defines it, add it with ferrule.register_operator, or export without it.",
            found.nodes,
        )
        for found in model.unknown_operators
    ]
    try:
        compiler = Compiler(open_providers([request], strict=True))
    except FerruleError as error:
        return Verdict(request[0], [*obstacles, Obstacle(str(error), "See `ferrule providers`.")])
    placements: dict[Node, Placement] = {}
    untyped = list(all_nodes(model.graph.nodes))
    try:
        source = model.extract(_known_part(model)) if obstacles else model.extract()
        stage = compiler.specialize(source, None, 0, reads_sizes=False)
        placements = compiler.optimize_and_place(stage.graph)
        later = [item for node in stage.graph.nodes for item in node.attributes.values() if hasattr(item, "nodes")]
        untyped = [node for graph in (*later, stage.rest) if graph is not None for node in all_nodes(graph.nodes)]
        if all(found.provider is not None or node.op in CONTROL_FLOW for node, found in placements.items()):
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                compiler.program(source).prepare()
    except NeedsExample:
        pass
    except FerruleError as error:
        blamed = [node for node in all_nodes(model.graph.nodes) if f"node '{node.name}'" in str(error)]
        obstacles.append(Obstacle(str(error), "Correct the model where it is made, and export it again.", blamed))
    placements |= {node: _by_manifest(node, compiler) for node in untyped if _is_primitive(node)}
    return Verdict(compiler.providers[0].name, [*obstacles, *_refusals(placements)], len(untyped))


def source_location(node: Node) -> str | None:
    """The line of the exporting program that made the node, if the file tells."""
    notes = node.metadata or {}
    frames = re.findall(r'File "([^"\n]+)", line (\d+)', notes.get("pkg.torch.onnx.stack_trace", ""))
    # TorchScript lists the innermost frame first, and torch.export lists it last.
    frames = frames[::-1] or re.findall(r"^(\S+)\((\d+)\): ", notes.get("doc_string", ""), re.MULTILINE)
    outside_torch = [frame for frame in frames if "/torch/" not in frame[0].replace("\\", "/")]
    return next((f"{file}:{line}" for file, line in outside_torch or frames), None)


def _known_part(model: Model) -> list[str]:
    """The values that no unknown operator leads to, so that the rest of the model is still checked."""
    unknown = {node for found in model.unknown_operators for node in found.nodes}
    tainted = set()
    for node in model.graph.nodes:
        if not unknown.isdisjoint(all_nodes([node])) or any(value in tainted for value in node.operands):
            tainted.update(node.outputs)
    return [name for name, value in model.values.items() if value.producer is not None and value not in tainted]


def _is_primitive(node: Node) -> bool:
    return node.op in OPERATORS and node.op not in decomposition and node.op not in CONTROL_FLOW


def _by_manifest(node: Node, compiler: Compiler) -> Placement:
    refusals: list[tuple[str, str]] = []
    for provider in compiler.providers:
        if provider.manifest.has_kernel(node.op):
            return Placement(provider, tuple(refusals))
        refusals.append((provider.name, "it has no kernel for this operator"))
    return Placement(None, tuple(refusals))


def _refusals(placements: dict[Node, Placement]) -> Iterator[Obstacle]:
    groups: dict[tuple[str, str | None], list[Node]] = {}
    for node, found in placements.items():
        if found.refusals and (found.provider is None or found.provider.name != "custom"):
            subject = f"{node.op} on {dtype}" if (dtype := data_type(node)) else node.op
            reasons = "; ".join(f"{name}: {reason}" for name, reason in found.refusals)
            groups.setdefault((f"{subject} ({reasons})", found.provider.name if found.provider else None), []).append(
                node
            )
    for (problem, taker), nodes in groups.items():
        if taker is None:
            yield Obstacle(problem, "Export the model with another type here, or add a provider that runs it.", nodes)
        else:
            advice = f"It runs on '{taker}' instead, at the cost of a copy each way if the memory differs."
            yield Obstacle(problem, advice, nodes, is_fatal=False)
