"""Saves a model as the optimizer leaves it."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

from ferrule import passes
from ferrule.formats.downgrades import NotStandard
from ferrule.formats.exporter import write_model
from ferrule.formats.writing import write_bytes
from ferrule.graph import Builder, Graph, NeedsExample, Node, Value, composite, dims
from ferrule.graph.graphs import all_nodes
from ferrule.graph.specialize import Stage, specialize
from ferrule.ops.microsoft import IN_STANDARD_DOMAIN
from ferrule.session.engine import Engine
from ferrule.session.saved_bodies import optimize_bodies
from ferrule.terminal import printable

_WHOLE = "ferrule.KeptWhole"
_DYNAMICALLY_QUANTIZED = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_INT8_ACCURACY = 4  # Of MatMulNBits.


def save_optimized(engine: Engine, original: str | bytes, path: str | os.PathLike[str]) -> None:
    """Nothing that suits only one provider is saved, and an initializer that a feed may override stays one."""
    model = engine.model
    compiler = engine.compiler
    source = engine.extract(parameters=[found.name for found in model.overridable])
    is_exact = any(map(_rounds_activations, all_nodes(source.nodes)))

    def optimize(graph: Graph) -> Stage:
        stage = specialize(_wrapped(graph, is_exact), compiler.evaluator)
        if is_exact:
            passes.optimize(stage.graph, min(compiler.level, 1))
        else:
            passes.optimize(stage.graph, compiler.level, compiler.rewrites)
        passes.decompose(stage.graph, lambda node: node.op.startswith("ferrule.") and node.op != _WHOLE)
        for node in (*stage.graph.nodes, *(stage.rest.nodes if stage.rest else ())):
            if node.op == _WHOLE:
                node.op = node.attributes["op"]
                node.attributes = node.attributes["attributes"]
        return stage

    try:
        stage = optimize(source)
        optimize_bodies(stage, optimize)
        assumed = stage.graph.constraints.assumptions()
        if any(symbol.lowest is None for found in assumed for symbol in dims.symbols(found.dim)):
            raise NeedsExample("what its nodes do depends on the content of an input")
        write_model(stage.graph, path, engine.declared, stage.rest)
    except (NeedsExample, NotStandard) as reason:
        _save_unoptimized(engine, source, original, path)
        warnings.warn(printable(f"'{path}' is saved without optimization, since {reason}"), stacklevel=3)
        return
    if assumed:
        conditions = " and ".join(map(str, assumed))
        warnings.warn(
            printable(f"'{path}' is optimized for inputs with {conditions}, and refuses others"), stacklevel=3
        )


def _rounds_activations(node: Node) -> bool:
    """Such a node turns a change in the last bit of its input into a whole step, and later layers multiply it.

    So a model that has one keeps its arithmetic as it is written: nothing is fused, and nothing is taken apart.
    """
    op_type = node.op.rpartition(".")[2]
    if op_type == "QuantizeLinear":
        return any(value.constant is None for value in node.operands[:1])
    return op_type in _DYNAMICALLY_QUANTIZED or node.attributes.get("accuracy_level") == _INT8_ACCURACY


@composite(_WHOLE)
def _kept_whole(g: Builder, *inputs: Value, op: str, attributes: dict[str, Any], forgets_bounds: bool) -> list[Value]:
    """Has the types of `op`, which would otherwise be taken apart as soon as it is built."""
    conditions = g.graph.constraints.conditions
    earlier = set(conditions)
    results = g.add(op, inputs, attributes, g.check.output_count)
    if forgets_bounds:
        for condition in conditions.keys() - earlier:
            if condition.relation == ">=":
                del conditions[condition]
    return results


def _has_unread_caches(node: Node) -> bool:
    """Whether a cache grows or is a shared buffer is a guess, which decides only the sizes of the new caches."""
    return node.op == "com.microsoft.GroupQueryAttention" and not any(value.users for value in node.outputs[1:])


def _wrapped(graph: Graph, is_exact: bool) -> Graph:
    copy = graph.copy(graph.inputs, graph.outputs, {})
    for node in copy.nodes:
        is_foreign = node.op.startswith("com.microsoft.") or node.op in IN_STANDARD_DOMAIN
        forgets_bounds = _has_unread_caches(node)
        if forgets_bounds or (is_exact and is_foreign):
            node.attributes = {"op": node.op, "attributes": node.attributes, "forgets_bounds": forgets_bounds}
            node.op = _WHOLE
    return copy


def _save_unoptimized(engine: Engine, source: Graph, original: str | bytes, path: str | os.PathLike[str]) -> None:
    try:
        write_model(source, path, engine.declared)
    except NotStandard:
        if engine.model.has_external_data:
            raise
        write_bytes(original if isinstance(original, bytes) else Path(original).read_bytes(), path)
