"""Low-rank adapters: `x @ W` becomes `x @ W + (x @ A.T) @ B.T * scale`, with A and B laid out as in peft."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.graph import Array, Constant, DType, Graph, Node, Value


@dataclass(frozen=True)
class Adapter:
    weight: str
    inputs: int
    outputs: int
    is_transposed: bool  # Whether the weight is stored as [outputs, inputs].
    scale: float

    @property
    def names(self) -> tuple[str, str]:
        stem = self.weight.removesuffix(".weight")
        return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"

    def initial(self, rank: int, rng: np.random.Generator) -> dict[str, Constant]:
        down = rng.uniform(-1, 1, (rank, self.inputs)) / np.sqrt(self.inputs)
        tensors = (Constant.of(x, DType.FLOAT) for x in (down, np.zeros((self.outputs, rank))))
        return dict(zip(self.names, tensors, strict=True))

    def merged(self, weight: Array, trained: Mapping[str, Array]) -> Array:
        down, up = (trained[name] for name in self.names)
        up = up * np.float32(self.scale)
        change = up @ down if self.is_transposed else down.T @ up.T
        return np.add(change, weight, out=change)


def products(weight: Value) -> list[tuple[Node, bool]]:
    """The linear layers that use a matrix, and whether each transposes it. Empty if anything else uses it."""
    found = []
    pending = [(weight, False)]
    while pending:
        x, is_transposed = pending.pop()
        for node in x.users:
            options = node.attributes
            is_plain = node.op == "Gemm" and not options.get("transA") and options.get("alpha", 1) == 1
            if node.op in ("Identity", "Transpose"):
                swaps = node.op == "Transpose" and options.get("perm") != (0, 1)
                pending.append((node.output, is_transposed ^ swaps))
            elif (node.op == "MatMul" or is_plain) and node.inputs[1] is x and node.inputs[0] is not x:
                found.append((node, is_transposed ^ bool(options.get("transB"))))
            elif node.op not in ("Shape", "Size"):
                return []
    return found if len({is_transposed for _, is_transposed in found}) == 1 else []


def adapter_for(weight: Value, scale: float) -> Adapter | None:
    if weight.constant is None or weight.rank != 2 or not (layers := products(weight)):
        return None
    is_transposed = layers[0][1]
    inputs, outputs = weight.constant.shape[:: -1 if is_transposed else 1]
    return Adapter(weight.name, inputs, outputs, is_transposed, scale)


def attach(graph: Graph, adapters: Mapping[str, Adapter], parameters: Mapping[str, Value]) -> None:
    """Add the adapters' nodes to an untyped graph, whose inputs `parameters` has by name."""
    layers = {node: adapter for name, adapter in adapters.items() for node, _ in products(parameters[name])}
    nodes: list[Node] = []

    def emit(layer: Node, op: str, *inputs: Value | None, **attributes: Any) -> Value:
        name = f"{layer.name}/lora/{op}_{len(nodes)}"
        nodes.append(Node(op, list(inputs), [Value(name)], attributes, name, layer.origins))
        return nodes[-1].output

    for node in graph.nodes:
        nodes.append(node)
        if node in layers:
            down, up = (emit(node, "Transpose", parameters[name], perm=(1, 0)) for name in layers[node].names)
            scale = Value.of(Constant.of(layers[node].scale, DType.FLOAT))
            change = emit(node, "MatMul", emit(node, "Mul", emit(node, "MatMul", node.inputs[0], down), scale), up)
            result = node.output
            node.outputs = [Value(f"{node.output.name}.frozen", producer=node)]
            nodes.append(Node("Add", [node.output, change], [result], {}, f"{node.name}/lora/Add", node.origins))
    graph.nodes = nodes
