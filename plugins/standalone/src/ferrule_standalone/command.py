from __future__ import annotations

import json
from typing import Any

import click

from ferrule.cli.common import echo, parse_sizes, read_feed
from ferrule_standalone.build import compile_model
from ferrule_standalone.description import DESCRIPTION
from ferrule_standalone.systems import SYSTEMS
from ferrule_standalone.web import LOADER


@click.command("compile")
@click.argument("model")
@click.option("-o", "--out", required=True, metavar="DIR", help="The folder to write.")
@click.option("--target", metavar="SYSTEM", help=f"One of {', '.join(SYSTEMS)}. The default is this one.")
@click.option(
    "--cpu", "cpus", multiple=True, metavar="NAME", help="Only this instruction set, such as avx2. Repeat it."
)
@click.option("--name", default="model", show_default=True, help="Of the library and its weights.")
@click.option("--static", is_flag=True, help="Write an archive in place of the shared library.")
@click.option("--ort-api", is_flag=True, help="Also export onnxruntime's C API.")
@click.option("-d", "--dim", "sizes", multiple=True, metavar="NAME=SIZE", help="Fix a free dimension.")
@click.option("--example", "examples", multiple=True, metavar="FILE", help="A .npz file of inputs that must run.")
def command(model: str, out: str, sizes: list[str], examples: list[str], **settings: Any) -> None:
    """Compile a model to a C library for any system, or for browsers."""
    feeds = [read_feed(path) for path in examples]
    folder = compile_model(model, out, sizes=parse_sizes(sizes), examples=feeds, **settings)
    described = json.loads((folder / DESCRIPTION).read_bytes())
    echo(f"wrote {out} for {described['target']} ({', '.join(described['cpus'])})")
    for name in _main_files(described):
        echo(f"  {name}  {(folder / name).stat().st_size / 1000:,.0f} kB")


def _main_files(described: dict[str, Any]) -> list[str]:
    if "wasm" not in described:
        return [described["library"], described["weights"]]
    parts = [*described["wasm"]["modules"], described["wasm"]["weights"], *described.get("webgpu", {}).values()]
    return [LOADER, *(part["file"] for part in parts)]
