"""Reads elements of every type that kernels store, also those that they cannot compute with."""

from __future__ import annotations

from ferrule.graph import DType, Node, TensorType
from ferrule.lowering import STORED, Scalar, scalars

# The signed integer of each float's size, and the bits of its infinity.
_FLOAT_BITS = {
    DType.FLOAT16: (DType.INT16, 0x7C00),
    DType.BFLOAT16: (DType.INT16, 0x7F80),
    DType.FLOAT: (DType.INT32, 0x7F80 << 16),
    DType.DOUBLE: (DType.INT64, 0x7FF0 << 48),
}
_NIBBLES = {DType.INT4: DType.INT8, DType.UINT4: DType.UINT8}  # They lie in the low half of a byte.


def has_stored_operands(node: Node) -> bool:
    return all(isinstance(x.type, TensorType) and x.dtype in STORED for x in node.operands)


def _magnitude(x: Scalar) -> Scalar:
    """A float's bits without the sign."""
    return x.bitcast(_FLOAT_BITS[x.dtype][0]) & (2 ** (8 * x.dtype.itemsize - 1) - 1)


def is_nonzero(x: Scalar) -> Scalar:
    if x.dtype in _FLOAT_BITS:
        x = _magnitude(x)
    elif x.dtype in _NIBBLES:
        x = x.bitcast(DType.UINT8) << 4
    return x if x.dtype is DType.BOOL else ~x.equals(0)


def sort_key(x: Scalar) -> Scalar:
    """An int32 or int64 that sorts as `x` does. The two zeros are equal, and so are all NaNs, which come last."""
    key = DType.INT64 if x.dtype.itemsize == 8 else DType.INT32
    if x.dtype in _FLOAT_BITS:
        whole, infinity = _FLOAT_BITS[x.dtype]
        size = _magnitude(x)
        return scalars.select(size > infinity, infinity + 1, scalars.select(x.bitcast(whole) < 0, -size, size)).cast(
            key
        )
    if x.dtype in _NIBBLES:
        x = x.bitcast(_NIBBLES[x.dtype]) << 4
    if x.dtype in (DType.UINT32, DType.UINT64):
        return x.bitcast(key) ^ -(2 ** (8 * key.itemsize - 1))
    return x.cast(key)


def widened(x: Scalar) -> Scalar:
    """A 16-bit float as float32, without the instruction that some CPUs lack."""
    if x.dtype is DType.BFLOAT16:
        return (x.bitcast(DType.UINT16).cast(DType.UINT32) << 16).bitcast(DType.FLOAT)
    if x.dtype is not DType.FLOAT16:
        return x
    size = _magnitude(x).cast(DType.INT32)
    is_finite = size < _FLOAT_BITS[DType.FLOAT16][1]
    rebiased = (size << 13).bitcast(DType.FLOAT) * 2.0 ** (127 - 15)
    positive = scalars.select(is_finite, rebiased, ((size << 13) | _FLOAT_BITS[DType.FLOAT][1]).bitcast(DType.FLOAT))
    return scalars.select(x.bitcast(DType.INT16) < 0, -positive, positive)
