"""From the messages of an ONNX file to an untyped graph.

Local functions are inlined, nodes are sorted and upgraded, and what a body reads from the scopes around it
becomes further inputs of the body and of its node.
"""

from __future__ import annotations

import heapq
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ferrule.errors import InvalidGraph
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats import tensors
from ferrule.formats.declarations import read_declaration, read_type
from ferrule.formats.fields import (
    AttributeField,
    FunctionField,
    GraphField,
    ModelField,
    NodeField,
    OperatorSetIdField,
    SparseTensorField,
    TensorField,
)
from ferrule.formats.model import NO_VERSION, Model, UnknownOperator, listing
from ferrule.formats.upgrades import OPSETS, upgrade
from ferrule.formats.wire import Message
from ferrule.graph import OPERATORS, Graph, Node, Value
from ferrule.locks import no_fork
from ferrule.ops.control import CONTROL_FLOW
from ferrule.terminal import printable

MAX_NESTING = 32  # Bodies and function calls together.
MAX_NODES = 1_000_000  # With functions inlined.

# Before this IR version, every initializer had to be listed as an input.
_FIRST_WITH_OVERRIDES = 4

# The field that holds an attribute's value, by its code in AttributeProto.AttributeType.
_ATTRIBUTE_FIELDS = {
    1: AttributeField.F,
    2: AttributeField.I,
    3: AttributeField.S,
    4: AttributeField.T,
    5: AttributeField.G,
    6: AttributeField.FLOATS,
    7: AttributeField.INTS,
    8: AttributeField.STRINGS,
    9: AttributeField.TENSORS,
    11: AttributeField.SPARSE_TENSOR,
    13: AttributeField.TP,
}


@dataclass
class Scope:
    """The names of one graph or one call of a function."""

    opsets: Mapping[str, int]
    outer: Scope | None = None
    arguments: Mapping[str, tuple[Message, Scope]] = field(default_factory=dict)  # The call's attributes.
    prefix: str = ""
    depth: int = 0
    names: dict[str, Value | None] = field(default_factory=dict)
    captures: dict[Value, Value] = field(default_factory=dict)  # From an outer value to the input that stands for it.

    def define(self, name: str, value: Value) -> Value:
        if name in self.names:
            raise InvalidGraph(f"the name '{name}' is given to two values")
        if name:
            self.names[name] = value
        return value

    def find(self, name: str, reader: str) -> Value | None:
        if not name or name in self.names:
            return self.names.get(name)
        if self.outer is None:
            raise InvalidGraph(f"{reader} reads '{name}', which is no input, initializer or result of a node")
        found = self.outer.find(name, reader)
        return found and self.captures.setdefault(found, Value(name))


