from __future__ import annotations

import json
import warnings

import click

from ferrule.cli.common import echo, echo_table
from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.model import suggestion
from ferrule.providers.discovery import Plugin, load_domain, plugins
from ferrule.providers.manifest import with_kernels
from ferrule.providers.query import has_kernel, known_operators, support
from ferrule.providers.selection import require_provider


@click.command("ops")
@click.argument("operator", required=False)
@click.option("-p", "--provider", "names", multiple=True, help="The default is every installed provider.")
@click.option("--domain", help="The operator's domain, or the only one to list.")
@click.option("--opset", type=int, help="The opset version to ask about.")
@click.option("--type", "types", multiple=True, help="An element type to ask about, such as float16.")
@click.option("--format", "style", type=click.Choice(["text", "json", "markdown"]), default="text")
@click.option(
    "--update-manifest", is_flag=True, help="For authors: write the provider's kernels into its ferrule.toml."
)
def command(
    operator: str | None,
    names: list[str],
    domain: str | None,
    opset: int | None,
    types: list[str],
    style: str,
    update_manifest: bool,
) -> None:
    """List operators, or ask whether a provider has a kernel for one.

    With an OPERATOR, the exit status is 1 if none of the providers has a kernel of its own for it.
    """
    installed = [plugin for plugin in plugins() if plugin.manifest.kind == "provider" and plugin.problem is None]
    chosen = [require_provider(name) for name in names] or installed
    if update_manifest:
        if len(names) != 1:
            raise click.UsageError("--update-manifest needs exactly one --provider")
        return _update(chosen[0])
    for other in {found for plugin in plugins() for found in plugin.manifest.domains}:
        try:
            load_domain(other)
        except Unsupported as error:
            warnings.warn(str(error), stacklevel=1)
    domain = "" if domain == "ai.onnx" else domain
    ops = [op for op in known_operators() if domain in (None, op.rpartition(".")[0])]
    if operator is not None:
        matches = [op for op in ops if op == operator] or [op for op in ops if op.endswith(f".{operator}")]
        if not matches:
            raise InvalidArgument(f"Ferrule does not know the operator {operator!r}.{suggestion(operator, ops)}")
        ops = matches
    table = {op: {plugin.name: _answer(plugin, op, opset, types) for plugin in chosen} for op in ops}
    rows = [["operator", *(plugin.name for plugin in chosen)], *([op, *row.values()] for op, row in table.items())]
    if style == "json":
        echo(json.dumps(table, indent=1))
    elif style == "markdown":
        echo("\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]))
    else:
        echo_table(rows)
    if operator and not any(answer.startswith("kernel") for row in table.values() for answer in row.values()):
        raise SystemExit(1)
    return None


def _answer(plugin: Plugin, op: str, opset: int | None, types: list[str]) -> str:
    domain, _, op_type = op.rpartition(".")
    general = support(plugin.manifest, op)
    if has_kernel(plugin.name, op_type, domain, opset, types) or not general.startswith("kernel"):
        return general
    if not has_kernel(plugin.name, op_type, domain, opset):
        return f"none in opset {opset}"
    widened = ["float" if name in ("float16", "bfloat16") else name for name in types]
    return "in float32, between casts" if has_kernel(plugin.name, op_type, domain, opset, widened) else "none"


def _update(plugin: Plugin) -> None:
    kernels = plugin.provider_class().kernel_list()
    path = plugin.manifest_path
    if kernels is None or path is None:
        raise InvalidArgument(f"the provider '{plugin.name}' has no kernel_list() to write its manifest from")
    path.write_text(with_kernels(path.read_text("utf-8"), kernels), "utf-8")
    echo(f"wrote {len(kernels)} kernels to {path}")
