from __future__ import annotations

from typing import Any

import click

from ferrule.cli.common import echo
from ferrule_quantize.job import FORMATS, quantize

_MOST_NAMED = 8


@click.command("quantize")
@click.argument("model")
@click.argument("output")
@click.option(
    "--weights",
    type=click.Choice(FORMATS),
    default="int8",
    show_default=True,
    help="int4 is for language models, and float16 for GPUs.",
)
@click.option(
    "--calibration",
    multiple=True,
    metavar="FILE",
    help="Typical inputs, as .npz files or their folder. With them, int8 is static.",
)
@click.option("-i", "--input", "samples", multiple=True, metavar="FILE", help="Inputs to measure error and speed on.")
@click.option(
    "--max-error",
    type=click.FloatRange(0),
    help="Keep sensitive layers in float until the relative error is within this.",
)
@click.option("--keep", multiple=True, metavar="PATTERN", help="Keep the nodes with such names in float.")
@click.option("--reduce-range", is_flag=True, help="Use 7 bits, which onnxruntime needs on x86 without VNNI.")
def command(model: str, output: str, calibration: list[str], samples: list[str], **settings: Any) -> None:
    """Make a model smaller and faster, with fewer bits for its weights."""
    report = quantize(model, output, calibration=calibration or None, samples=samples or None, **settings)
    count = len(report.quantized)
    share = report.bytes / report.source_bytes
    echo(f"wrote {output}: {count} of {count + len(report.kept)} layers in {settings['weights']}")
    echo(f"  size   {report.bytes / 1e6:,.1f} MB, {share:.0%} of {report.source_bytes / 1e6:,.1f} MB")
    if report.error is None:
        echo("To measure its error and speed, give sample inputs with -i.")
    else:
        echo(f"  speed  {report.speedup:.2f} times the source's")
        echo(f"  error  {report.error:.2g} of the outputs' root mean square")
    if report.kept:
        more = f" and {len(report.kept) - _MOST_NAMED} more" if len(report.kept) > _MOST_NAMED else ""
        echo(f"  kept in float: {', '.join(report.kept[:_MOST_NAMED])}{more}")
