"""Makes a `Call`, and holds its results against their types before anything reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.errors import EPFail, FerruleError
from ferrule.graph import Evaluator, Node, Sizes, TensorType, Value, dims
from ferrule.graph.constraints import WrongGuess
from ferrule.graph.dims import Symbol
from ferrule.graph.types import MapType, SequenceType, Type
from ferrule.module.contract import Callee, Run
from ferrule.module.statements import Call
from ferrule.providers import Buffer

_USABLE = 0x101  # NumPy's flags for C-contiguous and aligned.

# A result's shape, with the symbol in the place of each size that the call defines. None for what is no tensor.
Expected = list[tuple[int | Symbol, ...] | None]


class NodeCallee(Callee):
    """One node's kernel."""

    def __init__(self, node: Node, evaluator: Evaluator, *, is_foreign: bool = False) -> None:
        inputs = [value and Value(value.name, value.type) for value in node.inputs]
        outputs = [Value(value.name, value.type) for value in node.outputs]
        # A copy that keeps no graph and no weight alive.
        self.node = Node(node.op, inputs, outputs, node.attributes, node.name, node.origins)
        kernel = evaluator(self.node)
        assert kernel is not None, f"{node} has no kernel"
        self.subject = f"the kernel of {node}"
        self.keeps_inputs = is_foreign or not all(isinstance(value.type, TensorType) for value in node.outputs)
        self.is_foreign = is_foreign
        self.kind = "python" if is_foreign else "numpy"
        self._kernel = kernel
        self._has_gaps = None in node.inputs

    def __call__(self, inputs: list[Any], sizes: Sizes, run: Run | None, targets: list[Any] | None) -> Sequence[Any]:
        if self._has_gaps:
            given = iter(inputs)
            inputs = [value and next(given) for value in self.node.inputs]
        return self._kernel(inputs)


def expected_shapes(call: Call, sizes: Sizes) -> Expected:
    def size(dim: dims.Dim) -> int | Symbol:
        symbol = dims.as_symbol(dim)
        return symbol if symbol is not None and symbol in call.defines else dims.evaluate(dim, sizes)

    types = (result.type for result in call.results)
    return [tuple(map(size, found.shape)) if isinstance(found, TensorType) else None for found in types]


def make_call(
    call: Call,
    callee: Callee,
    inputs: list[Any],
    sizes: Sizes,
    expected: Expected,
    run: Run | None,
    targets: list[Any] | None = None,
) -> tuple[list[Any], dict[Symbol, int]]:
    """The results, as C-contiguous and aligned as kernels need them, and the sizes that they define."""
    try:
        returned = callee(inputs, sizes, run, targets)
    except (FerruleError, MemoryError, WrongGuess, Warning):
        raise
    except Exception as error:
        raise EPFail(f"{callee.subject} failed: {error!r}") from error
    if not isinstance(returned, list | tuple) or len(returned) != len(call.results):
        found = f"{len(returned)} results" if isinstance(returned, list | tuple) else f"a {type(returned).__name__}"
        raise _fault(callee, f"returned {found}, where a list of {len(call.results)} is right")
    defined: dict[Symbol, int] = {}
    results = list(returned)
    for position, (operand, shape) in enumerate(zip(call.results, expected, strict=True)):
        if shape is None:
            _check_container(callee, position, results[position], operand.type)
        else:
            assert isinstance(operand.type, TensorType)
            results[position] = _checked(callee, position, results[position], operand.type, shape, defined)
    return results, defined


def _checked(
    callee: Callee,
    position: int,
    x: Any,
    found: TensorType,
    shape: tuple[int | Symbol, ...],
    defined: dict[Symbol, int],
) -> Any:
    if isinstance(x, np.ndarray | np.generic) and callee.device is None:
        if type(x) is not np.ndarray or x.flags.num & _USABLE != _USABLE:
            x = np.array(x, order="C")
    elif not isinstance(x, Buffer) or x.device != callee.device:
        place = f"a buffer on {x.device}" if isinstance(x, Buffer) else f"a {type(x).__name__}"
        right = "a NumPy array" if callee.device is None else f"a buffer on {callee.device}"
        raise _fault(callee, f"returned {place} as result {position}, where {right} is right")
    if x.shape != shape and len(x.shape) == len(shape):
        pairs = zip(shape, x.shape, strict=True)
        shape = tuple(size if isinstance(size, int) else defined.setdefault(size, actual) for size, actual in pairs)
    if x.dtype != found.dtype.numpy or x.shape != shape:
        right = f"{found.dtype.numpy}{list(shape)}"
        raise _fault(callee, f"returned {x.dtype}{list(x.shape)} as result {position}, where {right} is right")
    return x


def _check_container(callee: Callee, position: int, x: Any, found: Type) -> None:
    if isinstance(found, SequenceType | MapType) and not isinstance(x, list | dict):
        raise _fault(callee, f"returned a {type(x).__name__} as result {position}, where {found} is right")


def _fault(callee: Callee, problem: str) -> EPFail:
    return EPFail(f"{callee.subject} {problem}. Report this to its author, or use another provider.")
