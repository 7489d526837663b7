"""An older opset keeps its own meaning and defaults."""

import numpy as np
import pytest

from ops.harness import Fixed, agrees, integers, normal

X = normal(2, 3, 4, 5)
CHANNELS = [Fixed(np.abs(normal(3, seed=i))) for i in range(4)]

CASES = [
    ("Softmax", 11, [X], {}),
    ("Softmax", 7, [X], {"axis": 2}),
    ("Softmax", 13, [X], {}),
    ("LogSoftmax", 12, [X], {"axis": -3}),
    ("Hardmax", 11, [X], {}),
    ("Clip", 7, [X], {"min": -0.5}),
    ("Clip", 11, [X, None, 0.5], {}),
    ("Pad", 7, [X], {"pads": [0, 0, 1, -1, 0, 0, 2, 3], "value": 1.5}),
    ("Pad", 10, [X], {"pads": [0, 0, 1, 2, 0, 0, 2, 3], "mode": "reflect"}),
    ("Slice", 9, [X], {"starts": [1, -3], "ends": [1000, -1], "axes": [1, 3]}),
    ("Slice", 9, [X], {"starts": [1], "ends": [2]}),
    ("Squeeze", 11, [X[:1, :, :1]], {"axes": [-2]}),
    ("Squeeze", 7, [X[:1, :, :1]], {}),
    ("Unsqueeze", 12, [X], {"axes": [-1, 0]}),
    ("Split", 11, [X], {"split": [1, 4], "axis": -1, "outputs": 2}),
    ("Split", 13, [X], {"axis": 2, "outputs": 2}),
    ("ReduceSum", 12, [X], {"axes": [1, -1], "keepdims": 0}),
    ("ReduceSum", 13, [X, Fixed([1])], {}),
    *((f"Reduce{kind}", 17, [np.abs(X)], {"axes": [0, 2]}) for kind in ("Mean", "Max", "Min", "Prod", "L1", "L2")),
    *((f"Reduce{kind}", 13, [np.abs(X)], {"axes": [-1]}) for kind in ("LogSum", "LogSumExp", "SumSquare")),
    ("TopK", 9, [X], {"k": 2, "axis": 1, "outputs": 2}),
    ("Dropout", 7, [X], {"ratio": 0.3}),
    ("BatchNormalization", 7, [X, *CHANNELS], {"spatial": 1}),
    ("BatchNormalization", 8, [X, *(Fixed(np.abs(normal(3, 4, 5, seed=i))) for i in range(4))], {"spatial": 0}),
    ("Upsample", 7, [X], {"scales": [1.0, 1.0, 1.5, 2.0]}),
    ("Upsample", 9, [X, Fixed([1, 1, 2.5, 2])], {"mode": "linear"}),
    ("Resize", 10, [X, Fixed([1, 1, 0.6, 1.7])], {}),
    ("Resize", 10, [X, Fixed([1, 1, 0.6, 1.7])], {"mode": "linear"}),
    ("Resize", 11, [X, Fixed(np.float32([])), Fixed(np.float32([])), [2, 3, 7, 3]], {"mode": "linear"}),
    (
        "Resize", 11, [X, Fixed(np.float32([])), Fixed([1, 1, 1.5, 0.5])],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"},
    ),
    ("Scatter", 9, [X[0, 0], [[1, 3, 0]], normal(1, 3)], {}),
    ("RoiAlign", 10, [X, [[0.5, 1.0, 3.0, 3.5]], [1]], {"output_height": 2, "output_width": 2}),
    ("GridSample", 16, [X, normal(2, 3, 3, 2)], {"mode": "bicubic"}),
    ("GridSample", 16, [X, normal(2, 3, 3, 2)], {}),
    ("DFT", 17, [X[..., :2]], {}),
    ("HammingWindow", 17, [10], {}),
    ("Gemm", 7, [X[0, 0], normal(3, 5), normal(3)], {"transB": 1, "beta": 0.5}),
    ("OneHot", 9, [integers(0, 4, 2, 3), Fixed(4), [0.5, 2.0]], {"axis": 1}),
    ("MaxPool", 8, [X], {"kernel_shape": [2, 2], "outputs": 2}),
    ("AveragePool", 7, [X], {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0]}),
]  # fmt: skip


@pytest.mark.parametrize("op, opset, inputs, attributes", CASES, ids=[f"{case[0]}-{case[1]}" for case in CASES])
def test_agrees_with_onnxruntime(op, opset, inputs, attributes):
    agrees(op, *inputs, opset=opset, **attributes)


def test_group_normalization_had_one_scale_for_each_group():
    x, scale = normal(2, 6, 5), normal(3)
    groups = x.reshape(2, 3, 10)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * scale[:, None] + 1
    agrees("GroupNormalization", x, scale, [1.0] * 3, num_groups=3, opset=18, expected=[y.reshape(x.shape)])
