"""Rewrites a node of an older opset into today's meaning, so that nothing after the importer sees a version."""

from __future__ import annotations

from ferrule.errors import InvalidGraph
from ferrule.formats.upgrades import spellings, versions  # noqa: F401
from ferrule.formats.upgrades.draft import Draft, steps_for
from ferrule.graph import Node

# The newest version of each domain that the operators' rules follow.
OPSETS: dict[str, int] = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
    "com.microsoft": 1,
}


def upgrade(node: Node, version: int) -> list[Node]:
    """Untyped nodes that mean today what `node` meant at `version`, and produce its output values."""
    steps = steps_for(node, version)
    if not steps:
        return [node]
    draft = Draft(node, version)
    try:
        for step in steps:
            step(draft)
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise InvalidGraph(f"{node}: its inputs or attributes do not fit opset {version}: {error!r}") from error
    node.detach()
    return [Node(draft.op, draft.inputs, draft.outputs, draft.attributes, node.name, node.origins, node.metadata)]
