"""Nodes and values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ferrule.errors import InvalidGraph
from ferrule.graph import dims
from ferrule.graph.constants import SMALL, Constant
from ferrule.graph.dims import Dim, Shape, Sizes
from ferrule.graph.types import UNKNOWN, Array, DType, TensorType, Type


class ActiveBuilder(Protocol):
    """What arithmetic on values, and a checker, ask of the `Builder` that they run in."""

    def emit(self, op: str, /, *inputs: Any) -> list[Value]: ...

    def read_size(self, value: Value, shape: Sequence[int]) -> Value: ...


active_builder: ContextVar[ActiveBuilder] = ContextVar("active_builder")

# These give values to their `symbols`, and start an `epoch`. Later nodes rely on that without reading their results,
# so no pass removes or moves them.
READ_SIZE = "ferrule.ReadSize"  # From the elements of its operand.
READ_SHAPE = "ferrule.ReadShape"  # From some `axes` of its operand, which it hands on under those names.
SIZE_READERS = frozenset({READ_SIZE, READ_SHAPE})
# Control flow whose bodies are typed. `regions.py` describes them.
TYPED_IF = "ferrule.If"
TYPED_WHILE = "ferrule.While"


class NotATensor(InvalidGraph):
    """A sequence, map or optional stood where a tensor was needed."""


def _arithmetic(op: str, *, swap: bool = False) -> Callable[[Value, Value | float | Dim], Value]:
    def apply(value: Value, other: Value | float | Dim) -> Value:
        return active_builder.get().emit(op, *((other, value) if swap else (value, other)))[0]

    return apply


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A graph input, a node's result, a constant, or a *symbolic constant*: integers that follow from sizes."""

    name: str = ""
    type: Type = UNKNOWN
    producer: Node | None = None
    constant: Constant | None = None
    symbolic: Array | None = None  # An object array of `Dim`s.
    users: dict[Node, None] = field(default_factory=dict)  # An ordered set.
    is_output: bool = False
    # While a graph is typed: the symbolic constant that stands for this value, once a `READ_SIZE` has read it.
    as_sizes: Value | None = field(default=None, init=False)

    @staticmethod
    def of(constant: Constant, name: str = "") -> Value:
        return Value(name, constant.type, constant=constant)

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise NotATensor(f"'{self.name}' is {self.type}, where a tensor is needed")
        return self.type

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def size(self) -> Dim:
        return self.tensor.size

    @property
    def is_known(self) -> bool:
        """Whether `read` works: no node has to run for this value."""
        return self.constant is not None or self.symbolic is not None

    def read(self, sizes: Sizes) -> Array:
        if self.constant is not None:
            return self.constant.read()
        assert self.symbolic is not None
        numbers = np.array(dims.evaluate_shape(self.symbolic.flat, sizes), object)
        # Integer tensors wrap around, and Python's integers do not.
        return np.array([n % 2**64 for n in numbers], np.uint64).astype(self.dtype.numpy).reshape(self.symbolic.shape)

    def scalar(self) -> Any:
        """The one number in a constant of any rank whose elements are all equal; otherwise None."""
        if self.constant is None or not 0 < self.constant.size <= SMALL:
            return None
        flat = self.constant.read().reshape(-1)
        return flat[0].item() if flat.dtype != object and (flat.size == 1 or (flat == flat[0]).all()) else None

    def made_by(self, *ops: str) -> Node | None:
        """The producer, if it is one of `ops`."""
        return self.producer if self.producer is not None and self.producer.op in ops else None

    @property
    def only_user(self) -> Node | None:
        """The one node that reads this value, if neither another node nor the caller does."""
        return next(iter(self.users)) if len(self.users) == 1 and not self.is_output else None

    def __repr__(self) -> str:
        return f"%{self.name}: {self.type}"

    def __neg__(self) -> Value:
        return active_builder.get().emit("Neg", self)[0]

    __add__, __radd__ = _arithmetic("Add"), _arithmetic("Add", swap=True)
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", swap=True)
    __mul__, __rmul__ = _arithmetic("Mul"), _arithmetic("Mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", swap=True)
    __matmul__ = _arithmetic("MatMul")


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of an operator.

    `op` is ONNX's name, behind its domain unless that is the default one: "Add", "com.microsoft.Attention".
    An input that is left out is None. In a typed graph `attributes` is complete, with defaults filled in.
    """

    op: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    origins: tuple[str, ...] = ()  # The user's nodes whose work this one does.
    metadata: dict[str, str] | None = None  # The file's notes on the node, such as the exporter's stack trace.

    def __post_init__(self) -> None:
        for value in self.operands:
            value.users[self] = None
        for value in self.outputs:
            value.producer = self

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def is_needed(self) -> bool:
        return self.op in SIZE_READERS or any(value.users or value.is_output for value in self.outputs)

    @property
    def regions(self) -> list[Any]:
        """The typed bodies, each a `Graph`."""
        return self.attributes["regions"] if self.op in (TYPED_IF, TYPED_WHILE) else []

    def detach(self) -> None:
        for value in self.operands:
            value.users.pop(self, None)

    def __repr__(self) -> str:
        return f"node '{self.name}' ({self.op})"


class Copies(dict[Value, Value]):
    """Maps values to their copies in another graph, and makes each on first use."""

    def __missing__(self, value: Value) -> Value:
        copy = self[value] = Value(value.name, value.type, constant=value.constant, symbolic=value.symbolic)
        return copy

    def node(self, node: Node) -> Node:
        inputs = [value and self[value] for value in node.inputs]
        outputs = [self[value] for value in node.outputs]
        return Node(node.op, inputs, outputs, node.attributes, node.name, node.origins, node.metadata)
