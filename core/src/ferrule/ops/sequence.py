"""Sequences and optionals. The shape of a tensor taken out of one is known only at run time."""

from __future__ import annotations

from typing import Any

from ferrule.graph import (
    UNKNOWN,
    Builder,
    Checker,
    Dim,
    DType,
    Node,
    OptionalType,
    SequenceType,
    TensorType,
    Type,
    UnknownType,
    Value,
    le,
)
from ferrule.graph.rules import shortcut, type_rule
from ferrule.ops.common import INDICES, move_axis, reshape, section, with_size
from ferrule.ops.shape import sizes

# Past this many elements a sequence is not followed at compile time.
_LONGEST_FOLLOWED = 1024


def _loose(found: Type) -> Type:
    return UnknownType(found.dtype) if isinstance(found, TensorType) else found


def _element(check: Checker, sequence: Value, position: Value | None = None) -> Type:
    if not isinstance(sequence.type, SequenceType):
        check.fail(f"'{sequence.name}' is {sequence.type}, where a sequence is needed")
    if position is not None:
        check.dtype(position, among=INDICES)
        check.single(position)
    return _loose(sequence.type.element)


@type_rule("SequenceEmpty")
def empty_type(check: Checker, *, dtype: int = 1) -> Type:
    return SequenceType(UnknownType(check.element_type(dtype)))


@type_rule("SequenceConstruct")
def construct_type(check: Checker, first: Value, *others: Value) -> Type:
    return SequenceType(UnknownType(check.dtype(first, *others)))


@type_rule("SequenceInsert")
def insert_type(check: Checker, sequence: Value, x: Value, position: Value | None = None) -> Type:
    if _element(check, sequence, position) not in (UNKNOWN, UnknownType(x.dtype)):
        check.fail(f"'{x.name}' is {x.dtype}, and cannot join {sequence.type}")
    return SequenceType(UnknownType(x.dtype))


@type_rule("SequenceErase")
def erase_type(check: Checker, sequence: Value, position: Value | None = None) -> Type:
    return SequenceType(_element(check, sequence, position))


@type_rule("SequenceAt")
def at_type(check: Checker, sequence: Value, position: Value) -> Type:
    return _element(check, sequence, position)


@type_rule("SequenceLength")
def length_type(check: Checker, sequence: Value) -> Type:
    _element(check, sequence)
    return TensorType(DType.INT64, ())


@type_rule("ConcatFromSequence")
def concat_type(check: Checker, sequence: Value, *, axis: int, new_axis: int = 0) -> Type:
    return _element(check, sequence)


