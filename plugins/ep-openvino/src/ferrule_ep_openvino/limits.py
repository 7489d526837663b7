"""The nodes that OpenVINO takes, but on which it gives wrong answers."""

import math

import numpy as np

from ferrule.graph import Array, DType, Node

# It computes double in float32 and wide integers in int32. Only int64 is too common to refuse.
_TYPES = {DType.FLOAT, DType.FLOAT16, DType.BOOL, DType.INT8, DType.UINT8, DType.INT32, DType.INT64}
_INT32 = np.iinfo(np.int32)
_ONLY_VALUES: dict[str, dict[str, object]] = {
    "Resize": {"antialias": 0, "exclude_outside": 0, "keep_aspect_ratio_policy": "stretch"},
    "RoiAlign": {"mode": "avg"},
}


def fits_32_bits(x: Array) -> bool:
    return not x.size or (x.min() >= _INT32.min and x.max() <= _INT32.max)


def refusal(node: Node) -> str | None:
    if unknown := {value.dtype for value in (*node.operands, *node.outputs)} - _TYPES:
        return f"OpenVINO does not compute in {min(unknown)}"
    # The end of a slice is often the largest integer.
    data = node.operands[:1] if node.op == "Slice" else node.operands
    if any(x.dtype is DType.INT64 and x.constant is not None and not fits_32_bits(x.constant.read()) for x in data):
        return "OpenVINO computes integers in 32 bits"
    if node.op == "Equal" and any(x.scalar() in (math.inf, -math.inf) for x in node.operands):
        return "OpenVINO's maxima and minima turn an infinity into the largest finite number"
    for name, right in _ONLY_VALUES.get(node.op, {}).items():
        if node.attributes[name] != right:
            return f"OpenVINO ignores or misreads its {name}"
    if node.op == "Pad" and (node.operands[1].constant is None or (node.operands[1].read({}) < 0).any()):
        return "OpenVINO writes out of bounds if a pad is negative"
    if node.op == "LSTM" and node.input(7) is not None:
        return "OpenVINO ignores peepholes"
    if node.op in ("AveragePool", "MaxPool") and node.attributes["ceil_mode"]:
        windows = zip(node.attributes["strides"] or (), node.attributes["kernel_shape"], strict=False)
        is_padded = any(node.attributes["pads"] or ()) or node.attributes.get("count_include_pad")
        if is_padded or any(stride > size for stride, size in windows):
            return "OpenVINO places the last window of ceil_mode in another way"
    return None
