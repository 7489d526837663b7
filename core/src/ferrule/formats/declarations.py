"""The types that a file gives its inputs and outputs."""

from __future__ import annotations

from ferrule.errors import InvalidGraph
from ferrule.errors import NotImplemented as Unsupported
from ferrule.formats.model import Declaration
from ferrule.formats.tensors import element_type
from ferrule.formats.wire import Message
from ferrule.graph import UNKNOWN, Dim, MapType, OptionalType, SequenceType, TensorType, Type, UnknownType, dims
from ferrule.graph.builder import MAX_RANK

MAX_TYPE_NESTING = 8

# The fields of TypeProto.
_TENSOR, _SEQUENCE, _MAP, _OPAQUE, _SPARSE, _OPTIONAL = 1, 4, 5, 7, 8, 9


def read_declaration(info: Message) -> Declaration:
    name, message = info.text(1), info.message(2)
    found = read_type(message, f"'{name}'")
    tensor = (message.message(_OPTIONAL).message(1) if _OPTIONAL in message else message).message(_TENSOR)
    if 2 not in tensor:
        return Declaration(name, found, None)
    axes = tensor.message(2).messages(1)
    shape = tuple(map(_read_size, axes))
    if len(shape) > MAX_RANK:
        raise InvalidGraph(f"'{name}' has rank {len(shape)}; the limit is {MAX_RANK}")
    return with_shape(Declaration(name, found, None, tuple(axis.text(3) for axis in axes)), shape)


def with_shape(declaration: Declaration, shape: tuple[int | str | None, ...]) -> Declaration:
    name, found = declaration.name, declaration.type
    if isinstance(found, TensorType | UnknownType) and found.dtype is not None:
        found = TensorType(found.dtype, [_dim(size, f"{name}[{axis}]") for axis, size in enumerate(shape)])
    return Declaration(name, found, shape, declaration.denotations)


def read_type(message: Message, subject: str, depth: int = 0) -> Type:
    """A type without its shapes."""
    if depth > MAX_TYPE_NESTING:
        raise InvalidGraph(f"the type of {subject} nests more than {MAX_TYPE_NESTING} deep")
    if _SEQUENCE in message:
        return SequenceType(read_type(message.message(_SEQUENCE).message(1), subject, depth + 1))
    if _OPTIONAL in message:
        return OptionalType(read_type(message.message(_OPTIONAL).message(1), subject, depth + 1))
    if _MAP in message:
        entry = message.message(_MAP)
        return MapType(element_type(entry.integer(1), subject), read_type(entry.message(2), subject, depth + 1))
    if _OPAQUE in message or _SPARSE in message:
        raise Unsupported(f"{subject} has a sparse or opaque type. Export the model with a dense tensor there.")
    code = message.message(_TENSOR).integer(1)
    return UnknownType(element_type(code, subject)) if code else UNKNOWN


def _read_size(dimension: Message) -> int | str | None:
    size = dimension.integer(1, -1)
    return size if size >= 0 else dimension.text(2) or None


def _dim(size: int | str | None, place: str) -> Dim:
    if isinstance(size, int):
        return size
    # "?" means unknown, and also starts the symbols that specialization invents.
    return dims.symbol(f".{place}" if size is None or size.startswith("?") else size)
