"""From an untyped graph to a typed one.

With `reads_sizes`, a size that depends on data gets a symbol, and control flow gets typed bodies. Only a rank, a type
or an axis that depends on data then ends the *stage*. Without, every such size does. What cannot be typed yet is
left as an untyped graph, to be specialized in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.errors import Fail, FerruleError, InvalidGraph
from ferrule.graph import dims
from ferrule.graph.builder import Builder, discard
from ferrule.graph.checker import Checker, NeedsExample, NeedsValue
from ferrule.graph.constraints import Constraints, WrongGuess, ne, refine
from ferrule.graph.dims import Dim, Expr, Symbol
from ferrule.graph.graphs import Evaluator, Graph
from ferrule.graph.nodes import Copies, Node, Value
from ferrule.graph.regions import with_typed_bodies
from ferrule.graph.revealed import is_open, read_shape
from ferrule.graph.types import DType, OptionalType, TensorType, Type, UnknownType, type_of


@dataclass(frozen=True)
class Stage:
    """If there is a `rest`, its inputs are `graph`'s outputs, and its outputs are the source's."""

    graph: Graph
    rest: Graph | None


def specialize(
    source: Graph,
    evaluator: Evaluator | None,
    inputs: Sequence[Any] | None = None,
    prefix: str = "",
    *,
    reads_sizes: bool = False,
) -> Stage:
    """Type as much of `source` as can run first. `source` is not changed.

    With `inputs`, the result suits that run. Without, it suits the usual run, or `NeedsExample` is raised. `prefix`
    must differ from that of each earlier stage.
    """
    graph = _with_typed_inputs(source, evaluator, inputs, prefix, reads_sizes=reads_sizes)
    constraints = graph.constraints
    try:
        rest = _type_nodes(source, graph, graph.inputs)
    except FerruleError as error:
        if constraints.latest_guess:
            raise WrongGuess from error
        raise
    constraints.example_inputs = None
    return Stage(graph, rest)


def up_to_failure(source: Graph, evaluator: Evaluator | None, inputs: Sequence[Any]) -> Graph | None:
    """If `inputs` break a requirement: what was typed before it. Its constraints name the requirement."""
    graph = _with_typed_inputs(source, evaluator, inputs, "", reads_sizes=True)
    try:
        _type_nodes(source, graph, graph.inputs)
    except FerruleError:
        return graph if graph.constraints.broken and not graph.constraints.latest_guess else None
    return None


def _with_typed_inputs(
    source: Graph, evaluator: Evaluator | None, inputs: Sequence[Any] | None, prefix: str, *, reads_sizes: bool
) -> Graph:
    constraints = Constraints(prefix, None if inputs is None else {})
    constraints.example_inputs = inputs
    constraints.reads_sizes = reads_sizes
    graph = Graph(source.name, constraints=constraints, evaluator=evaluator)
    for position, value in enumerate(source.inputs):
        graph.inputs.append(_typed_input(constraints, value, position))
        constraints.signature.append(graph.inputs[-1].type)
    return graph


def _typed_input(constraints: Constraints, value: Value, position: int) -> Value:
    inputs = constraints.example_inputs
    if inputs is None and isinstance(value.type, UnknownType):
        raise NeedsExample(f"the rank of '{value.name}' is not declared")
    if value.symbolic is not None:  # Its elements are symbols already, such as those of an earlier stage.
        symbols = constraints.contents[position] = [s for dim in value.symbolic.flat for s in dims.symbols(dim)]
        if inputs is not None and constraints.examples is not None:
            constraints.examples.update(zip(symbols, map(int, inputs[position].flat), strict=True))
        return _copy_known(value)
    return Value(value.name, value.type if inputs is None else _fit(constraints, value.type, inputs[position]))


def _type_nodes(source: Graph, graph: Graph, arguments: Sequence[Value]) -> Graph | None:
    """Fill `graph`, in which `arguments` stand for the inputs of `source`. Returns what is left for a later stage."""
    constraints = graph.constraints
    typed = dict(zip(source.inputs, arguments, strict=True))
    late: set[Value] = set()  # Values that the next stage is the first to read.
    deferred: list[Node] = []

    def lookup(value: Value) -> Value:
        if value not in typed:
            typed[value] = _copy_known(value)
        return typed[value]

    pending = source.nodes[::-1]
    while pending:
        node = pending.pop()
        results = None
        if node.op == "If" and (condition := node.input(0)) is not None and condition not in late:
            branch = _taken_branch(graph, node, lookup(condition))
            if branch is not None:
                pending += reversed(_inlined(branch, node))
                continue
        if not any(value in late for value in node.operands):
            results = _type_node(graph, node, [value and lookup(value) for value in node.inputs])
        if results is None:
            deferred.append(node)
            late.update(node.outputs)
            continue
        names: dict[Symbol, Dim] = {}
        for old, new in zip(node.outputs, results, strict=True):
            new.name = new.name or old.name
            typed[old] = read_shape(graph.nodes, constraints, node, new, names) if constraints.reads_sizes else new
            if is_open(typed[old].type, constraints):
                late.add(old)

    rest = None
    if deferred:
        made_later = {value for node in deferred for value in node.outputs}
        read = [value for node in deferred for value in node.operands] + source.outputs
        border = {value: lookup(value) for value in read if value not in made_later}
        graph.set_outputs(border.values())
        graph.refresh_types()
        rest = _rest(source, deferred, border)
        graph.set_outputs(dict.fromkeys(value for value in border.values() if not value.is_known))
    else:
        graph.set_outputs(map(lookup, source.outputs))
        graph.refresh_types()
    graph.remove_dead_nodes()
    constraints.reads_sizes = False
    for value in graph.values():
        value.as_sizes = None
    return rest


def _type_node(graph: Graph, node: Node, inputs: list[Value | None]) -> list[Value] | None:
    g = Builder(graph, node)
    try:
        with g:
            results = g.add(node.op, inputs, node.attributes, len(node.outputs))
            if graph.constraints.reads_sizes:
                results = with_typed_bodies(g, results, _type_nodes)
    except NeedsValue:
        discard(g.nodes)
        return None
    except (Fail, InvalidGraph) as error:
        # A wrong guess can spoil any size, but a rank only if it is that an axis is not 1, as in a Squeeze.
        guesses = graph.constraints.root.assumptions() if graph.constraints.examples is None else []
        if any(isinstance(error, Fail) or guess.relation == "!=" for guess in guesses):
            raise NeedsExample(f"{error}, unless the inputs' sizes are other than usual") from error
        raise
    graph.nodes += g.nodes
    return results


def _taken_branch(graph: Graph, node: Node, condition: Value) -> Graph | None:
    """The branch of a well-formed If whose condition is a constant, or follows from the sizes of the inputs."""
    if not condition.is_known or condition.dtype is not DType.BOOL or condition.size != 1:
        return None
    check = Checker(graph, node.op, node.name)
    (holds,) = check.dims(condition)
    if check.follows_data(holds):
        return None
    if isinstance(holds, Expr) and graph.constraints.examples is None:
        raise NeedsExample(f"{check.subject} depends on the sizes of the inputs")
    branch = node.attributes.get("then_branch" if check.assume(ne(holds, 0)) else "else_branch")
    fits = isinstance(branch, Graph) and len(branch.inputs) == len(node.inputs) - 1 == len(node.operands) - 1
    return branch if fits and branch is not None and len(branch.outputs) >= len(node.outputs) else None


def _inlined(branch: Graph, node: Node) -> list[Node]:
    """Untyped nodes that do the branch's work in the place of `node`. No value learns of them."""
    copies = Copies(zip(branch.inputs, node.operands[1:], strict=True))
    nodes = [copies.node(inner) for inner in branch.nodes]
    for result, output in zip(branch.outputs, node.outputs, strict=False):
        nodes.append(Node("Identity", [copies[result]], [], {}, node.name, node.origins))
        nodes[-1].outputs = [output]
    for new in nodes:
        new.detach()
    return nodes