class Importer:
    """`load_domain` gets the chance to define the operators of a domain that the core does not know."""

    def __init__(self, model: Message, reader: tensors.TensorReader, load_domain: Callable[[str], None]) -> None:
        self._model = model
        self._reader = reader
        self._load_domain = load_domain
        self._functions = {
            (_domain(f.text(FunctionField.DOMAIN)), f.text(FunctionField.NAME), f.text(FunctionField.OVERLOAD)): f
            for f in model.messages(ModelField.FUNCTIONS)
        }
        self._function_sizes: dict[Message, int] = {}
        self._unknown: dict[tuple[str, str, int | None], list[Node]] = {}
        self._node_count = 0

    def run(self, source: str) -> Model:
        model = self._model
        main = self._model.message(ModelField.GRAPH)
        scope = Scope(_opsets(model, ModelField.OPSET_IMPORT))
        for domain, version in scope.opsets.items():
            if version > OPSETS.get(domain, version):
                warnings.warn(
                    f"{printable(source)} uses opset {version} of {domain or 'ai.onnx'}, and Ferrule knows up to "
                    f"{OPSETS[domain]}. Its operators are taken to be unchanged.",
                    stacklevel=2,
                )
        graph = self._graph(main, scope)
        declared = [read_declaration(info) for info in main.messages(GraphField.INPUT)]
        fed = {value.name for value in graph.inputs}
        ir_version = model.integer(ModelField.IR_VERSION)
        return Model(
            graph,
            inputs=[found for found in declared if found.name in fed],
            outputs=[read_declaration(info) for info in main.messages(GraphField.OUTPUT)],
            overridable=[found for found in declared if found.name not in fed and ir_version >= _FIRST_WITH_OVERRIDES],
            values={name: value for name, value in scope.names.items() if value is not None},
            opsets=dict(scope.opsets),
            unknown_operators=[UnknownOperator(*key, nodes) for key, nodes in self._unknown.items()],
            source=source,
            ir_version=ir_version,
            producer_name=model.text(ModelField.PRODUCER_NAME),
            producer_version=model.text(ModelField.PRODUCER_VERSION),
            domain=model.text(ModelField.DOMAIN),
            version=model.integer(ModelField.MODEL_VERSION, NO_VERSION),
            description=model.text(ModelField.DOC_STRING),
            graph_description=main.text(GraphField.DOC_STRING),
            metadata=model.pairs(ModelField.METADATA_PROPS),
            has_external_data=bool(self._reader.external.files),
            close=self._reader.close,
        )

    def _graph(self, message: Message, scope: Scope) -> Graph:
        for tensor in message.messages(GraphField.INITIALIZER):
            name = tensor.text(TensorField.NAME)
            scope.names[name] = Value.of(self._reader.initializer(tensor, name), name)
        for tensor in message.messages(GraphField.SPARSE_INITIALIZER):
            name = tensor.message(SparseTensorField.VALUES).text(TensorField.NAME)
            scope.names[name] = Value.of(self._reader.sparse(tensor, f"tensor '{name}'"), name)
        initialized = set(scope.names)
        graph = Graph(message.text(GraphField.NAME))
        for found in map(read_declaration, message.messages(GraphField.INPUT)):
            if found.name not in initialized:
                graph.inputs.append(scope.define(found.name, Value(found.name, found.type)))
        graph.nodes = _in_order(self._nodes(message.messages(GraphField.NODE), scope))
        outputs = [read_declaration(info) for info in message.messages(GraphField.OUTPUT)]
        results = [scope.find(found.name, "the graph's list of outputs") for found in outputs]
        if None in results:
            raise InvalidGraph(f"an output of the graph '{graph.name}' has no name")
        graph.set_outputs(value for value in results if value is not None)
        graph.declared = [found.type for found in outputs]
        return graph

    def _nodes(self, messages: list[Message], scope: Scope) -> list[Node]:
        self._count(len(messages), scope.depth)
        self._node_count += len(messages)
        # Results are named first, since a file need not list its nodes in order.
        results = [
            [scope.define(name, Value(name and scope.prefix + name)) for name in m.texts(NodeField.OUTPUT)]
            for m in messages
        ]
        nodes = []
        for position, (message, outputs) in enumerate(zip(messages, results, strict=True)):
            nodes += self._node(message, outputs, scope, position)
        return nodes

    def _count(self, nodes: int, depth: int) -> None:
        if depth > MAX_NESTING:
            raise InvalidGraph(f"subgraphs and functions nest more than {MAX_NESTING} deep, or a function calls itself")
        if self._node_count + nodes > MAX_NODES:
            raise InvalidGraph(f"the model has more than {MAX_NODES:,} nodes, counting those of each function call")

    def _node(self, message: Message, outputs: list[Value], scope: Scope, position: int) -> list[Node]:
        op_type = message.text(NodeField.OP_TYPE)
        domain = _domain(message.text(NodeField.DOMAIN))
        op = f"{domain}.{op_type}" if domain else op_type
        name = scope.prefix + (message.text(NodeField.NAME) or f"{op_type}_{position}")
        subject = f"node '{name}' ({op})"
        inputs = [scope.find(found, subject) for found in message.texts(NodeField.INPUT)]
        given = _attribute_messages(message, scope)
        if (function := self._function_for(message)) is not None:
            return self._call(function, name, inputs, outputs, given, scope)

        while outputs and not outputs[-1].name:
            outputs.pop()
        if not outputs:
            raise InvalidGraph(f"{subject} has no output")
        attributes = {}
        bodies = {}
        for key, (attribute, home) in given.items():
            number = _value_field(attribute, f"the attribute '{key}' of {subject}")
            if number == AttributeField.G:
                inner = Scope(home.opsets, home, home.arguments, home.prefix, scope.depth + 1)
                bodies[key] = self._graph(attribute.message(AttributeField.G), inner), inner
                if inner.captures and home is not scope:
                    raise Unsupported(f"{subject}: a graph that is passed to a function reads values around the call")
            else:
                attributes[key] = self._attribute(attribute, number, f"the attribute '{key}' of {subject}")
        if bodies:
            _close_over(op, subject, bodies, inputs, attributes)
        version = scope.opsets.get(domain)
        if op == "Scan" and version is not None and version < 9:
            attributes["batched"] = 1
        metadata = message.pairs(NodeField.METADATA_PROPS)
        if NodeField.DOC_STRING in message:
            metadata["doc_string"] = message.text(NodeField.DOC_STRING)
        node = Node(op, inputs, outputs, attributes, name, (name,), metadata or None)
        if version is None and not domain:
            raise InvalidGraph(f"{subject} is a standard operator, but the model imports no opset for those")
        nodes = upgrade(node, version or OPSETS.get(domain, 1))
        if any(new.op not in OPERATORS for new in nodes):
            self._load_domain(domain)
        if any(new.op not in OPERATORS for new in nodes) or _is_newer(op_type, domain, version):
            self._unknown.setdefault((domain, op_type, version), []).append(node)
        return nodes

    def _attribute(self, attribute: Message, number: int, subject: str) -> Any:
        match number:
            case AttributeField.F:
                return float(attribute.floats(number)[-1]) if attribute.floats(number).size else 0.0
            case AttributeField.I:
                return attribute.integer(number)
            case AttributeField.S:
                return attribute.text(number, "surrogateescape")
            case AttributeField.T:
                return self._reader.dense(attribute.message(number), subject)
            case AttributeField.FLOATS:
                return tuple(attribute.floats(number).tolist())
            case AttributeField.INTS:
                return tuple(attribute.integers(number))
            case AttributeField.STRINGS:
                return tuple(attribute.texts(number, "surrogateescape"))
            case AttributeField.TENSORS:
                return tuple(self._reader.dense(tensor, subject) for tensor in attribute.messages(number))
            case AttributeField.SPARSE_TENSOR:
                return self._reader.sparse(attribute.message(number), subject)
        return read_type(attribute.message(AttributeField.TP), subject)

    def _function_for(self, node: Message) -> Message | None:
        return (
            self._functions.get(
                (_domain(node.text(NodeField.DOMAIN)), node.text(NodeField.OP_TYPE), node.text(NodeField.OVERLOAD))
            )
            if self._functions
            else None
        )

    def _inlined_size(self, function: Message, depth: int) -> int:
        """Counted before inlining, since a few functions that each call the next twice make billions of nodes."""
        self._count(0, depth)
        if function not in self._function_sizes:
            size = 0
            pending = function.messages(FunctionField.NODE)
            while pending:
                node = pending.pop()
                callee = self._function_for(node)
                size += 1 + (0 if callee is None else self._inlined_size(callee, depth + 1))
                pending += [
                    inner
                    for attribute in node.messages(NodeField.ATTRIBUTE)
                    for inner in attribute.message(AttributeField.G).messages(GraphField.NODE)
                ]
            self._function_sizes[function] = size
        return self._function_sizes[function]

    def _call(
        self,
        function: Message,
        name: str,
        inputs: list[Value | None],
        outputs: list[Value],
        given: dict[str, tuple[Message, Scope]],
        caller: Scope,
    ) -> list[Node]:
        self._count(self._inlined_size(function, caller.depth + 1), caller.depth + 1)
        parameters = function.texts(FunctionField.INPUT)
        results = function.texts(FunctionField.OUTPUT)
        if len(inputs) > len(parameters) or len(outputs) > len(results):
            raise InvalidGraph(
                f"node '{name}' has more inputs or outputs than the function '{function.text(FunctionField.NAME)}'"
            )
        scope = Scope(
            {**caller.opsets, **_opsets(function, FunctionField.OPSET_IMPORT)},
            prefix=f"{name}/",
            depth=caller.depth + 1,
        )
        scope.arguments = {
            default.text(AttributeField.NAME): (default, scope)
            for default in function.messages(FunctionField.ATTRIBUTE_PROTO)
        } | given
        scope.names = dict.fromkeys(parameters) | dict(zip(parameters, inputs, strict=False))
        nodes = self._nodes(function.messages(FunctionField.NODE), scope)
        for output, result in zip(outputs, results, strict=False):
            if output.name:
                found = scope.find(result, f"the function '{function.text(FunctionField.NAME)}'")
                nodes.append(Node("Identity", [found], [output], {}, name, (name,)))
        return nodes


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(message: Message, number: int) -> dict[str, int]:
    return {
        _domain(entry.text(OperatorSetIdField.DOMAIN)): entry.integer(OperatorSetIdField.VERSION)
        for entry in message.messages(number)
    }


