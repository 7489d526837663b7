"""Smaller and faster models. The core imports this module to find the command, so it loads nothing heavy."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ferrule.providers import hookimpl

if TYPE_CHECKING:
    import click

    from ferrule_quantize.job import Report, quantize

__all__ = ["Report", "quantize"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("ferrule_quantize.job"), name)


@hookimpl
def ferrule_commands() -> Sequence[click.Command]:
    from ferrule_quantize.command import command

    return [command]
