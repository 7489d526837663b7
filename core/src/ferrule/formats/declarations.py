"""The types that a file gives its inputs and outputs."""

from __future__ import annotations

from ferrule.errors import InvalidGraph
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.fields import (
    DimensionField,
    TensorShapeField,
    TypeField,
    TypeMapField,
    TypeOptionalField,
    TypeSequenceField,
    TypeTensorField,
    ValueInfoField,
)
from ferrule.formats.model import Declaration
from ferrule.formats.tensors import element_type
from ferrule.formats.wire import Message
from ferrule.graph import UNKNOWN, Dim, MapType, OptionalType, SequenceType, TensorType, Type, UnknownType, dims
from ferrule.graph.builder import MAX_RANK

MAX_TYPE_NESTING = 8


def read_declaration(info: Message) -> Declaration:
    name = info.text(ValueInfoField.NAME)
    message = info.message(ValueInfoField.TYPE)
    found = read_type(message, f"'{name}'")
    if TypeField.OPTIONAL_TYPE in message:
        message = message.message(TypeField.OPTIONAL_TYPE).message(TypeOptionalField.ELEM_TYPE)
    tensor = message.message(TypeField.TENSOR_TYPE)
    if TypeTensorField.SHAPE not in tensor:
        return Declaration(name, found, None)
    axes = tensor.message(TypeTensorField.SHAPE).messages(TensorShapeField.DIM)
    shape = tuple(map(_read_size, axes))
    if len(shape) > MAX_RANK:
        raise InvalidGraph(f"'{name}' has rank {len(shape)}; the limit is {MAX_RANK}")
    return with_shape(
        Declaration(name, found, None, tuple(axis.text(DimensionField.DENOTATION) for axis in axes)), shape
    )


def with_shape(declaration: Declaration, shape: tuple[int | str | None, ...]) -> Declaration:
    name = declaration.name
    found = declaration.type
    if isinstance(found, TensorType | UnknownType) and found.dtype is not None:
        found = TensorType(found.dtype, [_dim(size, f"{name}[{axis}]") for axis, size in enumerate(shape)])
    return Declaration(name, found, shape, declaration.denotations)


def read_type(message: Message, subject: str, depth: int = 0) -> Type:
    """A type without its shapes."""
    if depth > MAX_TYPE_NESTING:
        raise InvalidGraph(f"the type of {subject} nests more than {MAX_TYPE_NESTING} deep")
    if TypeField.SEQUENCE_TYPE in message:
        return SequenceType(
            read_type(message.message(TypeField.SEQUENCE_TYPE).message(TypeSequenceField.ELEM_TYPE), subject, depth + 1)
        )
    if TypeField.OPTIONAL_TYPE in message:
        return OptionalType(
            read_type(message.message(TypeField.OPTIONAL_TYPE).message(TypeOptionalField.ELEM_TYPE), subject, depth + 1)
        )
    if TypeField.MAP_TYPE in message:
        entry = message.message(TypeField.MAP_TYPE)
        return MapType(
            element_type(entry.integer(TypeMapField.KEY_TYPE), subject),
            read_type(entry.message(TypeMapField.VALUE_TYPE), subject, depth + 1),
        )
    if TypeField.OPAQUE_TYPE in message or TypeField.SPARSE_TENSOR_TYPE in message:
        raise Unsupported(f"{subject} has a sparse or opaque type. Export the model with a dense tensor there.")
    code = message.message(TypeField.TENSOR_TYPE).integer(TypeTensorField.ELEM_TYPE)
    return UnknownType(element_type(code, subject)) if code else UNKNOWN


def _read_size(dimension: Message) -> int | str | None:
    size = dimension.integer(DimensionField.DIM_VALUE, -1)
    return size if size >= 0 else dimension.text(DimensionField.DIM_PARAM) or None


def _dim(size: int | str | None, place: str) -> Dim:
    if isinstance(size, int):
        return size
    # "?" means unknown, and also starts the symbols that specialization invents.
    return dims.symbol(f".{place}" if size is None or size.startswith("?") else size)
