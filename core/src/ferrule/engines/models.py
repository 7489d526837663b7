"""A closed segment as ONNX, written only when an engine asks for it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from ferrule.errors import EPFail
from ferrule.formats import MAX_EMBEDDED_BYTES
from ferrule.formats.exporter import export_segment
from ferrule.graph import Graph, Value
from ferrule.providers import ShapeRange

# Above this, a model's weights are never all in memory for the sake of its file.
MOST_EMBEDDED_BYTES = 16 << 20


class SegmentModel:
    """The core's `EngineModel`."""

    def __init__(self, graph: Graph, opset: int, ranges: Mapping[Value, ShapeRange]) -> None:
        self._exported = export_segment(graph, opset)
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        proto = self._exported.model.graph
        self.inputs: Sequence[str] = [found.name for found in proto.input]
        self.outputs: Sequence[str] = [found.name for found in proto.output]
        pairs = zip(self.inputs, graph.inputs, strict=True)
        self.ranges: Mapping[str, ShapeRange] = {name: ranges[value] for name, value in pairs if value in ranges}
        # The user's nodes behind each of this model's.
        self.origins = {
            made.name: node.origins or (node.name,) for made, node in zip(proto.node, graph.nodes, strict=True)
        }

    @property
    def path(self) -> Path:
        is_new = self._folder is None
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="ferrule-", ignore_cleanup_errors=True)
        path = Path(self._folder.name, "segment.onnx")
        if is_new:
            self._exported.write(path, MOST_EMBEDDED_BYTES)
        return path

    def read(self) -> bytes:
        if self._exported.weight_bytes > MAX_EMBEDDED_BYTES:
            raise EPFail("its weights do not fit in one ONNX file, so the engine has to read `model.path`")
        return self._exported.serialized()

    def digest(self, *facts: object) -> str:
        found = xxhash.xxh3_128(repr((facts, self.ranges)).encode())
        found.update(self._exported.model.SerializeToString(deterministic=True))
        for name, constant in self._exported.weights:
            data = np.ascontiguousarray(constant.read())
            found.update(repr((name, constant.type)).encode())
            found.update(repr(data.tolist()).encode() if data.dtype == object else data.reshape(-1).view(np.uint8).data)
        return found.hexdigest()

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