def _is_newer(op_type: str, domain: str, version: int | None) -> bool:
    """Whether the installed `onnx` knows of a change to this operator that Ferrule does not."""
    if version is None or version <= OPSETS.get(domain, version):
        return False
    with no_fork:
        from onnx import defs

    return (
        defs.has(op_type, domain)
        and defs.get_schema(op_type, min(version, 2**30), domain).since_version > OPSETS[domain]
    )


def _attribute_messages(node: Message, scope: Scope) -> dict[str, tuple[Message, Scope]]:
    """Each attribute, with the scope that it was written in. In a function, one may refer to the call's."""
    found = {}
    for attribute in node.messages(NodeField.ATTRIBUTE):
        if attribute.text(AttributeField.NAME).startswith("__"):  # A tool's own note, which ONNX allows on any node.
            continue
        if not (reference := attribute.text(AttributeField.REF_ATTR_NAME)):
            found[attribute.text(AttributeField.NAME)] = attribute, scope
        elif reference in scope.arguments:
            found[attribute.text(AttributeField.NAME)] = scope.arguments[reference]
    return found


def _value_field(attribute: Message, subject: str) -> int:
    present = [number for number in _ATTRIBUTE_FIELDS.values() if number in attribute]
    declared = attribute.integer(AttributeField.TYPE)
    number = _ATTRIBUTE_FIELDS.get(declared) if declared else next(iter(present), None)
    if number is None or (present and number not in present):
        raise InvalidGraph(f"{subject} holds no value of a type that it may have")
    return number


