"""Sequences, which are lists that no kernel changes, and optionals, which are None or their element."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.errors import Fail, InvalidArgument
from ferrule.graph import Array, Node
from ferrule_ep_cpu.numpy_ops.table import kernel


def _position(node: Node, items: list[Any], position: Array | None, *, spare: int = 0) -> int:
    index = len(items) - 1 + spare if position is None else position.item()
    if not -len(items) <= index < len(items) + spare:
        raise InvalidArgument(f"{node}: position {index} is outside a sequence of {len(items)} elements")
    return index + len(items) if index < 0 else index


def _own(x: Array) -> Array:
    """A sequence outlives the buffers that its elements came in."""
    return np.array(x, order="C")


@kernel("SequenceEmpty", "SequenceConstruct")
def construct(node: Node, *items: Array, **_: object) -> list[Array]:
    return [_own(x) for x in items]


@kernel("SequenceInsert")
def insert(node: Node, items: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    index = _position(node, items, position, spare=1)
    return [*items[:index], _own(x), *items[index:]]


@kernel("SequenceErase")
def erase(node: Node, items: list[Any], position: Array | None = None) -> list[Any]:
    index = _position(node, items, position)
    return items[:index] + items[index + 1 :]


@kernel("SequenceAt")
def at(node: Node, items: list[Any], position: Array) -> Any:
    return items[_position(node, items, position)]


@kernel("SequenceLength")
def length(node: Node, items: list[Any]) -> int:
    return len(items)


@kernel("ConcatFromSequence")
def concat(node: Node, items: list[Array], *, axis: int, new_axis: int) -> Array:
    try:
        return np.stack(items, axis) if new_axis else np.concatenate(items, axis)
    except ValueError as error:
        raise Fail(f"{node} cannot join its {len(items)} tensors along axis {axis}: {error}") from None


@kernel("SplitToSequence")
def split(node: Node, x: Array, lengths: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    size = x.shape[axis]
    if lengths is None:
        # One copy holds all the pieces, each in a part of its own.
        pieces = _own(np.moveaxis(x, axis, 0))
        pieces = np.expand_dims(pieces, axis % x.ndim + 1) if keepdims else pieces
        return list(pieces) if pieces.ndim > 1 else [pieces[i, ...] for i in range(size)]
    if lengths.ndim == 0 and lengths > 0:
        ends = np.arange(0, size, lengths.item()) + min(lengths.item(), size)
    elif lengths.ndim == 1 and (lengths >= 0).all() and sum(lengths.tolist()) == size:
        ends = np.cumsum(lengths)
    else:
        raise Fail(f"{node} cannot split an axis of size {size} into lengths of {lengths.tolist()}")
    return [_own(piece) for piece in np.split(x, ends, axis)[:-1]]


@kernel("Optional")
def optional(node: Node, x: Any = None, **_: object) -> Any:
    return _own(x) if isinstance(x, np.ndarray) else x


@kernel("OptionalHasElement")
def has_element(node: Node, x: Any = None) -> bool:
    return x is not None


@kernel("OptionalGetElement")
def get_element(node: Node, x: Any) -> Any:
    if x is None:
        raise InvalidArgument(f"{node} reads the optional '{node.operands[0].name}', which is empty")
    return x
