"""Gives an ONNX model a classification head. Its operators mean the same in every opset."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ferrule.formats import Model
from ferrule.graph import Node, Value
from ferrule_ep_training.models.editing import prune

_AFTER_LAYER = ("Add", "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Softmax", "LogSoftmax", "Slice")


def _source(value: Value) -> Value:
    while (node := value.made_by("Transpose", "Identity")) is not None:
        value = node.operands[0]
    return value


def output_layer(model: Model, output: str) -> tuple[Node, list[str]] | None:
    """The linear layer that makes scores over classes or tokens, if there is one, and the names of its weights."""
    value = model.value(output)
    nodes: list[Node] = []
    while value.producer is not None and not re.search("hidden|embed|pool", output):
        nodes.append(node := value.producer)
        if node.op in ("MatMul", "Gemm") and _source(node.operands[1]).constant is not None:
            sources = [_source(x) for link in nodes for x in link.operands]
            return node, [x.name for x in sources if x.constant is not None and x.dtype.is_float]
        computed = [x for x in node.operands if _source(x).constant is None]
        if node.op not in _AFTER_LAYER or not computed or (node.op == "Add" and len(computed) > 1):
            break
        value = computed[0]
    return None


def add_head(
    proto: onnx.ModelProto, features: str, shape: tuple[int, ...], classes: int, rng: np.random.Generator
) -> list[str]:
    """Make "logits" the one output: a linear layer on `features`, or on their mean over the real tokens.

    Returns the names of the new weights.
    """
    graph = proto.graph
    graph.output[0].name = features
    del graph.output[1:]
    prune(graph)
    taken = {name for node in graph.node for name in node.output} | {tensor.name for tensor in graph.initializer}
    stem = next(name for n in range(len(taken) + 1) if f"{(name := 'classifier' + '_' * n)}.weight" not in taken)

    def emit(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"/{stem}/{op}_{len(graph.node)}"
        graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def tensor(name: str, data: Any, dtype: type) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(data, dtype), f"{stem}.{name}"))
        if proto.ir_version < 4:  # There, every initializer is also an input.
            added = graph.initializer[-1]
            graph.input.append(helper.make_tensor_value_info(added.name, added.data_type, added.dims))
        return f"{stem}.{name}"

    if len(shape) == 3 and any(found.name == "attention_mask" for found in graph.input):
        mask = emit("Cast", "attention_mask", to=onnx.TensorProto.FLOAT)
        row = emit("Reshape", mask, tensor("row", [0, 1, -1], np.int64))
        count = emit("MatMul", row, emit("Transpose", row, perm=[0, 2, 1]))
        features = emit("Flatten", emit("Div", emit("MatMul", row, features), count))
    elif len(shape) == 3:
        features = emit("Flatten", emit("GlobalAveragePool", emit("Transpose", features, perm=[0, 2, 1])))
    weight = tensor("weight", rng.normal(0, 0.02, (classes, shape[-1])), np.float32)
    bias = tensor("bias", np.zeros(classes), np.float32)
    emit("Gemm", features, weight, bias, transB=1)
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [f"{stem}.features" if name == "logits" else name for name in names]
    graph.node[-1].output[0] = "logits"
    batch = next(found for found in graph.input if found.name == "input_ids").type.tensor_type.shape.dim[:1]
    size = [dim.dim_param or None for dim in batch] or [None]
    graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [*size, classes]))
    prune(graph)
    return [weight, bias]
