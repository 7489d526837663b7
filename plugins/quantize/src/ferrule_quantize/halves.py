"""Float16 for products, and for the harmless nodes between them. Inputs and outputs keep their types."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from ferrule.graph import DType
from ferrule.passes import fits_narrow, wants_narrow
from ferrule_quantize.editor import EditScope
from ferrule_quantize.layers import layer_of
from ferrule_quantize.source import Weight

# The inputs that hold data, where others hold indices or sizes.
_DATA = {"Where": (1, 2), "Pad": (0, 2)} | dict.fromkeys(
    ("Expand", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"), (0,)
)


@dataclass
class Halves:
    chosen: set[str]  # The results of the layers to convert.

    def rewrite(self, scope: EditScope, node: onnx.NodeProto) -> None:
        data = {n: name for n, name in enumerate(node.input) if name and n in _DATA.get(node.op_type, (n,))}
        weights = {n: scope.weights[name] for n, name in data.items() if name in scope.weights}
        computed = [("born", name) in scope.made for n, name in data.items() if n not in weights]
        layer = layer_of(node, scope.weights, is_in_body=False, least=1)
        # Nothing else says that the operands are float32.
        is_wanted = layer.result in self.chosen if layer else any(computed) and wants_narrow(node.op_type, computed)
        fits = (x.constant.dtype is DType.FLOAT and fits_narrow(x.read(), DType.FLOAT16) for x in weights.values())
        if not is_wanted or node.domain or node.op_type in ("LSTM", "GRU", "RNN") or not all(fits):
            scope.keep(node)
            return
        inputs = {
            n: _half_weight(scope, weights[n]) if n in weights else _half(scope, name) for n, name in data.items()
        }
        copy = scope.keep(node, inputs)
        for position, name in enumerate(node.output[: None if node.op_type == "Split" else 1]):
            copy.output[position] = scope.made["half", name] = scope.editor.fresh(f"{name}/float16")
            scope.made["born", name] = True
            scope.cast(copy.output[position], DType.FLOAT16, DType.FLOAT, to_name=name)


def _half(scope: EditScope, name: str) -> str:
    if ("half", name) not in scope.made:
        scope.made["half", name] = scope.cast(name, DType.FLOAT, DType.FLOAT16)
    return str(scope.made["half", name])


def _half_weight(scope: EditScope, weight: Weight) -> str:
    """A matrix that is also read transposed is stored once."""
    stored = weight.constant
    (name,) = scope.editor.tensors(
        (stored.key, "half"), lambda: [stored.read()], (f"{weight.name}/float16", DType.FLOAT16, stored.shape)
    )
    return scope.add("Transpose", name) if weight.is_transposed else name
