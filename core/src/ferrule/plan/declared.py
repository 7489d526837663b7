"""What compiling adds to the declaration of an output."""

from __future__ import annotations

from ferrule.formats.model import Declaration
from ferrule.graph import UNKNOWN, TensorType, Type


def refined(declared: Declaration, inferred: Type) -> Declaration:
    """Inference adds numbers, and the type and the shape where the file has none."""
    shape = declared.shape
    if isinstance(inferred, TensorType) and (shape is None or len(shape) == len(inferred.shape)):
        # The symbols that Ferrule invents start with "." or "?", and clients evaluate the names that they get.
        named = shape or [str(dim) if str(dim).isidentifier() else None for dim in inferred.shape]
        shape = tuple(dim if isinstance(dim, int) else size for size, dim in zip(named, inferred.shape, strict=True))
    return Declaration(declared.name, inferred if declared.type == UNKNOWN else declared.type, shape)
