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
from ferrule.formats.model import Model, UnknownOperator, listing
from ferrule.formats.upgrades import OPSETS, upgrade
from ferrule.formats.wire import Message
from ferrule.graph import OPERATORS, Graph, Node, Value
from ferrule.ops.control import CONTROL_FLOW
from ferrule.terminal import printable

MAX_NESTING = 32  # Bodies and function calls together.
MAX_NODES = 1_000_000  # With functions inlined.

# The fields of AttributeProto that hold its value, by its declared type.
_ATTRIBUTE_FIELDS = {1: 2, 2: 3, 3: 4, 4: 5, 5: 6, 6: 7, 7: 8, 8: 9, 9: 10, 11: 22, 13: 14}
_GRAPH = 6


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
        self._model, self._reader, self._load_domain = model, reader, load_domain
        self._functions = {(_domain(f.text(10)), f.text(1), f.text(13)): f for f in model.messages(25)}
        self._function_sizes: dict[Message, int] = {}
        self._unknown: dict[tuple[str, str, int | None], list[Node]] = {}
        self._node_count = 0

    def run(self, source: str) -> Model:
        model, main = self._model, self._model.message(7)
        scope = Scope(_opsets(model, 8))
        for domain, version in scope.opsets.items():
            if version > OPSETS.get(domain, version):
                warnings.warn(
                    f"{printable(source)} uses opset {version} of {domain or 'ai.onnx'}, and Ferrule knows up to "
                    f"{OPSETS[domain]}. Its operators are taken to be unchanged.",
                    stacklevel=2,
                )
        graph = self._graph(main, scope)
        declared = [read_declaration(info) for info in main.messages(11)]
        fed = {value.name for value in graph.inputs}
        return Model(
            graph,
            inputs=[found for found in declared if found.name in fed],
            outputs=[read_declaration(info) for info in main.messages(12)],
            # Before IR version 4, every initializer had to be listed as an input.
            overridable=[found for found in declared if found.name not in fed and model.integer(1) >= 4],
            values={name: value for name, value in scope.names.items() if value is not None},
            opsets=dict(scope.opsets),
            unknown_operators=[UnknownOperator(*key, nodes) for key, nodes in self._unknown.items()],
            source=source,
            ir_version=model.integer(1),
            producer_name=model.text(2),
            producer_version=model.text(3),
            domain=model.text(4),
            version=model.integer(5, 2**63 - 1),
            description=model.text(6),
            graph_description=main.text(10),
            metadata=model.pairs(14),
            has_external_data=bool(self._reader.external.files),
            close=self._reader.close,
        )

    def _graph(self, message: Message, scope: Scope) -> Graph:
        for tensor in message.messages(5):
            name = tensor.text(tensors.NAME)
            scope.names[name] = Value.of(self._reader.initializer(tensor, name), name)
        for tensor in message.messages(15):
            name = tensor.message(1).text(tensors.NAME)
            scope.names[name] = Value.of(self._reader.sparse(tensor, f"tensor '{name}'"), name)
        initialized = set(scope.names)
        graph = Graph(message.text(2))
        for found in map(read_declaration, message.messages(11)):
            if found.name not in initialized:
                graph.inputs.append(scope.define(found.name, Value(found.name, found.type)))
        graph.nodes = _in_order(self._nodes(message.messages(1), scope))
        outputs = [read_declaration(info) for info in message.messages(12)]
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
        results = [[scope.define(name, Value(name and scope.prefix + name)) for name in m.texts(2)] for m in messages]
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
        op_type, domain = message.text(4), _domain(message.text(7))
        op = f"{domain}.{op_type}" if domain else op_type
        name = scope.prefix + (message.text(3) or f"{op_type}_{position}")
        subject = f"node '{name}' ({op})"
        inputs = [scope.find(found, subject) for found in message.texts(1)]
        given = _attribute_messages(message, scope)
        if (function := self._function_for(message)) is not None:
            return self._call(function, name, inputs, outputs, given, scope)

        while outputs and not outputs[-1].name:
            outputs.pop()
        if not outputs:
            raise InvalidGraph(f"{subject} has no output")
        attributes, bodies = {}, {}
        for key, (attribute, home) in given.items():
            number = _value_field(attribute, f"the attribute '{key}' of {subject}")
            if number == _GRAPH:
                inner = Scope(home.opsets, home, home.arguments, home.prefix, scope.depth + 1)
                bodies[key] = self._graph(attribute.message(_GRAPH), inner), inner
                if inner.captures and home is not scope:
                    raise Unsupported(f"{subject}: a graph that is passed to a function reads values around the call")
            else:
                attributes[key] = self._attribute(attribute, number, f"the attribute '{key}' of {subject}")
        if bodies:
            _close_over(op, subject, bodies, inputs, attributes)
        version = scope.opsets.get(domain)
        if op == "Scan" and version is not None and version < 9:
            attributes["batched"] = 1
        metadata = message.pairs(9) | ({"doc_string": message.text(6)} if 6 in message else {})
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
            case 2:
                return float(attribute.floats(2)[-1]) if attribute.floats(2).size else 0.0
            case 3:
                return attribute.integer(3)
            case 4:
                return attribute.text(4, "surrogateescape")
            case 5:
                return self._reader.dense(attribute.message(5), subject)
            case 7:
                return tuple(attribute.floats(7).tolist())
            case 8:
                return tuple(attribute.integers(8))
            case 9:
                return tuple(attribute.texts(9, "surrogateescape"))
            case 10:
                return tuple(self._reader.dense(tensor, subject) for tensor in attribute.messages(10))
            case 22:
                return self._reader.sparse(attribute.message(22), subject)
        return read_type(attribute.message(14), subject)

    def _function_for(self, node: Message) -> Message | None:
        return self._functions.get((_domain(node.text(7)), node.text(4), node.text(8))) if self._functions else None

    def _inlined_size(self, function: Message, depth: int) -> int:
        """Counted before inlining, since a few functions that each call the next twice make billions of nodes."""
        self._count(0, depth)
        if function not in self._function_sizes:
            size, pending = 0, function.messages(7)
            while pending:
                node = pending.pop()
                callee = self._function_for(node)
                size += 1 + (0 if callee is None else self._inlined_size(callee, depth + 1))
                pending += [inner for attribute in node.messages(5) for inner in attribute.message(_GRAPH).messages(1)]
            self._function_sizes[function] = size
        return self._function_sizes[function]

    def _call(
        self, function: Message, name: str, inputs: list[Value | None], outputs: list[Value],
        given: dict[str, tuple[Message, Scope]], caller: Scope,
    ) -> list[Node]:  # fmt: skip
        self._count(self._inlined_size(function, caller.depth + 1), caller.depth + 1)
        parameters, results = function.texts(4), function.texts(5)
        if len(inputs) > len(parameters) or len(outputs) > len(results):
            raise InvalidGraph(f"node '{name}' has more inputs or outputs than the function '{function.text(1)}'")
        scope = Scope({**caller.opsets, **_opsets(function, 9)}, prefix=f"{name}/", depth=caller.depth + 1)
        scope.arguments = {default.text(1): (default, scope) for default in function.messages(11)} | given
        scope.names = dict.fromkeys(parameters) | dict(zip(parameters, inputs, strict=False))
        nodes = self._nodes(function.messages(7), scope)
        for output, result in zip(outputs, results, strict=False):
            if output.name:
                found = scope.find(result, f"the function '{function.text(1)}'")
                nodes.append(Node("Identity", [found], [output], {}, name, (name,)))
        return nodes


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(message: Message, number: int) -> dict[str, int]:
    return {_domain(entry.text(1)): entry.integer(2) for entry in message.messages(number)}


