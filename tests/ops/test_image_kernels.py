"""The CPU's rules for convolutions, pools and resampling, at sizes large enough to choose them."""

import numpy as np
import pytest

from native import each_target
from ops.harness import Fixed, assert_same, integers, normal, one_node, oracle, parse, session


def native_kernels(opened):
    found = opened._engine.main.program.variants[0].entry.kernels()
    assert {kernel.kind for kernel in found} == {"native"}
    return [kernel.op for kernel in found]


def check(op, *inputs, reference=oracle, target="", tolerance=2e-5, **attributes):
    """With fixed sizes and with free ones. Returns the kernels of the first."""
    kernels = []
    for dynamic in (False, True):
        model, feeds = one_node(op, *inputs, dynamic=dynamic, **attributes)
        opened = session(model, threads=2, target=target)
        assert_same(opened.run(None, feeds), reference(model).run(None, feeds), tolerance)
        kernels.append(native_kernels(opened))
    return kernels[0]


def in_numpy(model):
    """For NaN, which onnxruntime treats differently from one kernel to the next."""
    return session(model, "numpy", optimize=False)


def spoiled(x):
    x = x.copy()
    x.flat[::397], x.flat[5::401], x.flat[9::89] = np.nan, np.inf, -np.inf
    return x


POOLS = [
    ((2, 3, 20, 21), {"kernel_shape": [13, 13], "pads": [6] * 4}),
    ((1, 2, 30, 41), {"kernel_shape": [9, 7], "pads": [1, 2, 3, 0], "strides": [2, 1], "ceil_mode": 1}),
    ((1, 2, 30, 41), {"kernel_shape": [5, 6], "dilations": [2, 3], "pads": [1, 2, 3, 4]}),
    ((1, 2, 19, 23), {"kernel_shape": [8, 8], "auto_pad": "SAME_LOWER", "strides": [1, 2]}),
    ((1, 2, 9, 8, 17), {"kernel_shape": [5, 4, 5], "pads": [2, 1, 0, 1, 1, 2]}),
    ((1, 2, 9, 18), {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ((2, 2, 700), {"kernel_shape": [401], "pads": [200, 100]}),
    ((1, 2, 700), {"kernel_shape": [128], "strides": [3], "dilations": [2], "pads": [5, 0]}),
    ((1, 2, 90, 40), {"kernel_shape": [65, 33], "auto_pad": "SAME_UPPER"}),
    ((0, 2, 40, 40), {"kernel_shape": [31, 31]}),
]


@pytest.mark.parametrize(("shape", "attributes"), POOLS)
def test_large_pools(shape, attributes):
    x = normal(*shape)
    check("MaxPool", x - 9, **attributes)
    check("MaxPool", spoiled(x), reference=in_numpy, **attributes)
    check("MaxPool", integers(-128, 0, *shape, dtype=np.int8), **attributes)
    for count_include_pad in (0, 1):
        check("AveragePool", x, count_include_pad=count_include_pad, **attributes)


def test_a_large_window_takes_a_pass_for_each_axis():
    assert check("MaxPool", normal(1, 2, 20, 20), kernel_shape=[13, 13]) == ["MaxPool"] * 2


@pytest.mark.parametrize(("shape", "attributes"), [*POOLS[1:7], ((2, 3, 9, 70), {"kernel_shape": [2, 2]})])
def test_max_pool_gives_the_first_of_equal_maxima(shape, attributes):
    x = integers(-4, 0, *shape, dtype=np.float32)
    check("MaxPool", x, outputs=2, **attributes)
    check("MaxPool", spoiled(x), outputs=2, reference=in_numpy, **attributes)


@each_target
@pytest.mark.parametrize(
    ("shape", "weight", "attributes"),
    [
        ((2, 8, 9, 21), (8, 4, 3, 3), {"group": 2, "pads": [1, 0, 2, 1]}),
        ((1, 6, 11, 40), (6, 2, 2, 3), {"group": 3, "strides": [2, 1], "dilations": [2, 3]}),
        ((1, 3, 10, 19), (3, 1, 5, 5), {"group": 3, "auto_pad": "SAME_LOWER"}),
        ((1, 3, 8, 5), (9, 1, 3, 3), {"group": 3, "pads": [1] * 4}),
        ((2, 9, 4100), (9, 1, 31), {"group": 9, "pads": [30, 0]}),
        ((1, 4, 3, 6, 18), (2, 2, 2, 2, 2), {"group": 2, "pads": [1, 0, 1, 0, 1, 1]}),
        ((0, 4, 6, 18), (4, 1, 3, 3), {"group": 4, "pads": [1] * 4}),
    ],
)
def test_narrow_groups_keep_a_nan_to_themselves(target, shape, weight, attributes):
    x = normal(*shape)
    x.flat[7:8] = np.nan
    check("Conv", x, Fixed(normal(*weight)), Fixed(normal(weight[0])), target=target, **attributes)


@pytest.mark.parametrize("width", [3, 16])
@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 3], "auto_pad": "SAME_LOWER", "group": 2},
        {"strides": [2, 2], "output_shape": [10, 18]},
        {"strides": [3, 2], "output_shape": [16, 20], "output_padding": [1, 1]},
        {"strides": [1, 2], "dilations": [3, 1], "pads": [1, 0, 2, 1]},
        {"strides": [4, 4], "pads": [1, 1, 0, 0]},
    ],
)
def test_transposed_convolution(width, attributes):
    bias = Fixed(normal(width * attributes.get("group", 1)))
    check("ConvTranspose", normal(2, 4, 5, 9), Fixed(normal(4, width, 3, 3)), bias, **attributes)


