"""From nodes to steps."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence

from ferrule import debug
from ferrule.graph import Graph, Node, Value
from ferrule.lowering.groups import PRODUCTS, Group, form_groups
from ferrule.lowering.memory import View
from ferrule.lowering.nests import lower_nest, node_rule
from ferrule.lowering.operators import SOFTMAX_PRODUCT
from ferrule.lowering.products import lower_attention, lower_convolution, lower_product
from ferrule.lowering.reductions import CONVOLUTIONS, is_thin
from ferrule.lowering.schedule import Schedule
from ferrule.lowering.views import view_rule


def lower(
    graph: Graph,
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    *,
    fuse: bool = True,
    node_rules: Mapping[str, Callable[[Schedule, Node], list[View]]] | None = None,
    group_rule: Callable[[Schedule, Group], View | None] | None = None,
    transposed_from: int = sys.maxsize,
) -> Schedule:
    """Schedule some or all of a prepared graph's nodes, which `can_lower` or `node_rules` must accept.

    `node_rules` and `group_rule` are a provider's own ways to run an operator or a group. They come first.
    """
    schedule = Schedule(graph, nodes, inputs, outputs)
    schedule.transposed_from = transposed_from
    rules = {**node_rule, **(node_rules or {})}
    alone = {node for node in nodes if node.op in view_rule or node.op in rules}
    groups = form_groups(nodes, set(outputs), alone, fuse=fuse)
    for node in nodes:
        if node.op in rules:
            schedule.views.update(zip(node.outputs, rules[node.op](schedule, node), strict=False))
        elif node.op in view_rule:
            schedule.views[node.output] = view_rule[node.op](schedule, node)
        elif node in groups:
            own = group_rule and group_rule(schedule, groups[node])
            schedule.views[node.output] = own or _lower_group(schedule, groups[node])
    for value in outputs:
        assert value.producer is not None
        schedule.copy(schedule.view(value), schedule.destination(value), value.producer)
    if debug.enabled("loops"):
        debug.show("loops", graph.name, "\n".join(f"{step.nodes[0]}: {step.kernel}" for step in schedule.steps))
    return schedule


def _lower_group(schedule: Schedule, group: Group) -> View:
    heavy = group.heavy
    if group.root.op == SOFTMAX_PRODUCT:
        return lower_attention(schedule, group)
    if heavy is None or heavy.op not in PRODUCTS or is_thin(heavy):
        return lower_nest(schedule, group)
    return (lower_convolution if heavy.op in CONVOLUTIONS else lower_product)(schedule, group, heavy)
