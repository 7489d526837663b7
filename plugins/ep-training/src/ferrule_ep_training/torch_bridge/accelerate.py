"""The one added line."""

from __future__ import annotations

import functools
import inspect
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import graph_break_reasons
from torch.fx.experimental import _config as shape_config

from ferrule.errors import FerruleError, InvalidArgument
from ferrule_ep_training.torch_bridge.backend import backend, report

_MOST_TRACES = 64  # Modes and sizes of 1 multiply, and past its limit of 8 PyTorch would stop capturing.
Module = TypeVar("Module", bound=torch.nn.Module)


def accelerate(model: Module, *, strict: bool = False) -> Module:
    """Run the module's forward and backward passes in Ferrule. It is changed in place, and returned.

    What cannot be captured runs in PyTorch after a warning, or with `strict` raises.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}")
    forward = model.forward
    model.forward = _Forward(forward.__wrapped__ if isinstance(forward, _Forward) else forward, strict)
    return model


class _Forward:
    """An object and not a closure, so that a copied or pickled module gets one that calls the copy."""

    def __init__(self, forward: Callable[..., Any], strict: bool) -> None:
        self.__wrapped__ = forward
        self._strict = strict
        self.__name__ = "forward"
        self.__signature__ = inspect.signature(forward)

    def __reduce__(self) -> tuple[Any, ...]:
        original = self.__wrapped__
        if inspect.ismethod(original) and original.__func__ is type(original.__self__).forward:  # type: ignore[attr-defined]
            return _restore, (original.__self__, self._strict)
        return _Forward, (original, self._strict)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self.__wrapped__, backend=backend, dynamic=True, options={"strict": self._strict})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # Something else is capturing the module.
            return self.__wrapped__(*args, **kwargs)
        breaks = len(graph_break_reasons)
        # Two sizes that happen to be equal in the first batch need not be in the next.
        settings = torch._dynamo.config.patch(
            specialize_float=True,
            recompile_limit=_MOST_TRACES,
            suppress_errors=not self._strict,
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,  # Only tensors are computed again, and no Python.
        )
        # transformers adds this method, and each of its notices would cut the graph in two.
        ignored = {*torch._dynamo.config.ignore_logging_functions, getattr(logging.Logger, "warning_once", None)}
        try:
            with (
                settings,
                torch._dynamo.config.patch(ignore_logging_functions=ignored - {None}),
                shape_config.patch(use_duck_shape=False),
            ):
                result = self._compiled(*args, **kwargs)
        except BackendCompilerFailed as error:
            if isinstance(error.inner_exception, FerruleError):
                raise error.inner_exception from None
            raise
        if found := graph_break_reasons[breaks:]:
            report([_describe(reason) for reason in found], strict=self._strict)
        return result


def _restore(model: torch.nn.Module, strict: bool) -> _Forward:
    return _Forward(type(model).forward.__get__(model), strict)


def _describe(graph_break: Any) -> str:
    frames = graph_break.user_stack
    where = (
        f"`{frames[-1].line}` in {frames[-1].name}, {frames[-1].filename}:{frames[-1].lineno}" if frames else "Python"
    )
    return f"  {where}: {re.split(r'[.:]?$', graph_break.reason, maxsplit=1, flags=re.MULTILINE)[0]}"
