"""Gives a model a head. The operators that are added mean the same in every opset."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Node, Value
from ferrule_ep_training.models.config import class_names
from ferrule_ep_training.models.draft import NEW_WEIGHT_SPREAD, Draft, Targets
from ferrule_ep_training.models.editing import prune
from ferrule_ep_training.models.inputs import logits_name

PROBE = np.ones((2, 3), np.int64)  # Tokens that show what shapes a model gives.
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


class Appender:
    """Adds nodes behind `features`, and drops what the model computed after them."""

    def __init__(self, proto: onnx.ModelProto, features: str, stem: str) -> None:
        self._proto = proto
        self._graph = graph = proto.graph
        graph.output[0].name = features
        del graph.output[1:]
        prune(graph)
        taken = {name for node in graph.node for name in node.output} | {tensor.name for tensor in graph.initializer}
        stems = (stem + "_" * n for n in range(len(taken) + 1))
        self._stem = next(stem for stem in stems if taken.isdisjoint([f"{stem}.weight", f"{stem}.row"]))

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"/{self._stem}/{op}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def tensor(self, name: str, data: Any, dtype: type) -> str:
        graph = self._graph
        graph.initializer.append(added := numpy_helper.from_array(np.asarray(data, dtype), f"{self._stem}.{name}"))
        if self._proto.ir_version < 4:  # There, every initializer is also an input.
            graph.input.append(helper.make_tensor_value_info(added.name, added.data_type, added.dims))
        return added.name

    def real_tokens(self) -> str | None:
        """[batch, 1, length], with 1 for each token that is no padding."""
        if not any(found.name == "attention_mask" for found in self._graph.input):
            return None
        mask = self.emit("Cast", "attention_mask", to=onnx.TensorProto.FLOAT)
        return self.emit("Reshape", mask, self.tensor("row", [0, 1, -1], np.int64))

    def mean(self, hidden: str, row: str | None) -> str:
        """Over the tokens that `row` marks, or over all."""
        emit = self.emit
        if row is None:
            return emit("Flatten", emit("GlobalAveragePool", emit("Transpose", hidden, perm=[0, 2, 1])))
        count = emit("MatMul", row, emit("Transpose", row, perm=[0, 2, 1]))
        return emit("Flatten", emit("Div", emit("MatMul", row, hidden), count))

    def finish(self, outputs: Mapping[str, tuple[str, Sequence[int | None]]]) -> None:
        """Give each output its value, and its shape after the batch axis. None is the length."""
        graph = self._graph
        renamed = {name: f"{self._stem}.{name}" for name in outputs}
        renamed |= {value: name for name, (value, _) in outputs.items()}
        for names in (side for node in graph.node for side in (node.input, node.output)):
            names[:] = [renamed.get(name, name) for name in names]
        first = next((found for found in graph.input if found.name == "input_ids"), graph.input[0])
        batch, length, *_ = [dim.dim_param or None for dim in first.type.tensor_type.shape.dim] + [None, None]
        del graph.output[:], graph.value_info[:]
        for name, (_, shape) in outputs.items():
            sizes = [batch, *(size or length for size in shape)]
            graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes))
        prune(graph)


def features_of(draft: Draft, feed: Mapping[str, Array]) -> tuple[str, tuple[int, ...]]:
    """The input of the model's output layer, or its output if it has none, and the shape."""
    output = logits_name(draft.model)
    if (layer := output_layer(draft.model, output)) is not None:
        output = layer[0].operands[0].name
    shape = draft.probe(output, feed).shape
    if shape[:-1] not in (PROBE.shape[:1], PROBE.shape):
        raise InvalidArgument(f"'{output}' is neither [batch, width] nor [batch, length, width], so it takes no head")
    return output, shape


def add_linear(draft: Draft, feed: Mapping[str, Array], targets: Targets, *, per_token: bool) -> tuple[Appender, str]:
    """A new output layer: on each token's features, or else on their mean over the real tokens."""
    features, shape = features_of(draft, feed)
    if per_token and len(shape) != 3:
        raise InvalidArgument(f"'{features}' has no vector for each token. Export the model with its hidden states.")
    head = Appender(draft.proto, features, "classifier")
    if len(shape) == 3 and not per_token:
        features = head.mean(features, head.real_tokens())
    weight, bias = _initial(draft, targets, shape[-1])
    draft.head = [
        head.tensor("weight", weight.T if per_token else weight, np.float32),
        head.tensor("bias", bias, np.float32),
    ]
    draft.new_layer = draft.head
    draft.config.pop("architectures", None)
    if per_token:
        return head, head.emit("Add", head.emit("MatMul", features, draft.head[0]), draft.head[1])
    return head, head.emit("Gemm", features, *draft.head, transB=1)


def _initial(draft: Draft, targets: Targets, width: int) -> tuple[Array, Array]:
    weight = draft.rng.normal(0, NEW_WEIGHT_SPREAD * targets.scale, (len(targets.labels), width))
    return weight, np.zeros(len(targets.labels)) + (targets.bias or 0)


def fit_head(
    draft: Draft,
    targets: Targets,
    *,
    keeps: Callable[[list[str]], bool] | None = None,
    per_token: bool = False,
    feed: Mapping[str, Array] | None = None,
) -> None:
    """Keep an output layer that knows these labels, or that `keeps` accepts by its own. Otherwise make one.

    config.json gets the order of the labels.
    """

    def suits(known: list[str]) -> bool:
        return set(targets.labels) <= set(known) or (keeps is not None and keeps(known))

    if draft.exported is not None:
        labels = _fit_exported(draft, draft.exported, targets, suits)
    else:
        labels = _fit_onnx(draft, targets, suits, feed or draft.text_feed(PROBE), per_token=per_token)
    draft.config["id2label"] = {str(number): label for number, label in enumerate(labels)}
    draft.config["label2id"] = {label: number for number, label in enumerate(labels)}


def _fit_exported(
    draft: Draft, exported: dict[str, Any], targets: Targets, suits: Callable[[list[str]], bool]
) -> list[str]:
    known = class_names(draft.config)
    if draft.version == 1 or (exported["knows_labels"] and suits(known)):  # Version 1 exported for its own labels.
        return known
    if not exported["output_layer"]:
        raise InvalidArgument("the model's head does not end in a linear layer, so it cannot get new labels")
    draft.new_layer = exported["output_layer"]
    initial = _initial(draft, targets, draft.model.initializers[draft.new_layer[0]].shape[1])
    for name, data in zip(draft.new_layer, initial, strict=False):
        draft.replace(name, data)
    del draft.proto.graph.value_info[:]
    draft.proto.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = len(targets.labels)
    return targets.labels


def _fit_onnx(
    draft: Draft, targets: Targets, suits: Callable[[list[str]], bool], feed: Mapping[str, Array], *, per_token: bool
) -> list[str]:
    output = logits_name(draft.model)
    layer = output_layer(draft.model, output)
    if layer is not None and not draft.model.value(output).made_by("Softmax"):
        shape = draft.probe(output, feed).shape
        names = draft.config["id2label"] if isinstance(draft.config.get("id2label"), dict) else {}
        known = [str(names.get(str(n), n)) for n in range(shape[-1])]
        if len(shape) == 2 + per_token and suits(known) and (names or not per_token):
            draft.head = layer[1]
            return known
    head, scores = add_linear(draft, feed, targets, per_token=per_token)
    head.finish({"logits": (scores, [None, len(targets.labels)] if per_token else [len(targets.labels)])})
    return targets.labels
