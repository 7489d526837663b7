"""Plain data, sizes, nodes and listed dataclasses as JSON, with their arrays apart. Decoding can build nothing else.

Whatever JSON lacks is an object of one entry, `{kind: parts}`. Those of the `_SHARED` kinds are numbered as they end,
and a later use is `{"ref": number}`.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ferrule.graph import Array, Constant, DType, Expr, Node, Value, dims
from ferrule.graph.constraints import Condition, Guard
from ferrule.graph.types import MapType, OptionalType, SequenceType, TensorType, UnknownType
from ferrule.module.records import RECORDS, record

ALIGNMENT = 128
_SAMPLES = 251
_PIECE = 1 << 16


class Unstorable(Exception):
    """The plan holds something that cannot be kept, so the next process compiles it again."""


for _kind in (TensorType, UnknownType, SequenceType, MapType, OptionalType, Condition, Guard):
    record(_kind)

_PARTS: dict[type, tuple[str, Callable[[Any], Any]]] = {
    tuple: ("tuple", list),
    set: ("set", list),
    dict: ("dict", lambda x: [list(x), list(x.values())]),
    bytes: ("bytes", lambda x: [np.frombuffer(x, np.uint8)]),
    DType: ("dtype", lambda x: [int(x)]),
    dims.Symbol: ("symbol", lambda x: [x.name, x.lowest is None]),
    dims.Operation: ("call", lambda x: [x.function, x.left, x.right, x.lowest]),
    Expr: ("expr", lambda x: [[list(monomial), factor] for monomial, factor in x.terms]),
    Constant: ("constant", lambda x: [x.read()]),
    Value: ("value", lambda x: [x.name, x.type, x.constant, x.symbolic]),
    Node: ("node", lambda x: [x.op, x.inputs, x.outputs, x.attributes, x.name, x.origins]),
}
_BUILDERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "dict": lambda parts: dict(zip(*parts, strict=True)),
    "bytes": lambda parts: parts[0].tobytes(),
    "dtype": lambda parts: DType(parts[0]),
    "symbol": lambda parts: dims.as_atom(dims.symbol(parts[0], signed=parts[1])),
    "call": lambda parts: dims.as_atom(dims._call(*parts)),
    "expr": lambda parts: Expr(tuple([(tuple(monomial), factor) for monomial, factor in parts])),
    "constant": lambda parts: Constant.of(parts[0]),
    "value": lambda parts: Value(parts[0], parts[1], None, *parts[2:]),
    "node": lambda parts: Node(*parts),
    "number": lambda parts: parts[0][()],
    "objects": lambda parts: np.fromiter(parts[1], object, len(parts[1])).reshape(parts[0]),
}
_SHARED = frozenset({"symbol", "call", "expr", "constant", "value", "array", "objects"})
_AS_THEY_ARE = frozenset({type(None), bool, int, float, str})


class Encoder:
    """`arrays` are to lie at their offsets in `size` bytes, which `decode` then takes with the text."""

    def __init__(self) -> None:
        self.arrays: list[tuple[int, Array]] = []
        self.size = 0
        self._places: dict[tuple[int, bytes], list[tuple[int, Array]]] = {}  # By length and a sample.
        self._numbers: dict[Hashable, tuple[int, object]] = {}  # Holding each object keeps its id from reuse.

    def text(self, data: Any) -> str:
        return json.dumps(self._encode(data), separators=(",", ":"))

    def _encode(self, x: Any) -> Any:
        kind = type(x)
        if kind in _AS_THEY_ARE:
            return x
        if kind is list:
            return [item if type(item) in _AS_THEY_ARE else self._encode(item) for item in x]
        key = x if kind is Expr else (id(x),)
        if key in self._numbers:
            return {"ref": self._numbers[key][0]}
        name, parts = self._take_apart(x)
        encoded = {name: self._encode(parts)}
        if name in _SHARED:
            self._numbers[key] = len(self._numbers), x
        return encoded

    def _take_apart(self, x: Any) -> tuple[str, list[Any]]:
        kind = type(x)
        if kind in _PARTS:
            return _PARTS[kind][0], _PARTS[kind][1](x)
        if RECORDS.get(kind.__name__) is kind:
            return kind.__name__, [getattr(x, field.name) for field in dataclasses.fields(x) if field.init]
        if isinstance(x, np.generic):
            return "number", [np.asarray(x)]
        if kind is not np.ndarray or x.dtype.kind in "UST":
            raise Unstorable(f"it holds a {kind.__name__}")
        if x.dtype == object:
            return "objects", [list(x.shape), x.reshape(-1).tolist()]
        dtype = DType.from_numpy(x.dtype)
        return "array", [dtype, list(x.shape), self._place(np.require(x, dtype.numpy, "C"))]

    def _place(self, x: Array) -> int:
        """Equal arrays lie once: a variant that a restored session adds has packed the same weights again."""
        data = x.reshape(-1).view(np.uint8)
        alike = self._places.setdefault((data.size, data[:: data.size // _SAMPLES + 1].tobytes()), [])
        offset = next((offset for offset, other in alike if _are_equal(data, other)), None)
        if offset is None:
            offset = self.size
            alike.append((offset, data))
            self.arrays.append((offset, x))
            self.size += -(-x.nbytes // ALIGNMENT) * ALIGNMENT
        return offset


def _are_equal(a: Array, b: Array) -> bool:
    """A piece at a time, since comparing allocates as much again."""
    return all(np.array_equal(a[n : n + _PIECE], b[n : n + _PIECE]) for n in range(0, a.size, _PIECE))


def decode(text: str | bytes, memory: Array) -> Any:
    """Arrays are views of the bytes in `memory`."""
    shared: list[Any] = []
    builders = _BUILDERS | {"array": lambda parts: np.ndarray(parts[1], parts[0].numpy, memory, parts[2])}

    def build(entry: list[tuple[str, Any]]) -> Any:
        ((name, parts),) = entry
        if name == "ref":
            return shared[parts]
        x = builders[name](parts) if name in builders else RECORDS[name](*parts)
        if name in _SHARED:
            shared.append(x)
        return x

    return json.loads(text, object_pairs_hook=build)
