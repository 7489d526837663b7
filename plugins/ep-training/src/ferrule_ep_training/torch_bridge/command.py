"""`ferrule export`."""

from __future__ import annotations

import click

import ferrule_ep_training


@click.command("export")
@click.argument("model")
@click.argument("output", type=click.Path())
@click.option("--overwrite", is_flag=True, help="Replace OUTPUT, and the tokenizer and configuration beside it.")
def command(model: str, output: str, overwrite: bool) -> None:
    """Export a Hugging Face name or folder to ONNX, and check it against PyTorch."""
    try:
        error = ferrule_ep_training.export(model, output, overwrite=overwrite)
    except ImportError as missing:
        raise click.ClickException(f"{missing}. Exporting needs the [torch] extra of ferrule-ep-training.") from None
    click.echo(f"wrote {output}; at two shapes it is within {error:.0e} of PyTorch")
