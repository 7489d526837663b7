"""Integer weights for a model whose activations stay floats, or are quantized as it runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx

from ferrule.graph import Array, DType
from ferrule_quantize import rounding
from ferrule_quantize.editor import EditScope
from ferrule_quantize.layers import Layer, layer_of
from ferrule_quantize.source import Weight, attribute


@dataclass
class IntegerWeights:
    chosen: set[str]  # The results of the layers to quantize.
    bits: int = 8  # Of products with a matrix. Other layers get 8.
    largest_code: int = 127
    importance: Mapping[str, Array] = field(default_factory=dict)  # By a product's operand.

    def layer(self, scope: EditScope, node: onnx.NodeProto) -> Layer | None:
        layer = layer_of(node, scope.weights, is_in_body=False, least=1)
        return layer if layer is not None and layer.result in self.chosen else None

    def rewrite(self, scope: EditScope, node: onnx.NodeProto) -> None:
        layer = self.layer(scope, node)
        if layer is None:
            scope.keep(node)
        elif layer.is_product:
            product = self._four_bit_product(scope, layer) if self.bits == 4 else self._dynamic_product(scope, layer)
            _finish_product(scope, layer, node, product)
        elif layer.op == "Gather":
            self._table(scope, layer)
        else:
            scope.keep(node, {n: self.decoded(scope, weight, layer.axis) for n, weight in layer.weights.items()})

    def codes(self, scope: EditScope, weight: Weight, axis: int, largest: int, trailing: int = 0) -> list[str]:
        """The scales have `trailing` further axes of size 1."""
        scale_shape = [weight.shape[axis], *[1] * trailing]

        def compute() -> tuple[Array, Array]:
            codes, scales = rounding.int8(weight, axis, largest)
            return codes, scales.reshape(scale_shape)

        kinds = (f"{weight.name}/int8", DType.INT8, weight.shape), (f"{weight.name}/scale", DType.FLOAT, scale_shape)
        return scope.editor.tensors((weight.identity, axis, largest, trailing), compute, *kinds)

    def decoded(self, scope: EditScope, weight: Weight, axis: int) -> str:
        decoded = scope.add("DequantizeLinear", *self.codes(scope, weight, axis, 127), axis=axis % len(weight.shape))
        return scope.cast(decoded, DType.FLOAT, weight.constant.dtype)

    def _table(self, scope: EditScope, layer: Layer) -> None:
        """Only the rows that are looked up are decoded."""
        codes, scales = self.codes(scope, layer.weight, 0, 127, trailing=1)
        rows = scope.cast(scope.add("Gather", codes, layer.operand, is_main=True), DType.INT8, DType.FLOAT)
        decoded = scope.add("Mul", rows, scope.add("Gather", scales, layer.operand))
        scope.cast(decoded, DType.FLOAT, layer.weight.constant.dtype, to_name=layer.result)

    def _dynamic_product(self, scope: EditScope, layer: Layer) -> str:
        dtype = layer.weight.constant.dtype
        if (key := ("dynamic", layer.operand)) not in scope.made:
            wide = scope.cast(layer.operand, dtype, DType.FLOAT)
            scope.made[key] = scope.add_all("DynamicQuantizeLinear", [wide], [None] * 3)
        x, scale, zero = scope.made[key]
        codes, scales = self.codes(scope, layer.weight, -1, self.largest_code)
        sums = scope.cast(scope.add("MatMulInteger", x, codes, zero, is_main=True), DType.INT32, DType.FLOAT)
        return scope.cast(scope.add("Mul", sums, scope.add("Mul", scale, scales)), DType.FLOAT, dtype)

    def _four_bit_product(self, scope: EditScope, layer: Layer) -> str:
        weight = layer.weight
        depth, columns = weight.shape
        blocks = -(-depth // rounding.BLOCK)
        tensors = scope.editor.tensors(
            (weight.identity, "int4"),
            lambda: rounding.int4(weight, self.importance.get(layer.operand)),
            (f"{weight.name}/int4", DType.UINT8, (columns, blocks, rounding.BLOCK // 2)),
            (f"{weight.name}/scale", weight.constant.dtype, (columns, blocks)),
        )
        attributes = {"K": depth, "N": columns, "bits": 4, "block_size": rounding.BLOCK, "accuracy_level": 4}
        return scope.add("com.microsoft.MatMulNBits", layer.operand, *tensors, is_main=True, **attributes)  # type: ignore[arg-type]


def _finish_product(scope: EditScope, layer: Layer, node: onnx.NodeProto, product: str) -> None:
    """Gemm's factors and its sum."""
    dtype = layer.weight.constant.dtype

    def times(name: str, factor: object) -> str:
        return name if factor == 1 else scope.add("Mul", name, scope.editor.small("factor", factor, dtype))

    product = times(product, attribute(node, "alpha", 1))
    if len(node.input) > 2 and node.input[2]:
        scope.add("Add", product, times(node.input[2], attribute(node, "beta", 1)))
    scope.nodes[-1].output[0] = layer.result
