"""Static int8, in the QDQ format: calibrated activations are rounded to bytes where they are made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from ferrule.graph import Array, DType
from ferrule_quantize import rounding
from ferrule_quantize.calibration import Scale
from ferrule_quantize.editor import EditScope
from ferrule_quantize.integers import IntegerWeights
from ferrule_quantize.layers import Layer
from ferrule_quantize.source import attribute

_LARGEST_BIAS = 2**30  # In units of the products' scale, which leaves an int32 sum room for them.
_FUSED_ACTIVATIONS = ("Relu", "Clip")


def is_static(layer: Layer) -> bool:
    """A body's values cannot be watched, so its layers are quantized as the model runs."""
    is_float = layer.weight.constant.dtype is DType.FLOAT
    return is_float and not layer.is_in_body and (layer.is_product or layer.op == "Conv")


def rounded_values(graph: onnx.GraphProto, chosen: Sequence[Layer], *, operands: bool = True) -> set[str]:
    """Each layer's operand. Also a convolution's result, since onnxruntime runs one in integers only then."""
    readers: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    found = {layer.operand for layer in chosen if operands and is_static(layer)}
    for layer in filter(is_static, chosen):
        following = readers.get(layer.result, [])
        is_fused = len(following) == 1 and following[0].op_type in _FUSED_ACTIVATIONS
        result = following[0].output[0] if is_fused else layer.result
        if layer.op == "Conv" and result in readers:
            found.add(result)
    return found


@dataclass
class StaticIntegers(IntegerWeights):
    scales: Mapping[str, Scale] = field(default_factory=dict)  # Of the values to round.
    static: set[str] = field(default_factory=set)  # The results of the layers that read those.

    def rewrite(self, scope: EditScope, node: onnx.NodeProto) -> None:
        layer = self.layer(scope, node)
        if layer is not None and layer.result not in self.static:
            super().rewrite(scope, node)
            return
        inputs = {
            n: self._rounded(scope, name) for n, name in enumerate(node.input) if self._reads_rounded(node, name, layer)
        }
        if layer is None:
            scope.keep(node, inputs)
            return
        copy = scope.keep(node, inputs | self._weights(scope, node, layer))
        for found in copy.attribute:
            if found.name == "transB":
                found.i = 0

    def _reads_rounded(self, node: onnx.NodeProto, name: str, layer: Layer | None) -> bool:
        """A convolution's result is held only as bytes. Other values keep their floats for other readers."""
        return name in self.scales and node.op_type != "Shape" and (layer is not None or self.scales[name].is_result)

    def _rounded(self, scope: EditScope, name: str) -> str:
        if (key := ("static", name)) not in scope.made:
            found = self.scales[name]
            parts = (
                scope.editor.small(f"{name}/scale", found.step, DType.FLOAT),
                scope.editor.small(f"{name}/zero", found.zero, DType.UINT8),
            )
            scope.made[key] = scope.add("DequantizeLinear", scope.add("QuantizeLinear", name, *parts), *parts)
        return str(scope.made[key])

    def _weights(self, scope: EditScope, node: onnx.NodeProto, layer: Layer) -> dict[int, str]:
        weight = layer.weight
        axis = layer.axis % len(weight.shape)
        channels = (weight.shape[axis],)
        step = np.float32(self.scales[layer.operand].step)
        bias = scope.weights.get(node.input[2]) if len(node.input) > 2 else None
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        bias = bias if bias is not None and bias.shape == channels and is_plain else None

        def compute() -> list[Array]:
            offsets = np.zeros(channels) if bias is None else bias.read().astype(np.float64)
            codes, scales = rounding.int8(weight, axis, self.largest_code, np.abs(offsets) / step / _LARGEST_BIAS)
            return [codes, scales, np.rint(offsets / (scales * step)), scales * step]

        kinds = [(f"{weight.name}/int8", DType.INT8, weight.shape), (f"{weight.name}/scale", DType.FLOAT, channels)]
        if bias is not None:
            kinds += [(f"{bias.name}/int32", DType.INT32, channels), (f"{bias.name}/scale", DType.FLOAT, channels)]
        tensors = scope.editor.tensors((weight.identity, "static", bias and layer.result), compute, *kinds)
        zeros = scope.editor.small("zeros", np.zeros(channels), DType.INT8)
        inputs = {1: scope.add("DequantizeLinear", *tensors[:2], zeros, axis=axis)}
        return inputs if bias is None else inputs | {2: scope.add("DequantizeLinear", *tensors[2:], axis=0)}
