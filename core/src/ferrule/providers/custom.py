"""Operators that a program defines by a NumPy function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule.graph import OPERATORS, UNKNOWN, Checker, Type, Value, type_rule
from ferrule.providers.contract import ProviderSettings
from ferrule.providers.kernels import KernelProvider
from ferrule.providers.manifest import Manifest
from ferrule.providers.selection import OpenProvider


class CustomOperators(KernelProvider):
    """Comes after every other provider, so one that has its own kernel for the operator wins."""


def register_operator(
    domain: str, name: str, kernel: Callable[..., Any], types: Callable[..., Any] | None = None
) -> None:
    """Define an operator by `kernel(*arrays, **attributes)`, which returns an array or a tuple of arrays.

    `types` is its type rule. Without one, the results' types are found by running the kernel, and the nodes after
    it compile on the first run.
    """
    import ferrule.ops  # noqa: F401  Tells which names are taken.

    op = f"{domain}.{name}"
    if domain in ("", "ai.onnx") or (op in OPERATORS and op not in CustomOperators.kernel_list()):
        raise InvalidArgument(f"'{name}' of the domain {domain!r} is taken. Give the operator a domain of your own.")
    OPERATORS.pop(op, None)
    type_rule(op, random=True)(types or _found_by_running)  # Nothing says that the function is pure.
    CustomOperators.kernel(op)(kernel)


def _found_by_running(check: Checker, *inputs: Value | None, **attributes: Any) -> list[Type]:
    return [UNKNOWN] * check.output_count


def custom_provider() -> list[OpenProvider]:
    kernels = CustomOperators.kernel_list()
    return (
        [OpenProvider(Manifest("custom", kernels=kernels), CustomOperators(ProviderSettings()), {})] if kernels else []
    )