def _close_over(
    op: str,
    subject: str,
    bodies: dict[str, tuple[Graph, Scope]],
    inputs: list[Value | None],
    attributes: dict[str, Any],
) -> None:
    """Pass what the bodies read from outside as the node's last inputs."""
    captured = list(dict.fromkeys(value for _, scope in bodies.values() for value in scope.captures))
    for key, (body, scope) in bodies.items():
        attributes[key] = body
        if op in CONTROL_FLOW:
            body.inputs += [scope.captures.get(value) or Value(value.name) for value in captured]
            continue
        for outer, inner in scope.captures.items():
            if outer.constant is None:
                raise Unsupported(f"{subject}: its graph '{key}' reads '{outer.name}', and may read only initializers")
            inner.type = outer.type
            inner.constant = outer.constant
    if op in CONTROL_FLOW:
        if op == "Loop":  # Its count and its condition may both be left out.
            inputs += [None] * (2 - len(inputs))
        inputs += captured
        attributes["captures"] = len(captured)


def _in_order(nodes: list[Node]) -> list[Node]:
    """Sorted so that each node follows those that it reads, and otherwise as in the file."""
    positions = {node: position for position, node in enumerate(nodes)}
    waiting = [len({value for value in node.operands if value.producer in positions}) for node in nodes]
    ready = [position for position, count in enumerate(waiting) if count == 0]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for value in ordered[-1].outputs:
            for user in value.users:
                waiting[positions[user]] -= 1
                if waiting[positions[user]] == 0:
                    heapq.heappush(ready, positions[user])
    if len(ordered) < len(nodes):
        stuck = {node: None for node, count in zip(nodes, waiting, strict=True) if count}
        path: dict[Node, None] = {}
        node = next(iter(stuck))
        while node not in path:
            path[node] = None
            node = next(value.producer for value in node.operands if value.producer in stuck and value.producer)
        cycle = list(path)[list(path).index(node) :]
        raise InvalidGraph(f"the graph has a cycle, through the nodes {listing(n.name for n in reversed(cycle))}")
    return ordered