def _is_newer(op_type: str, domain: str, version: int | None) -> bool:
    """Whether the installed `onnx` knows of a change to this operator that Ferrule does not."""
    if version is None or version <= OPSETS.get(domain, version):
        return False
    from onnx import defs

    return (
        defs.has(op_type, domain)
        and defs.get_schema(op_type, min(version, 2**30), domain).since_version > OPSETS[domain]
    )


def _attribute_messages(node: Message, scope: Scope) -> dict[str, tuple[Message, Scope]]:
    """Each attribute, with the scope that it was written in. In a function, one may refer to the call's."""
    found = {}
    for attribute in node.messages(5):
        if attribute.text(1).startswith("__"):  # A tool's own note, which ONNX allows on any node.
            continue
        if not (reference := attribute.text(21)):
            found[attribute.text(1)] = attribute, scope
        elif reference in scope.arguments:
            found[attribute.text(1)] = scope.arguments[reference]
    return found


def _value_field(attribute: Message, subject: str) -> int:
    present = [number for number in _ATTRIBUTE_FIELDS.values() if number in attribute]
    number = _ATTRIBUTE_FIELDS.get(attribute.integer(20)) if attribute.integer(20) else next(iter(present), None)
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
            inner.type, inner.constant = outer.type, outer.constant
    if op in CONTROL_FLOW:
        inputs += [None] * (2 - len(inputs) if op == "Loop" else 0) + captured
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
