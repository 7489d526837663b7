"""Training for Ferrule. The core imports this module to find the commands, so it loads nothing heavy."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ferrule.providers import hookimpl

if TYPE_CHECKING:
    import click

    from ferrule_ep_training.settings import Settings
    from ferrule_ep_training.trainer import Interrupted, Result, Trainer

__all__ = ["Interrupted", "Result", "Settings", "Trainer"]

_MODULES = {"Interrupted": "trainer", "Result": "trainer", "Settings": "settings", "Trainer": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


@hookimpl
def ferrule_commands() -> Sequence[click.Command]:
    from ferrule_ep_training.commands import classify, finetune

    return [classify, finetune]
