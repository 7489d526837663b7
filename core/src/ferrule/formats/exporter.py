"""From a graph to an ONNX model that other runtimes load."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper, numpy_helper

import ferrule
from ferrule.formats.downgrades import NotStandard, downgraded, fits, written_attributes
from ferrule.formats.model import MAX_EMBEDDED_BYTES, NO_VERSION, Declaration, Model
from ferrule.formats.size_nodes import SizeNodes
from ferrule.formats.upgrades import OPSETS
from ferrule.formats.writing import fill, write_onnx
from ferrule.graph import (
    Constant,
    Graph,
    MapType,
    Node,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    Value,
)
from ferrule.graph.graphs import all_nodes
from ferrule.ops.microsoft import IN_STANDARD_DOMAIN

OLDEST_OPSET = 18
_OLDEST_IR_VERSION = 10  # The first with notes on nodes.


@dataclass(frozen=True)
class Exported:
    """A model without its initializers, which are read one at a time when it is written."""

    model: onnx.ModelProto
    weights: list[tuple[str, Constant]]

    @property
    def weight_bytes(self) -> int:
        return sum(constant.size * constant.dtype.itemsize for _, constant in self.weights)

    def write(self, path: Path, most_embedded: int) -> None:
        write_onnx(*self._with_blanks(), path, most_embedded)

    def serialized(self) -> bytes:
        model, blanks = self._with_blanks()
        fill(blanks)
        return model.SerializeToString()

    def _with_blanks(self) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, Constant]]]:
        model = copy.deepcopy(self.model)
        return model, [(model.graph.initializer.add(name=name), constant) for name, constant in self.weights]


def export_segment(graph: Graph, opset: int) -> Exported:
    """`graph` has no symbolic constant, and its outputs are distinct results of its nodes."""
    writer = _Writer(None)
    return Exported(writer.segment(graph, opset), writer.weights)


def write_model(
    graph: Graph, path: str | os.PathLike[str], like: Model | None = None, rest: Graph | None = None
) -> None:
    """Save a typed or untyped graph. `rest` is its later stage, if it has one.

    `like` gives the names and declarations of the outputs, the inputs' dimension names and the metadata. The model
    takes the oldest opset that says what the graph means, and fails a run that breaks the graph's assumptions.
    """
    writer = _Writer(like)
    Exported(writer.model(graph, rest), writer.weights).write(Path(path), MAX_EMBEDDED_BYTES)


class _Writer:
    def __init__(self, like: Model | None) -> None:
        self._like = like
        self.weights: list[tuple[str, Constant]] = []
        self._names: dict[Any, str] = {}  # By value, or by a constant's key.
        self._taken: dict[str, dict[str, int]] = {"value": {}, "node": {}}
        self._opsets = {"": max(OLDEST_OPSET, min(like.opsets.get("", 0), OPSETS[""]) if like else 0)}

    def model(self, graph: Graph, rest: Graph | None) -> onnx.ModelProto:
        like = self._like
        self._sizes = SizeNodes.of_whole(graph)
        self._aliases = dict(zip(rest.inputs, graph.outputs, strict=True)) if rest else {}
        nodes = [*graph.nodes, *(rest.nodes if rest else ())]
        outputs = [self._aliases.get(value, value) for value in (rest or graph).outputs]
        declared = {found.name: found for found in (*like.inputs, *like.overridable)} if like else {}
        results = like.outputs if like else [_declaration(value) for value in outputs]
        for value in graph.inputs:
            self._names[value] = self._unique(value.name, "value")
        guard = self._sizes.guard(graph.constraints.assumptions(), outputs)
        copies = []
        for value, found in zip(outputs, results, strict=True):
            is_new = found.name not in self._taken["value"]
            self._taken["value"].setdefault(found.name, 0)
            if is_new and value.producer is not None and value not in self._names:
                self._names[value] = found.name
            elif is_new:
                copies.append((value, found.name))
        nodes = [*self._sizes.for_all([*all_nodes(nodes), *guard], outputs, graph.inputs), *nodes, *guard]
        for node in all_nodes(nodes):
            self._raise_opset(node)
        protos = [self._node(node) for node in nodes]
        protos += [self._identity(value, name) for value, name in copies]
        fed = [declared.get(value.name) or _declaration(value) for value in graph.inputs]
        if like is not None:
            names = {value.name for value in graph.inputs}
            self.weights += [(d.name, like.initializers[d.name]) for d in like.overridable if d.name in names]
        infos = [_info(_completed(found, value)) for found, value in zip(results, outputs, strict=True)]
        main = helper.make_graph(protos, graph.name or "main", list(map(_info, fed)), infos)
        model = self._model(main, _OLDEST_IR_VERSION)
        if like is not None:
            model.producer_name = like.producer_name
            model.producer_version = like.producer_version
            model.domain = like.domain
            model.doc_string = like.description
            model.graph.doc_string = like.graph_description
            if like.version != NO_VERSION:
                model.model_version = like.version
            helper.set_model_props(model, like.metadata)
        return model

    def segment(self, graph: Graph, opset: int) -> onnx.ModelProto:
        self._aliases = {}
        self._opsets = {"": opset}
        inputs, outputs = ([self._declared(value) for value in values] for values in (graph.inputs, graph.outputs))
        # The nodes that compute sizes come first, and must not take the names of the user's.
        names = {node: self._unique(node.name, "node") for node in sorted(graph.nodes, key=lambda n: not n.origins)}
        protos = []
        for node in graph.nodes:
            older = downgraded(node, opset)
            if older is None:
                raise NotStandard(f"opset {opset} cannot express {node}")
            domain = node.op.rpartition(".")[0]
            self._opsets.setdefault(domain, OPSETS.get(domain, 1))
            protos.append(self._node(older, names[node]))
            del protos[-1].metadata_props[:]  # Older readers refuse them, and they would change the cache's key.
        return self._model(helper.make_graph(protos, graph.name or "main", inputs, outputs), 0)

    def _declared(self, value: Value) -> onnx.ValueInfoProto:
        return _info(_declaration(Value(self._name(value), value.type)))

    def _model(self, main: onnx.GraphProto, oldest_ir_version: int) -> onnx.ModelProto:
        opsets = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        ir_version = max(oldest_ir_version, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        model = helper.make_model(main, opset_imports=opsets, ir_version=ir_version)
        model.producer_name = "ferrule"
        model.producer_version = ferrule.__version__
        return model

    def _unique(self, wish: str, kind: str) -> str:
        taken = self._taken[kind]
        name = wish = wish or kind
        while name in taken:
            taken[wish] += 1
            name = f"{wish}_{taken[wish]}"
        taken[name] = 0
        return name

    def _name(self, value: Value | None) -> str:
        if value is None:
            return ""
        value = self._aliases.get(value, value)
        if value not in self._names and value.symbolic is not None:
            return self._name(self._sizes.value(value))
        key = value if value in self._names or value.constant is None else value.constant.key
        if key not in self._names:
            self._names[key] = self._unique(value.name, "value")
            if value.constant is not None:
                self.weights.append((self._names[key], value.constant))
        return self._names[key]

    def _identity(self, value: Value, name: str) -> onnx.NodeProto:
        return helper.make_node("Identity", [self._name(value)], [name], self._unique(f"{name}/Identity", "node"))

    def _raise_opset(self, node: Node) -> None:
        domain, _, op_type = node.op.rpartition(".")
        if domain == "ferrule" or not (domain or defs.has(op_type) or op_type in IN_STANDARD_DOMAIN):
            raise NotStandard(f"{node} has no form in today's ONNX")
        version = self._opsets.get(domain) or (self._like.opsets.get(domain, 1) if self._like else 1)
        while defs.has(op_type, domain) and not fits(node, version):
            version += 1
            if version > OPSETS.get(domain, 1):
                raise NotStandard(f"{node} has attributes that ONNX lacks")
        self._opsets[domain] = version

    def _node(self, node: Node, name: str = "") -> onnx.NodeProto:
        domain, _, op_type = node.op.rpartition(".")
        own = len(node.inputs) - node.attributes.get("captures", 0)
        inputs = [self._name(value) for value in node.inputs]
        name = name or self._unique(node.name or op_type, "node")
        proto = helper.make_node(op_type, inputs[:own], [self._name(v) for v in node.outputs], name, domain=domain)
        schema = defs.get_schema(op_type, self._opsets[domain], domain) if defs.has(op_type, domain) else None
        for key, item in written_attributes(node, schema).items():
            kind = int(cast(int, schema.attributes[key].type)) if schema else None
            if isinstance(item, Graph):
                item = self._body(item, inputs[own:])
            proto.attribute.append(_attribute(key, item, kind))
        for key, text in (node.metadata or {}).items():
            if key == "doc_string":
                proto.doc_string = text
            else:
                proto.metadata_props.add(key=key, value=text)
        return proto

    def _body(self, body: Graph, captured: list[str]) -> onnx.GraphProto:
        declared = body.declared
        body = body.copy(body.inputs, body.outputs, {})  # It may be written more than once.
        own = body.inputs[: len(body.inputs) - len(captured)]
        self._names.update(zip(body.inputs[len(own) :], captured, strict=True))
        inputs = [self._declared(value) for value in own]
        nodes = [self._node(node) for node in body.nodes]
        outputs = []
        for position, (value, found) in enumerate(zip(body.outputs, declared, strict=True)):
            name = self._name(value)
            # Each output of a body must be a result of its own, from one of its own nodes.
            if value.producer is None or value in body.outputs[:position]:
                name = self._unique(value.name, "value")
                nodes.append(self._identity(value, name))
            outputs.append(_info(_declaration(Value(name, found))))
        return helper.make_graph(nodes, body.name or "body", inputs, outputs)


def _attribute(key: str, item: Any, kind: Any) -> onnx.AttributeProto:
    if isinstance(item, Constant):
        item = numpy_helper.from_array(item.read())
        key = key.removeprefix("sparse_")
        kind = None
    elif isinstance(item, Type):
        item = _type(item, None)
    elif kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
        item = np.asarray(item, float).tolist()
    elif kind in (AttributeProto.INT, AttributeProto.INTS):
        item = np.asarray(item, np.int64).tolist()
    return helper.make_attribute(key, item, attr_type=kind or (AttributeProto.INTS if item == () else None))


def _declaration(value: Value) -> Declaration:
    if not isinstance(value.type, TensorType):
        return Declaration(value.name, value.type, None)
    shape = [dim if isinstance(dim, int) else str(dim) if str(dim).isidentifier() else None for dim in value.shape]
    return Declaration(value.name, value.type, tuple(shape))


def _completed(found: Declaration, value: Value) -> Declaration:
    """ONNX's checker insists on an output's type and rank."""
    is_stale = isinstance(value.type, TensorType) and (found.shape is None or len(found.shape) != value.rank)
    return _declaration(Value(found.name, value.type)) if is_stale else found


def _info(found: Declaration) -> onnx.ValueInfoProto:
    info = helper.make_value_info(found.name, _type(found.type, found.shape))
    for axis, denotation in zip(info.type.tensor_type.shape.dim, found.denotations, strict=False):
        if denotation:
            axis.denotation = denotation
    return info


def _type(found: Type, shape: Sequence[int | str | None] | None) -> onnx.TypeProto:
    if isinstance(found, SequenceType):
        return helper.make_sequence_type_proto(_type(found.element, None))
    if isinstance(found, OptionalType):
        return helper.make_optional_type_proto(_type(found.element, shape))
    if isinstance(found, MapType):
        return helper.make_map_type_proto(int(found.key), _type(found.element, ()))
    return onnx.TypeProto() if found.dtype is None else helper.make_tensor_type_proto(int(found.dtype), shape)