@type_rule("SplitToSequence")
def split_type(check: Checker, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Type:
    check.axis(axis, x.rank)
    if split is not None:
        check.dtype(split, among=INDICES)
        check.rank(split, 0, 1)
    return SequenceType(UnknownType(x.dtype))


def _listed(sequence: Value) -> list[Value] | None:
    """The elements, where the nodes that made the sequence name them."""
    appended: list[Value] = []
    while (node := sequence.made_by("SequenceInsert")) and len(node.inputs) == 2 and len(appended) < _LONGEST_FOLLOWED:
        sequence = node.operands[0]
        appended.append(node.operands[1])
    start = sequence.made_by("SequenceConstruct", "SequenceEmpty")
    return None if start is None else start.operands + appended[::-1]


def _piece(g: Builder, index: int, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Value | None:
    if split is not None and not split.is_known:
        return None
    size = x.shape[axis]
    lengths = (1,) if split is None else sizes(g.check, split)
    start: Dim
    if split is not None and split.rank == 1:
        if not -len(lengths) <= index < len(lengths):
            return None
        g.check.equal(sum(lengths), size, "the lengths {} do not add up to {}", lengths, size)
        start = sum(lengths[:index])
        length = lengths[index]
    else:
        start = index * lengths[0]
        length = lengths[0]
        if index < 0 or not g.check.assume(le(1, length)) or not g.check.assume(le(start + 1, size)):
            return None
        length = length if g.check.assume(le(start + length, size)) else size - start
    piece = section(g, x, axis, start, start + length)
    g.check.assume_equal(piece.shape[axis], length)
    return piece if keepdims or split is not None else g.Squeeze(piece, [axis])


@shortcut("SequenceAt")
def known_element(g: Builder, sequence: Value, position: Value) -> Value | None:
    """Exporters write `split` and `unbind` with sequences. Seeing through them keeps the shapes known."""
    if (index := position.scalar()) is None:
        return None
    if node := sequence.made_by("SplitToSequence"):
        return _piece(g, index, *node.operands, **node.attributes)
    items = _listed(sequence)
    return items[index] if items is not None and -len(items) <= index < len(items) else None


def _unbinding(sequence: Value) -> Node | None:
    """The node that made the sequence, if it is of a tensor's single slices."""
    split = sequence.made_by("SplitToSequence")
    return split if split is not None and len(split.operands) == 1 else None


@shortcut("SequenceLength")
def known_length(g: Builder, sequence: Value) -> Value | None:
    if (split := _unbinding(sequence)) is None:
        return None
    return g.constant(split.operands[0].shape[split.attributes["axis"]], DType.INT64)


@shortcut("SequenceErase")
def erase_before_splitting(g: Builder, sequence: Value, position: Value | None = None) -> Value | None:
    index = -1 if position is None else position.scalar()
    if index is None or (split := _unbinding(sequence)) is None:
        return None
    (x,) = split.operands
    axis = split.attributes["axis"]
    count = x.shape[axis]
    if not g.check.assume(le(max(index + 1, -index), count)):
        return None
    if index in (0, -1):
        rest = section(g, x, axis, index + 1, count + index)
    else:
        start = index if index > 0 else count + index
        rest = g.Concat(section(g, x, axis, 0, start), section(g, x, axis, start + 1, count), axis=axis)
    return g.SplitToSequence(rest, **split.attributes)


def _rejoined(g: Builder, split: Node, axis: int, new_axis: int) -> Value | None:
    """The slices of a tensor, joined along any axis, are that tensor's elements in another order."""
    (x,) = split.operands
    cut = split.attributes["axis"] % x.rank
    count = x.shape[cut]
    piece = with_size(x.shape, cut, 1) if split.attributes["keepdims"] else with_size(x.shape, cut)
    rank = len(piece) + bool(new_axis)
    if count == 0 or not -rank <= axis < rank:
        return None  # The run reports it, if the node is ever reached.
    g.check.require(le(1, count), "it cannot join its 0 tensors")
    stack = move_axis(g, reshape(g, move_axis(g, x, cut, 0), [count, *piece]), 0, axis % rank)
    return stack if new_axis else reshape(g, stack, with_size(piece, axis, count * piece[axis]))


@shortcut("ConcatFromSequence")
def known_concat(g: Builder, sequence: Value, *, axis: int, new_axis: int) -> Value | None:
    if split := _unbinding(sequence):
        return _rejoined(g, split, axis, new_axis)
    if not (items := _listed(sequence)):
        return None
    return g.Concat(*(g.Unsqueeze(x, [axis]) if new_axis else x for x in items), axis=axis)


@type_rule("Optional")
def optional_type(check: Checker, x: Value | None = None, *, type: Any = None) -> Type:
    return OptionalType(_loose(x.type if x is not None else type if isinstance(type, Type) else UNKNOWN))


@type_rule("OptionalHasElement")
def has_element_type(check: Checker, x: Value | None = None) -> Type:
    return TensorType(DType.BOOL, ())


@shortcut("OptionalHasElement")
def known_presence(g: Builder, x: Value | None = None) -> Value | None:
    return None if x is not None and isinstance(x.type, OptionalType) else g.constant(x is not None)


@type_rule("OptionalGetElement")
def get_element_type(check: Checker, x: Value) -> Type:
    return _loose(x.type.element) if isinstance(x.type, OptionalType) else x.type


@shortcut("OptionalGetElement")
def plain_element(g: Builder, x: Value) -> Value | None:
    return None if isinstance(x.type, OptionalType) else x
