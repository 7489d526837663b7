from __future__ import annotations

from collections import Counter

import click

import ferrule
from ferrule.cli.common import echo, echo_table, model_argument
from ferrule.formats.model import describe
from ferrule.graph import Constant
from ferrule.graph.graphs import all_nodes


@click.command("inspect")
@model_argument
@click.option("--nodes", "show_nodes", is_flag=True, help="List every node.")
def command(model: str, show_nodes: bool) -> None:
    """Show a model's inputs, outputs, operators and metadata."""
    found = ferrule.load_model(model)
    nodes = list(all_nodes(found.graph.nodes))
    tensors = [*found.initializers.values(), *(n.attributes.get("value") for n in nodes if n.op == "Constant")]
    weights = [tensor for tensor in tensors if isinstance(tensor, Constant)]
    megabytes = sum(weight.size * weight.dtype.itemsize for weight in weights) / 1e6
    echo(f"{model}: {len(nodes):,} nodes, {sum(weight.size for weight in weights):,} weights ({megabytes:.1f} MB)")
    echo(f"made by {found.producer_name or 'an unnamed program'} {found.producer_version}".rstrip())
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in found.opsets.items())
    echo(f"IR version {found.ir_version}; opsets: {opsets}")
    sections = {
        title: [(d.name, describe(d.type), "" if d.shape is None else _shape(d.shape)) for d in declared]
        for title, declared in (
            ("inputs", found.inputs),
            ("overridable", found.overridable),
            ("outputs", found.outputs),
        )
    }
    sections["metadata"] = [(key, " ".join(text.split())[:100], "") for key, text in found.metadata.items()]
    sections["operators"] = [(op, str(count), "") for op, count in Counter(node.op for node in nodes).most_common()]
    sections["unknown to Ferrule"] = [(str(operator), "", "") for operator in found.unknown_operators]
    sections["nodes"] = [(n.name, n.op, "-> " + ", ".join(v.name for v in n.outputs)) for n in nodes if show_nodes]
    for title, rows in sections.items():
        if rows:
            echo(f"\n{title}:")
            echo_table(rows, indent="  ")


def _shape(shape: tuple[int | str | None, ...]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
