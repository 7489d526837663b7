"""Models as C libraries. The core imports this module to find the command, so it loads nothing heavy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ferrule.providers import hookimpl

if TYPE_CHECKING:
    import click

    from ferrule_standalone.build import compile_model

__all__ = ["compile_model"]


def __getattr__(name: str) -> Any:
    if name != "compile_model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ferrule_standalone.build import compile_model

    return compile_model


@hookimpl
def ferrule_commands() -> Sequence[click.Command]:
    from ferrule_standalone.command import command

    return [command]
