"""The nodes that OpenVINO takes, but on which it gives wrong answers."""

import numpy as np

from ferrule.graph import Array, DType, Node

# It computes double in float32 and wide integers in int32. Only int64 is too common to refuse.
_TYPES = {DType.FLOAT, DType.FLOAT16, DType.BOOL, DType.INT8, DType.UINT8, DType.INT32, DType.INT64}
_INT32 = np.iinfo(np.int32)


def fits_32_bits(x: Array) -> bool:
    return not x.size or (x.min() >= _INT32.min and x.max() <= _INT32.max)


def refusal(node: Node) -> str | None:
    if unknown := {value.dtype for value in (*node.operands, *node.outputs)} - _TYPES:
        return f"OpenVINO does not compute in {min(unknown)}"
    data = node.operands[:1] if node.op == "Slice" else node.operands  # The end of a slice is often the largest integer.
    if any(x.dtype is DType.INT64 and x.constant is not None and not fits_32_bits(x.constant.read()) for x in data):
        return "OpenVINO computes integers in 32 bits"
    return None
