"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.graph import Value
from ferrule_ep_training.torch_bridge.operators.rules import AtenCall, rule


def _per_axis(numbers: Sequence[int] | int, count: int) -> list[int]:
    return [numbers] * count if isinstance(numbers, int) else list(numbers) * (count // len(numbers))


@rule("convolution")
def convolution(
    c: AtenCall,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    count = x.rank - 2
    options = {"strides": _per_axis(strides, count), "pads": _per_axis(pads, count) * 2, "group": groups}
    options |= {"dilations": _per_axis(dilations, count)}
    if is_transposed:
        return c.g.ConvTranspose(x, weight, bias, output_padding=_per_axis(output_padding, count), **options)
    return c.g.Conv(x, weight, bias, **options)


def _window(kernel: Sequence[int], strides: Sequence[int], pads: Sequence[int] | int) -> dict[str, Any]:
    sizes = {"kernel_shape": _per_axis(kernel, 2), "strides": _per_axis(strides or kernel, 2)}
    return sizes | {"pads": _per_axis(pads, 2) * 2}


@rule("max_pool2d_with_indices")
def max_pool(
    c: AtenCall,
    x: Value,
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    pads: Any = 0,
    dilations: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    return c.g.MaxPool(x, dilations=_per_axis(dilations, 2), ceil_mode=int(ceil_mode), **_window(kernel, strides, pads))


@rule("avg_pool2d")
def average_pool(
    c: AtenCall,
    x: Value,
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    pads: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
    return c.g.AveragePool(x, **flags, **_window(kernel, strides, pads))
