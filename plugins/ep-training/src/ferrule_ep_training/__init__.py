"""Training for Ferrule. The core imports this module to find the commands, so it loads nothing heavy."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ferrule.providers import hookimpl

if TYPE_CHECKING:
    import click

    from ferrule_ep_training.evaluation import evaluate
    from ferrule_ep_training.prediction import predict
    from ferrule_ep_training.settings import Settings
    from ferrule_ep_training.torch_bridge.accelerate import accelerate
    from ferrule_ep_training.torch_bridge.exporter import export
    from ferrule_ep_training.trainer import Interrupted, Result, Trainer

__all__ = ["Interrupted", "Result", "Settings", "Trainer", "accelerate", "evaluate", "export", "predict"]

_MODULES = {"Interrupted": "trainer", "Result": "trainer", "Settings": "settings", "Trainer": "trainer"}
_MODULES |= {"accelerate": "torch_bridge.accelerate", "export": "torch_bridge.exporter"}
_MODULES |= {"evaluate": "evaluation", "predict": "prediction"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "sympy"):
            raise
        raise ImportError(f"{name} needs PyTorch. Install ferrule-ep-training with its [torch] extra.") from None


@hookimpl
def ferrule_commands() -> Sequence[click.Command]:
    from ferrule_ep_training.commands import classify, evaluate, finetune, predict
    from ferrule_ep_training.torch_bridge.command import command as export

    return [classify, evaluate, export, finetune, predict]
