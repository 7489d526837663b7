"""Writes an ONNX file again with other weights. The user's nodes, names and opset stay as they are."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats import MAX_EMBEDDED_BYTES
from ferrule.graph import Array

_ALWAYS_EMBEDDED_BYTES = 1024  # Shape inference reads small tensors, and only from the model itself.
_LENGTH_DELIMITED = 2  # Protobuf's wire type for messages and bytes.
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


def save_proto(
    proto: onnx.ModelProto,
    path: Path,
    changed: Collection[str],
    read: Callable[[str], Array],
    *,
    may_embed: bool = True,
) -> None:
    """`read` gives the initializers that have changed, and those whose data lay in another file.

    They are written one at a time: into the model if all fit, and otherwise beside it. `proto` is used up.
    """
    attributes = [attribute for node in all_nodes(proto.graph) for attribute in node.attribute]
    if any(t.data_location == t.EXTERNAL for found in attributes for t in (found.t, *found.g.initializer)):
        raise Unsupported("the model keeps data outside the file for a tensor that is not in its main graph")
    embeds = may_embed and sum(map(_bytes_in, proto.graph.initializer)) <= MAX_EMBEDDED_BYTES
    data_path = path.with_name(f"{path.name}.data")
    with data_path.open("wb") as data, tempfile.TemporaryFile(dir=path.parent) as initializers:
        for old in proto.graph.initializer:
            tensor = old
            content: bytes | memoryview = b""
            is_small = _bytes_in(old) < _ALWAYS_EMBEDDED_BYTES
            if old.name in changed or old.data_location == old.EXTERNAL:
                tensor = onnx.TensorProto(name=old.name, data_type=old.data_type, dims=old.dims)
                array = read(old.name)
                is_plain = array.dtype.kind in "fiub" and array.dtype.isbuiltin == 1  # Others may be packed.
                content = np.ravel(array).view(np.uint8).data if is_plain else numpy_helper.from_array(array).raw_data
            elif old.HasField("raw_data") and not (embeds or is_small):
                tensor = onnx.TensorProto(name=old.name, data_type=old.data_type, dims=old.dims)
                content = old.raw_data
            if tensor is not old and not (embeds or is_small):
                tensor.data_location = tensor.EXTERNAL
                for key, value in {"location": data_path.name, "offset": data.tell(), "length": len(content)}.items():
                    tensor.external_data.add(key=key, value=str(value))
                data.write(content)
                data.write(bytes(-len(content) % _ALIGNMENT))
                content = b""
            start = tensor.SerializeToString() + (
                _field(tensor.RAW_DATA_FIELD_NUMBER, len(content)) if content else b""
            )
            initializers.write(_field(proto.graph.INITIALIZER_FIELD_NUMBER, len(start) + len(content)) + start)
            initializers.write(content)
        del proto.graph.initializer[:]
        graph = proto.graph.SerializeToString()
        proto.ClearField("graph")
        with path.open("wb") as file:
            file.write(proto.SerializeToString())
            file.write(_field(proto.GRAPH_FIELD_NUMBER, len(graph) + initializers.tell()) + graph)
            initializers.seek(0)
            shutil.copyfileobj(initializers, file)
    if not data_path.stat().st_size:
        data_path.unlink()


def _bytes_in(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _field(number: int, length: int) -> bytes:
    """What goes before so many bytes of a message's field. Protobuf itself writes only what it holds whole."""
    encoded = bytearray()
    for integer in (number << 3 | _LENGTH_DELIMITED, length):
        rest = integer
        while rest > 0x7F:
            encoded.append(rest & 0x7F | 0x80)
            rest >>= 7
        encoded.append(rest)
    return bytes(encoded)
