"""Whether an engine takes a node, as it is or in parts."""

from __future__ import annotations

from collections.abc import Mapping

from ferrule.formats.downgrades import downgraded
from ferrule.graph import OPERATORS, Builder, Graph, Node, TensorType, decomposition
from ferrule.graph.nodes import SIZE_READERS
from ferrule.partition.placement import refusal
from ferrule.providers import EngineProvider, data_type
from ferrule.providers.selection import OpenProvider


def is_core_work(node: Node) -> bool:
    """Control flow and the reading of sizes, which no engine is asked about."""
    return node.op in SIZE_READERS or bool(node.regions) or any(isinstance(x, Graph) for x in node.attributes.values())


class Offers:
    def __init__(self, entry: OpenProvider, graph: Graph, refused: Mapping[str, str]) -> None:
        """`refused` has a reason for the name of each node that a build has failed on."""
        assert isinstance(entry.provider, EngineProvider)
        self._entry = entry
        self._provider = entry.provider
        self._graph = graph
        self._refused = refused

    def refusal(self, node: Node) -> str | None:
        reason = self._refused.get(node.name) or self._obstacle(node)
        if reason is not None:
            return reason
        reason = self.refusal_as_it_is(node)
        return None if reason is None or self._takes_parts(node) else reason

    def refusal_as_it_is(self, node: Node) -> str | None:
        manifest = self._entry.manifest
        dtype = data_type(node)
        if manifest.kernels and node.op not in manifest.kernels:
            return "it lacks this operator"
        if manifest.kernels and dtype is not None and not manifest.has_kernel(node.op, [dtype]):
            return f"it does not take {dtype}"
        if downgraded(node, self._provider.opset) is None:
            return f"opset {self._provider.opset} cannot express it"
        return refusal(self._entry, node)

    def _obstacle(self, node: Node) -> str | None:
        values = (*node.operands, *node.outputs)
        if is_core_work(node) or not all(isinstance(value.type, TensorType) for value in values):
            return "an engine takes only plain operators on tensors"
        if OPERATORS[node.op].random:
            return "an engine would not follow Ferrule's seeds"
        if self._graph.revealed_sizes(values):
            return "the size of its result depends on data"
        sizes = [dim for value in values for dim in value.shape]
        if self._provider.sizes == "fixed" and self._graph.constraints.epoch(*sizes):
            return "its sizes depend on data, and each would need a build"
        if any(value.size == 0 for value in node.outputs):
            return "its result is empty"
        return None

    def _takes_parts(self, node: Node) -> bool:
        if node.op not in decomposition:
            return False
        g = Builder(self._graph, node)
        try:
            g.decompose(node)
            return all(self.refusal(part) is None for part in g.nodes)
        finally:
            for part in g.nodes:
                part.detach()
