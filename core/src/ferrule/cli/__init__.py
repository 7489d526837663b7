"""The `ferrule` command. Each subcommand is a module, imported when it is used."""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from typing import Any

import click

import ferrule
from ferrule.cli.streams import PrintableStream
from ferrule.errors import FerruleError
from ferrule.terminal import printable

_JOBS = {
    "Run a model": ("demo", "run", "generate", "exec"),
    "Understand it": ("inspect", "check", "explain", "bench", "profile", "compare"),
    "Ship it": ("optimize", "quantize", "compile"),
    "Fine-tune": ("finetune", "evaluate", "predict", "classify", "export"),
    "Providers": ("providers", "ops", "new-provider"),
}
# The commands of plugins that may not be installed: the package's name, and what pip takes for it.
_OPTIONAL = {
    **dict.fromkeys(
        ("classify", "evaluate", "export", "finetune", "predict"), ("training", "'./plugins/ep-training[torch]'")
    ),
    "compile": ("standalone", "./plugins/standalone"),
    "quantize": ("quantize", "./plugins/quantize"),
}
_COMMANDS = tuple(name for names in _JOBS.values() for name in names if name not in _OPTIONAL)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_COMMANDS, *_from_plugins()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            return importlib.import_module(f"ferrule.cli.{cmd_name.replace('-', '_')}").command
        if (plugin := _from_plugins().get(cmd_name)) is None:
            return None
        for command in plugin.call("ferrule_commands") or ():
            if command.name == cmd_name:
                return command
        problem = plugin.problem or "its hook ferrule_commands does not return it"
        raise click.ClickException(f"the command '{cmd_name}' of the plugin '{plugin.name}' cannot be used: {problem}")

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in _OPTIONAL and args[0] not in _from_plugins() and not ctx.resilient_parsing:
            package, requirement = _OPTIONAL[args[0]]
            ctx.fail(
                f"the command '{args[0]}' comes with the {package} package. In Ferrule's repository, run: "
                f"pip install ./core ./plugins/ep-cpu {requirement}"
            )
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """A plugin's commands are listed from its manifest, so that help imports no plugin."""
        rows = {name: f"Needs: pip install {requirement}" for name, (_, requirement) in _OPTIONAL.items()}
        rows |= {name: plugin.manifest.commands[name] for name, plugin in _from_plugins().items()}
        rows |= {name: found.get_short_help_str(70) for name in _COMMANDS if (found := self.get_command(ctx, name))}
        others = sorted(rows.keys() - {*_COMMANDS, *_OPTIONAL})
        width = max(map(len, rows))
        for job, names in {**_JOBS, "From other plugins": others}.items():
            if names:
                with formatter.section(job):
                    formatter.write_dl([(name.ljust(width), rows[name]) for name in names])

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings(), contextlib.redirect_stdout(PrintableStream(sys.stdout)):
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {printable(message)}", err=True)
            try:
                return super().invoke(ctx)
            except click.ClickException as error:
                vars(error)["message"] = printable(error.message)  # In place, to keep its class and its usage line.
                raise
            except BrokenPipeError:
                raise
            except (FerruleError, OSError) as error:
                raise click.ClickException(printable(error)) from error


def _from_plugins() -> dict[str, Any]:
    from ferrule.providers.discovery import plugins

    return {name: plugin for plugin in reversed(plugins()) for name in plugin.manifest.commands}


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ferrule.__version__, prog_name="ferrule")
def main() -> None:
    """Run, ship and fine-tune ONNX models."""
