"""The table of ATen's operators. A rule raises `NotImplementedError` for a form that it does not take."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from ferrule.graph import Builder, Checker, DType, Shape, TensorType, Value, decomposition, type_rule
from ferrule.ops import cast
from ferrule_ep_training.gradients import gradient

DETACH = "ferrule.Detach"
DTYPES = {
    torch.float32: DType.FLOAT, torch.float64: DType.DOUBLE, torch.bool: DType.BOOL, torch.uint8: DType.UINT8,
    torch.int8: DType.INT8, torch.int16: DType.INT16, torch.int32: DType.INT32, torch.int64: DType.INT64,
    torch.bfloat16: DType.BFLOAT16, torch.float16: DType.FLOAT16,
}  # fmt: skip

RULES: dict[Any, Callable[..., Any]] = {}


@dataclass(frozen=True)
class AtenCall:
    g: Builder
    dtype: DType  # Of the first result, as PyTorch has it.
    shape: Shape
    wanted: Collection[Any]  # The results that something reads.
    new_key: Callable[[], Value]  # Random bits that change with every call.

    def tensor(self, x: Any, dtype: DType | None = None) -> Value:
        dtype = dtype or self.dtype
        return cast(self.g, x, dtype) if isinstance(x, Value) else self.g.constant(x, dtype)


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys((getattr(torch.ops.aten, name) for name in names), function))
        return function

    return register


@type_rule(DETACH)
def detach_type(check: Checker, x: Value) -> TensorType:
    return x.tensor


decomposition(DETACH)(lambda g, x: x)
gradient(DETACH)(lambda g, cotangent, y, x: None)


@rule("detach")
def detach(c: AtenCall, x: Value) -> Value:
    return c.g.emit(DETACH, x)[0]
