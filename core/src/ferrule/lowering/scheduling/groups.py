"""Loop fusion: decides which nodes one kernel computes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ferrule.graph import OPERATORS, Node, Value
from ferrule.lowering.elements.body import element_rule
from ferrule.lowering.elements.reductions import COMBINERS, ROW_OPERATORS
from ferrule.lowering.operators import NARROW_CONV, NARROW_PRODUCT, SOFTMAX_PRODUCT

# Bounds the depth of expressions, and the time that one kernel takes to compile.
MAX_NODES = 48

PRODUCTS = ("Conv", "MatMul", NARROW_CONV, NARROW_PRODUCT)
# A kernel has at most one of these, and only where each element is needed once.
HEAVY = frozenset({*COMBINERS, *ROW_OPERATORS, *PRODUCTS, "ArgMax", "ArgMin", "MaxPool", "AveragePool"})


@dataclass(eq=False)
class Group:
    """Only the result of `root` reaches memory."""

    root: Node
    nodes: dict[Node, None] = field(default_factory=dict)
    heavy: Node | None = None


@dataclass(eq=False)
class _Domain:
    """Nodes of a group that are all computed at the same index."""

    group: Group
    takes: Collection[str]  # The heavy operators that may still join.


def form_groups(
    nodes: Sequence[Node], stored: Collection[Value], alone: Collection[Node], *, fuse: bool = True
) -> dict[Node, Group]:
    """The groups, by root. Values in `stored` must reach memory, and nodes in `alone` take part in no fusion."""
    groups: dict[Node, Group] = {}
    reads: dict[tuple[Node, Value], _Domain] = {}
    for node in reversed(nodes):
        if node in alone:
            continue
        domain = _home(node, reads) if fuse and node.output not in stored else None
        if domain is None:
            groups[node] = Group(node)
            domain = _Domain(groups[node], HEAVY)
        group = domain.group
        group.nodes[node] = None
        if node.op in HEAVY:
            group.heavy = node
            domain.takes = ()
        if OPERATORS[node.op].elementwise:
            reads |= {(node, x): domain for x in node.operands if x.shape == node.output.shape}
        elif node.op in COMBINERS:
            reads[node, node.operands[0]] = _Domain(group, ())
        elif node.op == SOFTMAX_PRODUCT and node.inputs[0] is not node.inputs[1]:
            reads[node, node.operands[0]] = _Domain(group, ("MatMul",))
        elif _gathers_from_gathered_rows(node):
            reads[node, node.operands[0]] = _Domain(group, ())
    return groups


def _gathers_from_gathered_rows(node: Node) -> bool:
    """As Resize does. Both take a list of positions, on different axes, so the first's are still all checked."""
    first = node.operands[0].made_by("Gather") if node.op == "Gather" else None
    if first is None or any(gather.operands[1].rank != 1 for gather in (first, node)):
        return False
    rank = node.output.rank
    return first.attributes["axis"] % rank not in (node.attributes["axis"] % rank, rank - 1)


def _home(node: Node, reads: dict[tuple[Node, Value], _Domain]) -> _Domain | None:
    domains = {reads.get((user, node.output)) for user in node.output.users}
    domain = domains.pop() if len(domains) == 1 else None
    if domain is None or len(domain.group.nodes) >= MAX_NODES:
        return None
    return domain if (node.op in domain.takes if node.op in HEAVY else node.op in element_rule) else None