@pytest.mark.parametrize(("group", "parts"), [(1, 1), (2, 1), (2, 3)])
@pytest.mark.parametrize("batch", [0, 1, 2])
def test_deformable_convolution(group, parts, batch):
    attributes = {"group": group, "offset_group": parts, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 2]}
    inputs = normal(batch, 18, 7, 9), Fixed(normal(4, 18 // group, 3, 2)), 3 * normal(batch, 12 * parts, 4, 9)
    check("DeformConv", *inputs, **attributes)
    check("DeformConv", *inputs, normal(4), normal(batch, 6 * parts, 4, 9), **attributes)


def test_deformable_convolution_reads_nothing_at_points_far_outside():
    offsets = np.resize(np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, -7]), (1, 2, 3, 3))
    model, feeds = one_node("DeformConv", np.full((1, 2, 3, 3), np.nan, np.float32), Fixed(normal(2, 2, 1, 1)), offsets)
    assert not session(model).run(None, feeds)[0].any()


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [[0, 3, 3, 0, 3, 3], [1, 0, 0, 0, 2, 17], [0, 0, 5, 0, 0, 0]])
def test_borders_that_repeat_the_input(mode, pads):
    check("Pad", normal(2, 5, 19), Fixed(pads), mode=mode)
    check("Pad", integers(0, 255, 2, 5, 40, dtype=np.uint8), Fixed(pads), mode=mode)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
def test_grid_sample_of_many_channels(mode, padding_mode):
    grid = normal(2, 9, 11, 2).clip(-1.2, 1.2) * (1 if padding_mode == "zeros" else 0.8)
    check("GridSample", normal(2, 19, 5, 7), grid, mode=mode, padding_mode=padding_mode)


@each_target
@pytest.mark.parametrize("times", [2, 3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, bool])
def test_a_short_innermost_axis_is_woven_from_rows(target, times, dtype):
    x = integers(0, 2 if dtype is bool else 99, times, 3, 37).astype(dtype)
    check("Transpose", x, perm=[1, 2, 0], target=target)
    check("Expand", x[..., None], Fixed([1, 1, 1, times]), target=target)


@pytest.mark.parametrize("dtype", [np.uint8, bool])
def test_bytes_are_transposed_in_blocks(dtype):
    check("Transpose", integers(0, 2 if dtype is bool else 255, 2, 139, 21).astype(dtype), perm=[0, 2, 1])


@each_target
def test_rows_of_every_length_end_in_the_right_place(target):
    model = parse("(float[n, m] x) => (float[n, k] y) <int64[4] p = {0, 1, 0, 2}> { y = Pad(x, p) }")
    opened = session(model, threads=2, target=target)
    for length in (*range(36), *range(8185, 8210)):
        x = normal(2, length)
        assert_same(opened.run(None, {"x": x}), [np.pad(x, [(0, 0), (1, 2)])])


@pytest.mark.parametrize(
    "name",
    ["HardSigmoid", "LeakyRelu", "ThresholdedRelu", "Elu", "Affine", "ScaledTanh", "Softsign", "Softplus"],
)
def test_every_recurrent_activation_is_native(name):
    weights = Fixed(normal(1, 19, 5) / 4), Fixed(normal(1, 19, 19) / 8)
    settings = {"activations": [name], "activation_alpha": [0.3], "activation_beta": [0.6]}
    check("RNN", normal(4, 2, 5), *weights, hidden_size=19, **settings)


@pytest.mark.parametrize(
    ("image", "block", "blocks", "attributes"),
    [
        ([5, 19], [3, 3], 5 * 19, {"pads": [1] * 4}),
        ([7, 9], [2, 3], 7 * 6, {"pads": [2, 0, 1, 1], "dilations": [3, 2]}),
        ([1, 2], [5, 5], 1 * 2, {"pads": [2] * 4}),
        ([2, 2], [5, 5], 2 * 2, {"pads": [2] * 4}),
        ([20], [4], 17, {}),
        ([6, 8], [2, 2], 3 * 4, {"strides": [2, 2]}),
    ],
)
def test_col2im(image, block, blocks, attributes):
    check("Col2Im", spoiled(normal(2, 3 * np.prod(block), blocks)), Fixed(image), Fixed(block), **attributes)
