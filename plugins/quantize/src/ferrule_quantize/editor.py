"""Rewrites a copy of the source's graph node by node, and saves it with its weights, one at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper

from ferrule.formats import write_onnx
from ferrule.graph import Array, Constant, DType
from ferrule_quantize.source import SourceModel, Weight, bodies, graphs, weights_in

MOST_EMBEDDED_BYTES = 1 << 29  # Past this, holding the whole file in memory would cost more than a second file does.


class Scheme(Protocol):
    def rewrite(self, scope: EditScope, node: onnx.NodeProto) -> None:
        """Add what stands for `node` to `scope`."""


class Editor:
    def __init__(self, source: SourceModel, scheme: Scheme) -> None:
        self._source = source
        self._scheme = scheme
        self.proto = onnx.ModelProto()
        self.proto.CopyFrom(source.proto)
        every = list(graphs(self.proto.graph))
        self._names = {name for graph in every for node in graph.node for name in (node.name, *node.output)}
        self._names.update(found.name for graph in every for found in (*graph.input, *graph.initializer))
        self._shared: dict[Hashable, list[str]] = {}
        self._new: list[onnx.TensorProto] = []
        # The tensors of one weight are saved one after another, so only the latest are kept.
        self._computed = functools.lru_cache(1)(lambda compute: compute())
        self._rewrite(self.proto.graph, {})
        self.proto.graph.initializer.extend(self._new)
        _drop_unread(self.proto.graph)

    def _rewrite(self, graph: onnx.GraphProto, outer: Mapping[str, Weight]) -> None:
        scope = EditScope(self, graph, weights_in(self._source, graph, outer))
        for node in graph.node:
            for body in bodies(node):
                self._rewrite(body, scope.weights)
            scope.node = node
            self._scheme.rewrite(scope, node)
        del graph.node[:]
        graph.node.extend(scope.nodes)

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._names:
            name = f"{wish}_{len(self._names)}"
            self._names.add(f"{name}'")
        self._names.add(name)
        return name

    def tensors(
        self, key: Hashable, compute: Callable[[], Sequence[Array]], *kinds: tuple[str, DType, Sequence[int]]
    ) -> list[str]:
        """New initializers, by the name, type and shape of each. Nodes that give the same `key` share them."""
        if key not in self._shared:
            self._shared[key] = []
            for position, (wish, dtype, shape) in enumerate(kinds):
                constant = Constant(dtype, tuple(shape), functools.partial(self._part, compute, position, dtype))
                self._shared[key].append(self.fresh(wish))
                self._new.append(self._source.placeholder(self._shared[key][-1], constant))
        return self._shared[key]

    def _part(self, compute: Callable[[], Sequence[Array]], position: int, dtype: DType) -> Array:
        return self._computed(compute)[position].astype(dtype.numpy, copy=False)

    def small(self, wish: str, data: Any, dtype: DType) -> str:
        array = np.asarray(data, dtype.numpy)
        return self.tensors((dtype, array.shape, array.tobytes()), lambda: [array], (wish, dtype, array.shape))[0]

    def needs_domain(self, domain: str) -> None:
        if all(found.domain != domain for found in self.proto.opset_import):
            self.proto.opset_import.add(domain=domain, version=1)

    def save(self, path: Path) -> int:
        """Returns the bytes written."""
        tensors = (tensor for graph in graphs(self.proto.graph) for tensor in graph.initializer)
        weights = [(tensor, self._source.constant(tensor)) for tensor in tensors if tensor.external_data]
        return write_onnx(self.proto, weights, path, MOST_EMBEDDED_BYTES)


class EditScope:
    """The new nodes of one graph or body."""

    node: onnx.NodeProto  # The one that is being rewritten.

    def __init__(self, editor: Editor, graph: onnx.GraphProto, weights: Mapping[str, Weight]) -> None:
        self.editor = editor
        self.graph = graph
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.made: dict[Hashable, Any] = {}  # What a scheme has made here, to use again.

    def keep(self, node: onnx.NodeProto, inputs: Mapping[int, str] | None = None) -> onnx.NodeProto:
        """A copy, with some other inputs."""
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        for position, name in (inputs or {}).items():
            copy.input[position] = name
        self.nodes.append(copy)
        return copy

    def add(self, op: str, *inputs: str, to_name: str | None = None, is_main: bool = False, **attributes: Any) -> str:
        """The main node of a rewrite takes the name of the user's."""
        return self.add_all(op, inputs, [to_name], is_main=is_main, **attributes)[0]

    def add_all(
        self, op: str, inputs: Sequence[str], outputs: Sequence[str | None], *, is_main: bool = False, **attributes: Any
    ) -> list[str]:
        domain, _, op_type = op.rpartition(".")
        if domain:
            self.editor.needs_domain(domain)
        stem = self.node.name or next(filter(None, self.node.output))
        name = self.node.name if is_main else self.editor.fresh(f"{stem}/{op_type}")
        results = [given or self.editor.fresh(f"{stem}/{op_type}_output") for given in outputs]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, domain=domain, **attributes))
        return results

    def cast(self, name: str, source: DType, target: DType, to_name: str | None = None) -> str:
        if source is target:
            return name if to_name is None else self.add("Identity", name, to_name=to_name)
        return self.add("Cast", name, to=int(target), to_name=to_name)


def _drop_unread(graph: onnx.GraphProto) -> set[str]:
    """Returns the names that are read."""
    read = {found.name for found in graph.output}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if read.isdisjoint(node.output):
            del graph.node[position]
        else:
            read.update(filter(None, node.input), *map(_drop_unread, bodies(node)))
    unread = {tensor.name for tensor in graph.initializer} - read
    for listed in (graph.initializer, graph.input, graph.value_info):
        for position in reversed(range(len(listed))):
            if listed[position].name in unread:
                del listed[position]
    return read
