"""Operators that exporters took from onnxruntime's domain because ONNX lacked them."""

from __future__ import annotations

from typing import Any

from ferrule.graph import Builder, Checker, TensorType, Value
from ferrule.graph.rules import composite, type_rule
from ferrule.ops.linear import det_type


@type_rule("com.microsoft.Inverse")
def inverse_type(check: Checker, x: Value) -> TensorType:
    det_type(check, x)
    return x.tensor


@composite("com.microsoft.Trilu", "com.microsoft.GatherND", inline=True)
def as_in_onnx(g: Builder, *inputs: Value | None, **attributes: Any) -> list[Value]:
    return g.emit(g.check.op.removeprefix("com.microsoft."), *inputs, **attributes)


@composite("com.microsoft.GridSample", inline=True)
def grid_sample(g: Builder, x: Value, grid: Value, *, mode: str = "bilinear", **attributes: Any) -> Value:
    return g.GridSample(x, grid, mode=mode.removeprefix("bi"), **attributes)
