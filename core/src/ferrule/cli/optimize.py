from __future__ import annotations

import click

import ferrule
from ferrule.cli.common import echo, level_option, model_argument, open_session
from ferrule.graph.graphs import all_nodes


@click.command("optimize")
@model_argument
@click.argument("output", type=click.Path(dir_okay=False))
@level_option
def command(model: str, output: str, level: str) -> None:
    """Save the optimized model as standard ONNX."""
    session = open_session(model, level=level, optimized_model_filepath=output)
    saved = ferrule.load_model(output)
    before, after = (len(list(all_nodes(found.graph.nodes))) for found in (session._engine.model, saved))
    echo(f"wrote {output}: {before} nodes became {after}, in opset {saved.opsets['']}")
