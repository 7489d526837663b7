"""The model to quantize: its graph in memory, and its weights as handles that are read one at a time."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import ferrule
from ferrule.errors import InvalidArgument
from ferrule.graph import Array, Constant, DType

OLDEST_OPSET = 13  # The first with a scale for each channel.
LARGE = 1024  # Elements. Smaller tensors stay in the graph, and as they are.


class SourceModel:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = ferrule.load_model(path)
        self.model.require_known_operators()
        self.proto = onnx.load(path, format="protobuf", load_external_data=False)
        self.data_files = {
            path.parent / entry.value
            for graph in graphs(self.proto.graph)
            for tensor in graph.initializer
            for entry in tensor.external_data
            if entry.key == "location"
        }
        self.stored: dict[str, Constant] = {}  # The large tensors, which the graph has lost, by a key that it holds.
        for graph in graphs(self.proto.graph):
            _constants_as_initializers(graph)
            for tensor in graph.initializer:
                self._take_out(tensor, is_main=graph is self.proto.graph)
        self._raise_opset()

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in (self.path, *self.data_files))

    def _take_out(self, tensor: onnx.TensorProto, *, is_main: bool) -> None:
        is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
        if np.prod(tensor.dims) < LARGE and not is_external:
            return
        constant = self.model.initializers.get(tensor.name) if is_main else None
        if constant is None:
            whole = onnx.TensorProto()
            whole.CopyFrom(tensor)
            load = functools.partial(numpy_helper.to_array, whole, str(self.path.parent))
            constant = Constant(DType(tensor.data_type), tuple(tensor.dims), load)
        if constant.size < LARGE or constant.dtype is DType.STRING:
            tensor.CopyFrom(numpy_helper.from_array(constant.read(), tensor.name))
        else:
            tensor.CopyFrom(self.placeholder(tensor.name, constant))

    def placeholder(self, name: str, constant: Constant) -> onnx.TensorProto:
        tensor = onnx.TensorProto(name=name, dims=constant.shape, data_type=int(constant.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=str(len(self.stored)))
        self.stored[str(len(self.stored))] = constant
        return tensor

    def constant(self, tensor: onnx.TensorProto) -> Constant:
        if tensor.external_data:
            return self.stored[tensor.external_data[0].value]
        return Constant(DType(tensor.data_type), tuple(tensor.dims), lambda: numpy_helper.to_array(tensor))

    def _raise_opset(self) -> None:
        version = self.model.opsets.get("", OLDEST_OPSET)
        if version < OLDEST_OPSET:
            try:
                self.proto = onnx.version_converter.convert_version(self.proto, OLDEST_OPSET)
            except (RuntimeError, onnx.shape_inference.InferenceError) as error:
                raise InvalidArgument(
                    f"'{self.path}' has opset {version}, which ONNX cannot raise to {OLDEST_OPSET}: {error}. Export it "
                    "with a later opset."
                ) from None
        if self.proto.ir_version < 4:  # Every initializer had to be listed as an input.
            fed = [found for found in self.proto.graph.input if found.name not in self.model.initializers]
            del self.proto.graph.input[:]
            self.proto.graph.input.extend(fed)
        self.proto.ir_version = max(self.proto.ir_version, 7)


@dataclass(frozen=True)
class Weight:
    """A constant that a node reads, perhaps through Identity and Transpose nodes."""

    name: str  # Of its initializer.
    constant: Constant
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.constant.shape[::-1] if self.is_transposed else self.constant.shape

    @property
    def identity(self) -> tuple[object, bool]:
        """Not its name, which the weights of two bodies may share."""
        return self.constant.key, self.is_transposed

    def transposed(self) -> Weight:
        return Weight(self.name, self.constant, not self.is_transposed)

    def read(self) -> Array:
        return self.constant.read().T if self.is_transposed else self.constant.read()


def weights_in(source: SourceModel, graph: onnx.GraphProto, outer: Mapping[str, Weight]) -> Mapping[str, Weight]:
    """By the names that the nodes of `graph` may read. An initializer that a feed may override counts too."""
    own = {tensor.name: Weight(tensor.name, source.constant(tensor)) for tensor in graph.initializer}
    shadowed = {found.name for found in graph.input}
    found = ChainMap(own, {name: weight for name, weight in outer.items() if name not in shadowed})
    for node in graph.node:
        weight = found.get(node.input[0]) if node.op_type in ("Identity", "Transpose") else None
        if weight is not None and node.op_type == "Identity":
            own[node.output[0]] = weight
        elif weight is not None and len(weight.shape) == 2 and attribute(node, "perm", [1, 0]) == [1, 0]:
            own[node.output[0]] = weight.transposed()
    return found


def attribute(node: onnx.NodeProto, name: str, default: object) -> object:
    return next((onnx.helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [found.g for found in node.attribute if found.HasField("g")]


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from graphs(body)


def _constants_as_initializers(graph: onnx.GraphProto) -> None:
    results = {found.name for found in graph.output}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if node.op_type == "Constant" and node.attribute[0].name == "value" and node.output[0] not in results:
            tensor = graph.initializer.add()
            tensor.CopyFrom(node.attribute[0].t)
            tensor.name = node.output[0]
            del graph.node[position]
