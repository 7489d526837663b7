"""Makes typed nodes: `g.Relu(g.MatMul(x, w) + 1)`."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Token
from typing import Any

import numpy as np

from ferrule.errors import FerruleError, InvalidGraph
from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph.checker import Checker
from ferrule.graph.constants import SMALL, Constant
from ferrule.graph.dims import Dim, Expr, depth
from ferrule.graph.graphs import Graph
from ferrule.graph.nodes import READ_SIZE, ActiveBuilder, Node, NotATensor, Value, active_builder
from ferrule.graph.rules import OPERATORS, Operator, decomposition, shortcut, value_rule
from ferrule.graph.types import DType, TensorType, Type
from ferrule.locks import cached_property

MAX_RANK = 32
# The most elements in a tensor whose content is tracked symbolically.
TRACKED = 64

_ATTRIBUTE_KINDS: dict[str, tuple[bool, tuple[type, ...], str]] = {
    "int": (False, (int, np.integer), "an integer"),
    "float": (False, (int, float, np.number), "a number"),
    "str": (False, (str,), "a string"),
    "Constant": (False, (Constant,), "a tensor"),
    "Ints": (True, (int, np.integer, Expr), "a list of integers"),
    "Floats": (True, (int, float, np.number), "a list of numbers"),
    "Strings": (True, (str,), "a list of strings"),
}


class Builder:
    """Collects new nodes in `nodes`, for its owner to place in `graph`.

    Where an input goes, a list of sizes becomes an int64 tensor. A number becomes a scalar: of the other
    operands' type for an elementwise operator, else int64 or float. Small results that are known already become
    constants and leave no node. `+ - * / @` work on values inside `with builder:`.
    """

    def __init__(self, graph: Graph, source: Node | None = None) -> None:
        self.graph = graph
        self.source = source  # The node being replaced. New nodes take its name.
        self.nodes: list[Node] = []
        self._tokens: list[Token[ActiveBuilder]] = []

    def __enter__(self) -> Builder:
        self._tokens.append(active_builder.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        active_builder.reset(self._tokens.pop())

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *inputs, **attributes: self.emit(op, *inputs, **attributes)[0]

    @cached_property
    def check(self) -> Checker:
        """A checker for the node being replaced."""
        source = self.source
        return Checker(self.graph, *(("", "") if source is None else (source.op, source.name, len(source.outputs))))

    @property
    def results(self) -> list[Value]:
        """The outputs of the node being replaced: their number and types are what a decomposition must produce."""
        assert self.source is not None
        return self.source.outputs

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        """A constant, or a symbolic one if `data` holds sizes that are not numbers yet."""
        if isinstance(data, Constant):
            return Value.of(data)
        if isinstance(data, list | tuple | range | Expr) or (isinstance(data, np.ndarray) and data.dtype == object):
            items = np.array(data, object)
            if any(isinstance(item, Expr) for item in items.flat):
                whole = dtype if dtype is not None and (dtype.is_integer or dtype is DType.BOOL) else DType.INT64
                value = Value("", TensorType(whole, items.shape), symbolic=items)
                return value if dtype in (None, whole) else self.Cast(value, to=dtype)
            if dtype is None and items.size == 0:
                dtype = DType.INT64
        if dtype is None and not isinstance(data, np.ndarray | np.generic) and np.asarray(data).dtype == np.float64:
            dtype = DType.FLOAT
        with np.errstate(all="ignore"):
            return Value.of(Constant.of(data, dtype))

    def emit(self, op: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> list[Value]:
        """Add one node and return its results. `g.Add(a, b)` is short for `g.emit("Add", a, b)[0]`."""
        dtype = None
        if op in OPERATORS and OPERATORS[op].elementwise:
            tensors = [x for x in inputs[op == "Where" :] if isinstance(x, Value)]
            dtype = tensors[0].dtype if tensors else None
        values = [
            x if x is None or isinstance(x, Value) else self.constant(x, None if hasattr(x, "dtype") else dtype)
            for x in inputs
        ]
        return self.add(op, values, attributes, outputs)

    def add(self, op: str, inputs: Sequence[Value | None], attributes: dict[str, Any], count: int) -> list[Value]:
        source = self.source
        inputs = _as_read(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        check = Checker(self.graph, op, source.name if source else "", count, source.op if source else None)
        if op not in OPERATORS:
            raise Unsupported(f"{check.subject}: Ferrule does not know this operator")
        operator = OPERATORS[op]
        attributes = _complete(check, operator, inputs, attributes)
        if operator.inline:
            with _blaming(check, inputs):
                return self._expand(check, inputs, attributes, self.nodes)
        traced: list[Node] = []
        try:
            types, parts = self._infer(check, operator, inputs, attributes, traced)
            if any(node.op == READ_SIZE for node in traced):  # The types hold the symbols of these very nodes.
                self.nodes += traced
                traced = []
                return parts[:count]
        finally:
            discard(traced)
        inputs = _as_read(inputs)
        if op in shortcut:
            with self, _blaming(check, inputs):
                found = shortcut[op](self, *inputs, **attributes)
            if found is not None:
                return [found] if isinstance(found, Value) else found[:count]
        if op in decomposition and not operator.random and _follows_from_sizes(inputs, types):
            return self._expand(check, inputs, attributes, self.nodes)
        if (tracked := self._track(check, inputs, attributes, types)) is not None:
            return [tracked]
        node = Node(op, inputs, [Value("", t) for t in types], attributes, check.name)
        if source is not None:
            node.origins = source.origins
            node.metadata = source.metadata
        if not operator.random and (folded := self._fold(node)) is not None:
            node.detach()
            return folded
        self.nodes.append(node)
        return list(node.outputs)

    def read_size(self, value: Value, shape: Sequence[int]) -> Value:
        """The symbolic constant that stands for a computed integer tensor from here on, unless that is large."""
        if value.as_sizes is None and math.prod(shape) <= SMALL:
            constraints = self.graph.constraints
            epoch = constraints.new_epoch()
            is_signed = value.dtype is not DType.BOOL
            fresh = [constraints.fresh(signed=is_signed, epoch=epoch) for _ in range(math.prod(shape))]
            attributes = {"symbols": tuple(symbol for symbol, _ in fresh), "epoch": epoch}
            self.nodes.append(Node(READ_SIZE, [value], [Value(value.name, value.type)], attributes, self.check.name))
            contents = np.array([dim for _, dim in fresh], object).reshape(shape)
            value.as_sizes = Value(value.name, TensorType(value.dtype, shape), symbolic=contents)
        return value.as_sizes or value

    def decompose(self, node: Node) -> list[Value]:
        """Add the simpler nodes that `node` stands for, and return what replaces its outputs."""
        inner = Builder(self.graph, node)
        inner.nodes = self.nodes
        operator = OPERATORS[node.op]
        inputs = node.inputs + [None] * (0 if operator.is_variadic else len(operator.input_names) - len(node.inputs))
        with inner:
            results = decomposition[node.op](inner, *inputs, **node.attributes)
        return [results] if isinstance(results, Value) else list(results)[: len(node.outputs)]

    def _expand(
        self, check: Checker, inputs: list[Value | None], attrs: dict[str, Any], nodes: list[Node]
    ) -> list[Value]:
        """Decompose a node that has no types yet, and append the result to `nodes`."""
        node = Node(check.op, inputs, [Value() for _ in range(check.output_count)], attrs, check.name)
        node.detach()
        if self.source is not None:
            node.origins = self.source.origins
            node.metadata = self.source.metadata
        inner = Builder(self.graph)
        inner.nodes = nodes
        results = inner.decompose(node)
        if len(results) < check.output_count:
            check.fail(f"it lists {check.output_count} outputs, but has only {len(results)} here")
        return results

    def _infer(
        self, check: Checker, operator: Operator, inputs: list[Value | None], attrs: dict[str, Any], traced: list[Node]
    ) -> tuple[list[Type], list[Value]]:
        """The types. A composite has no rule for them, so its results come too, and `traced` gets its nodes."""
        parts: list[Value] = []
        with self, _blaming(check, inputs):
            if operator.rule is not None:
                result = operator.rule(check, *inputs, **attrs)
            else:
                parts = self._expand(check, inputs, attrs, traced)
                result = [value.type for value in parts]
        types = list(result) if isinstance(result, tuple | list) else [result]
        if len(types) < check.output_count:
            check.fail(f"it lists {check.output_count} outputs, but has only {len(types)} here")
        abbreviate = self.graph.constraints.abbreviate
        for position, found in enumerate(types[: check.output_count]):
            if isinstance(found, TensorType) and len(found.shape) > MAX_RANK:
                check.fail(f"its result has rank {len(found.shape)}; the limit is {MAX_RANK}")
            if isinstance(found, TensorType) and not found.is_static:
                types[position] = TensorType(found.dtype, map(abbreviate, found.shape))
        return types[: check.output_count], parts

    def _track(
        self, check: Checker, inputs: list[Value | None], attrs: dict[str, Any], types: list[Type]
    ) -> Value | None:
        result = types[0]
        if check.op not in value_rule or len(types) != 1 or not isinstance(result, TensorType):
            return None
        if not all(value is None or value.is_known for value in inputs) or not _is_trackable(result):
            return None
        # The evaluator wraps around and rounds exactly as a run would, so it takes what it can.
        if self.graph.evaluator is not None and _all_small_constants(inputs):
            return None
        contents = value_rule[check.op](check, *inputs, **attrs)
        if contents is None:
            return None
        resolved = [self.graph.constraints.resolve(dim) for dim in np.asarray(contents, object).flat]
        if not all(map(_is_simple, resolved)):
            return None
        value = Value("", result, symbolic=np.array(resolved, object).reshape(result.shape))
        return value if any(isinstance(dim, Expr) for dim in resolved) else Value.of(Constant.of(value.read({})))

    def _fold(self, node: Node) -> list[Value] | None:
        evaluator = self.graph.evaluator
        if evaluator is None or not _all_small_constants(node.inputs):
            return None
        if node.op == "DequantizeLinear" and node.output.rank > 2:  # A provider may convolve with the codes.
            return None
        for value in node.outputs:
            if not isinstance(value.type, TensorType):
                return None
            size = value.size
            if size > SMALL if isinstance(size, int) else not self._is_data_dependent(value):
                return None
        if (kernel := evaluator(node)) is None:
            return self.decompose(node) if node.op in decomposition else None
        try:
            results = kernel([None if value is None else value.read({}) for value in node.inputs])
        except FerruleError:
            return None  # The run reports it, if the node is ever reached.
        return [Value.of(Constant.of(result)) for result in results]

    def _is_data_dependent(self, value: Value) -> bool:
        unknown = self.graph.constraints.unknown
        return any(isinstance(d, Expr) and any(a in unknown for m, _ in d.terms for a in m) for d in value.shape)


def discard(nodes: Sequence[Node]) -> None:
    """Undo what building these nodes did to the values that they read."""
    for node in nodes:
        node.detach()
        if node.op == READ_SIZE:
            node.operands[0].as_sizes = None


def _as_read(inputs: Sequence[Value | None]) -> list[Value | None]:
    return [value and (value.as_sizes or value) for value in inputs]


@contextmanager
def _blaming(check: Checker, inputs: Sequence[Value | None]) -> Iterator[None]:
    try:
        yield
    except NotATensor as error:
        check.fail(str(error))
    except FerruleError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # A file can put any value in any attribute, and no rule checks for them all.
        given = ", ".join(str(value.type) if value else "nothing" for value in inputs)
        raise InvalidGraph(f"{check.subject}: its attributes do not fit its inputs ({given}): {error}") from error


def _is_trackable(found: Type) -> bool:
    if not isinstance(found, TensorType) or not (found.dtype.is_integer or found.dtype is DType.BOOL):
        return False
    size = found.size
    return found.is_static and isinstance(size, int) and 0 <= size <= TRACKED


def _is_simple(dim: Dim) -> bool:
    """Arithmetic on sizes is tracked only so far: repeated squaring would otherwise take exponential time."""
    if not isinstance(dim, Expr):
        return True
    return len(dim.terms) <= 32 and depth(dim) <= 16 and all(len(m) <= 12 and abs(f) <= 2**63 for m, f in dim.terms)


def _follows_from_sizes(inputs: Sequence[Value | None], types: Sequence[Type]) -> bool:
    """Whether a node is arithmetic on sizes, which the value rules of the primitives can follow."""
    present = [value for value in inputs if value is not None]
    return (
        all(value.is_known for value in present)
        and any(value.symbolic is not None for value in present)
        and all(map(_is_trackable, types))
    )


def _all_small_constants(values: Sequence[Value | None]) -> bool:
    return all(value is None or (value.constant is not None and value.constant.size <= SMALL) for value in values)


def _complete(check: Checker, operator: Operator, inputs: list[Value | None], given: dict[str, Any]) -> dict[str, Any]:
    """Hold a node against its schema, and fill in the attributes' defaults."""
    for position, name in enumerate(operator.input_names[: operator.required_inputs]):
        if position >= len(inputs) or inputs[position] is None:
            check.fail(f"its input {position} ({name}) is missing")
    if len(inputs) > len(operator.input_names) and not operator.is_variadic:
        check.fail(f"it has {len(inputs)} inputs, but takes at most {len(operator.input_names)}")
    if missing := operator.required_attributes - given.keys():
        check.fail(f"the attribute '{min(missing)}' is missing")
    if operator.attribute_names is not None and (extra := given.keys() - operator.attribute_names):
        known = ", ".join(sorted(operator.attribute_names)) or "none"
        check.fail(f"it has no attribute '{min(extra)}' (its attributes: {known})")
    given = {name: tuple(value) if isinstance(value, list | range) else value for name, value in given.items()}
    for name, value in given.items():
        if value is not None and (kind := _ATTRIBUTE_KINDS.get(operator.attribute_kinds.get(name, ""))):
            is_list, accepted, description = kind
            # A list in a file holds one kind of item, so its first speaks for all.
            items = value[:1] if isinstance(value, tuple) else (value,)
            if isinstance(value, tuple) != is_list or not all(isinstance(item, accepted) for item in items):
                check.fail(f"the attribute '{name}' is {reprlib.repr(value)}, but must be {description}")
    return operator.defaults | given