def _copy_known(value: Value) -> Value:
    return Value(value.name, value.type, constant=value.constant, symbolic=value.symbolic)


def _rest(source: Graph, deferred: list[Node], border: dict[Value, Value]) -> Graph:
    copies = {typed: _copy_known(typed) for typed in border.values()}
    rest = Graph(source.name, [copy for copy in copies.values() if not copy.is_known])
    renamed = {old: copies[typed] for old, typed in border.items()}
    for node in deferred:
        renamed.update((value, Value(value.name)) for value in node.outputs)
        inputs = [value and renamed[value] for value in node.inputs]
        outputs = [renamed[v] for v in node.outputs]
        rest.nodes.append(Node(node.op, inputs, outputs, node.attributes, node.name, node.origins, node.metadata))
    rest.set_outputs(renamed[value] for value in source.outputs)
    return rest


def _fit(constraints: Constraints, declared: Type, data: Any) -> Type:
    """The declared type where `data` bears it out, with a new symbol for each size where it does not."""
    actual = type_of(data)
    if not isinstance(actual, TensorType) or isinstance(declared, OptionalType):
        return refine(declared, data)
    examples = constraints.examples
    assert examples is not None
    same_rank = isinstance(declared, TensorType) and len(declared.shape) == len(actual.shape)
    shape: list[Dim] = []
    for axis, size in enumerate(data.shape):
        dim = declared.shape[axis] if same_rank and isinstance(declared, TensorType) else None
        if isinstance(dim, Expr) and (symbol := dims.as_symbol(dim)) is not None:
            examples.setdefault(symbol, size)
        if dim is None or not dims.symbols(dim) <= examples.keys() or dims.evaluate(dim, examples) != size:
            dim = constraints.fresh(example=size)[1]
        shape.append(dim)
    return TensorType(actual.dtype, shape)
