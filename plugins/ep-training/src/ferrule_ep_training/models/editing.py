"""Writes an ONNX file again with other weights. The user's nodes, names and opset stay as they are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import onnx
from onnx import numpy_helper

from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats import MAX_EMBEDDED_BYTES
from ferrule.graph import Array

_ALWAYS_EMBEDDED_BYTES = 1024  # Shape inference reads small tensors, and only from the model itself.
_ALIGNMENT = 64  # Bytes, so that a mapped tensor starts on a cache line.


def load_proto(path: Path) -> onnx.ModelProto:
    return onnx.load_model(path, "protobuf", load_external_data=False)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    pending = [graph]
    while pending:
        for node in pending.pop().node:
            yield node
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def prune(graph: onnx.GraphProto) -> None:
    """Drop the nodes and initializers that no output needs."""
    needed = {output.name for output in graph.output}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if needed.isdisjoint(filter(None, node.output)):
            del graph.node[position]
            continue
        inner = [n for attribute in node.attribute if attribute.HasField("g") for n in all_nodes(attribute.g)]
        needed.update(name for reader in (node, *inner) for name in reader.input)
    dead = {tensor.name for tensor in graph.initializer} - needed
    for items, gone in ((graph.initializer, dead), (graph.input, dead), (graph.value_info, None)):
        for position in reversed(range(len(items))):
            if items[position].name not in needed if gone is None else items[position].name in gone:
                del items[position]


def switch_off_dropout(graph: onnx.GraphProto) -> None:
    read = {name for node in all_nodes(graph) for name in node.input} | {output.name for output in graph.output}
    for node in all_nodes(graph):
        if node.op_type == "Dropout" and not node.domain:
            del node.input[2:]
            if read.isdisjoint(filter(None, node.output[1:])):
                node.op_type = "Identity"
                del node.input[1:], node.output[1:], node.attribute[:]
    prune(graph)


def save_proto(proto: onnx.ModelProto, path: Path, changed: Collection[str], read: Callable[[str], Array]) -> None:
    """`read` gives the initializers that have changed, and those whose data lay in another file."""
    attributes = [attribute for node in all_nodes(proto.graph) for attribute in node.attribute]
    if any(t.data_location == t.EXTERNAL for found in attributes for t in (found.t, *found.g.initializer)):
        raise Unsupported("the model keeps data outside the file for a tensor that is not in its main graph")
    stale = [t for t in proto.graph.initializer if t.name in changed or t.data_location == t.EXTERNAL]
    embedded = 0
    data_path = path.with_name(f"{path.name}.data")
    with data_path.open("wb") as data:
        for tensor in stale:
            tensor.CopyFrom(numpy_helper.from_array(read(tensor.name), tensor.name))
            size = len(tensor.raw_data)
            if embedded + size <= MAX_EMBEDDED_BYTES or size < _ALWAYS_EMBEDDED_BYTES:
                embedded += size
                continue
            onnx.external_data_helper.set_external_data(tensor, data_path.name, data.tell(), size)
            data.write(tensor.raw_data)
            data.write(bytes(-size % _ALIGNMENT))
            tensor.ClearField("raw_data")
    if not data_path.stat().st_size:
        data_path.unlink()
    path.write_bytes(proto.SerializeToString())
