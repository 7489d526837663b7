import numpy as np
import pytest

from ferrule_ep_cpu.compiler.generators import GENERATORS
from ferrule_ep_cpu.kernels.matmul import PanelProduct, generate_product
from native import Pair, each_target, floats, model

CASES = {
    "padded": (17, (19, 17, 3, 3), "pads=[1, 0, 2, 1]"),
    "few channels": (3, (8, 3, 5, 5), "pads=[2, 2, 2, 2], strides=[2, 3]"),
    "pointwise": (24, (65, 24, 1, 1), "strides=[2, 2]"),
    "dilated": (300, (5, 300, 2, 3), "dilations=[3, 2], pads=[2, 2, 2, 2]"),
    "same": (16, (16, 16, 4, 3), 'auto_pad="SAME_LOWER", strides=[2, 2]'),
    "grouped": (12, (6, 4, 3, 3), "group=3, pads=[1, 1, 1, 1]"),
    "depthwise": (37, (37, 1, 3, 3), "group=37, pads=[1, 1, 1, 1], strides=[2, 1]"),
    "large depthwise": (32, (32, 1, 7, 7), "group=32, pads=[3, 3, 3, 3]"),
    "multiplier": (5, (10, 1, 3, 3), "group=5, pads=[1, 1, 1, 1]"),
    "one output": (33, (1, 33, 3, 3), "pads=[1, 1, 1, 1]"),
    "1-D": (20, (7, 20, 9), "pads=[4, 4]"),
    "3-D": (4, (5, 4, 2, 3, 2), "pads=[1, 1, 0, 0, 1, 1]"),
}


def images(channels, rank):
    return f"float[n, {channels}, {', '.join('hwd'[:rank])}]"


@each_target
@pytest.mark.parametrize("case", CASES)
def test_convolution(target, case, rng):
    channels, shape, attributes = CASES[case]
    rank = len(shape) - 2
    text = f"({images(channels, rank)} x) => (y) {{ c = Conv<{attributes}>(x, w, b) y = Relu(c) }}"
    pair = Pair(model(text, w=floats(rng, *shape), b=floats(rng, shape[0])), target)
    for n, *sizes in [(1, 2, 2, 2), (0, 5, 5, 5), (2, 13, 17, 3)]:
        pair.check(x=floats(rng, n, channels, *sizes[:rank]))
    assert "Conv" in pair.kernels()
    assert "Relu" not in pair.kernels()


@pytest.mark.parametrize("case", CASES)
def test_weights_may_be_inputs(case, rng):
    channels, shape, attributes = CASES[case]
    text = f"({images(channels, len(shape) - 2)} x, float{list(shape)} w) => (y) {{ y = Conv<{attributes}>(x, w) }}"
    Pair(model(text)).check(x=floats(rng, 2, channels, *(7, 5, 3)[: len(shape) - 2]), w=floats(rng, *shape))


@each_target
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 2, 1, 0]])
@pytest.mark.parametrize(("outputs", "more_kernels"), [(17, 0), (33, 0), (112, 0), (130, 2)])
def test_winograd_at_every_edge(target, pads, outputs, more_kernels, rng):
    text = f"({images(35, 2)} x) => (y) {{ c = Conv<pads={pads}>(x, w, b) s = Add(c, b3) y = Relu(s) }}"
    data = model(text, w=floats(rng, outputs, 35, 3, 3), b=floats(rng, outputs), b3=floats(rng, outputs, 1, 1))
    pair, direct = Pair(data, target), Pair(data, target, winograd=False)
    for n, h, w in [(1, 2, 1), (0, 4, 4), (1, 8, 5), (2, 14, 19)]:
        x = floats(rng, n, 35, h, w)
        (rounded_otherwise,) = pair.check(x=x)
    assert not np.array_equal(rounded_otherwise, direct.check(x=x)[0])
    assert len(pair.kernels()) == len(direct.kernels()) + more_kernels


@each_target
@pytest.mark.parametrize("size", [(7, 7), (8, 6), (5, 12)])
def test_winograd_on_a_small_image(target, size, rng):
    text = f"(float[n, 35, {size[0]}, {size[1]}] x) => (y) {{ c = Conv<pads=[1, 1, 1, 1]>(x, w, b) y = Relu(c) }}"
    data = model(text, w=floats(rng, 33, 35, 3, 3), b=floats(rng, 33))
    pair = Pair(data, target)
    pair.check(x=floats(rng, 3, 35, *size))
    assert len(pair.kernels()) == len(Pair(data, target, winograd=False).kernels()) + 2


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((6, 5, 16), "strides=[8], pads=[4, 4]"),
        ((6, 5, 3, 2), "strides=[2, 3], output_padding=[1, 2]"),
        ((6, 2, 3, 3), "group=3, strides=[2, 2], pads=[1, 0, 1, 2], output_padding=[1, 1]"),
        ((6, 1, 3, 3), "group=6"),
    ],
)
def test_transposed_convolution(shape, attributes, rng):
    rank, groups = len(shape) - 2, int(attributes[6]) if "group" in attributes else 1
    text = f"({images(6, rank)} x) => (y) {{ y = ConvTranspose<{attributes}>(x, w, b) }}"
    pair = Pair(model(text, w=floats(rng, *shape), b=floats(rng, shape[1] * groups)))
    for sizes in [(1, 1), (7, 5)]:
        pair.check(x=floats(rng, 2, 6, *sizes[:rank]))
    assert "Conv" in pair.kernels()


@each_target
@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
@pytest.mark.parametrize("window", ["kernel_shape=[3, 2], pads=[1, 1, 1, 0]", "kernel_shape=[6, 6], pads=[2, 2, 3, 3]"])
def test_pooling(target, op, window, rng):
    pair = Pair(model(f"({images(9, 2)} x) => (y) {{ y = {op}{window}, strides=[2, 1], ceil_mode=1>(x) }}"), target)
    for h, w in [(1, 1), (8, 17), (5, 33)]:
        x = floats(rng, 2, 9, h, w) - 5  # A zero from the padding would win the maximum.
        x[0, 0, 0, 0] = np.nan
        pair.check(x=x)
    assert len(pair.kernels()) == (2 if "[6, 6]" in window else 1)  # A large window takes a pass an axis.


def test_layers_pass_data_on_without_a_copy(rng):
    text = """(float[1, 16, 9, 9] x) => (y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w) b = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a)
        c = Concat<axis=1>(a, b) d = Conv(c, v) y = GlobalAveragePool(d) }"""
    pair = Pair(model(text, w=floats(rng, 16, 16, 3, 3), v=floats(rng, 8, 32, 1, 1)))
    pair.check(x=floats(rng, 1, 16, 9, 9))
    assert pair.kernels() == ["Conv", "Conv", "MaxPool", "Conv", "ReduceSum"]  # The first reorders the input.


@each_target
@pytest.mark.parametrize(
    ("body", "kernel", "steps"),
    [
        ("n = InstanceNormalization(c, s, b) y = Relu(n)", "LayerNormalization", 3),
        ("n = Softmax(c) y = Relu(n)", "Softmax", 3),
        ("n = RMSNormalization(c, one) y = Relu(n)", "RMSNormalization", 2),
    ],
)
def test_rows_across_the_layout_get_a_step_for_each_statistic(target, body, kernel, steps, rng):
    text = f"({images(16, 1)} x) => (z) {{ c = Conv(x, w, b) {body} z = Conv(y, v) }}"
    weights = {"w": floats(rng, 19, 16, 1), "v": floats(rng, 5, 19, 1), "s": floats(rng, 19), "b": 30 * floats(rng, 19)}
    pair = Pair(model(text, one=np.float32(1), **weights), target)
    for n, length in [(1, 1), (0, 5), (2, 37), (1, 9001)]:
        pair.check(x=floats(rng, n, 16, length), tolerance=1e-4)
    assert pair.kernels().count(kernel) == steps


@each_target
@pytest.mark.parametrize("width", [4, 7, 10])
@pytest.mark.parametrize("attributes", ["pads=[1, 1, 1, 1]", "strides=[2, 2]", "dilations=[1, 2], pads=[0, 2, 0, 2]"])
def test_depthwise_of_a_fixed_width_with_a_residual(target, width, attributes, rng):
    text = f"""(float[n, 24, 5, {2 * width + 1}] x) => (y) {{
        c = Conv<group=24, {attributes}>(x, w) r = Conv<group=24, {attributes}>(x, v, b) y = Add(c, r) }}"""
    pair = Pair(model(text, w=floats(rng, 24, 1, 3, 3), v=floats(rng, 24, 1, 3, 3), b=floats(rng, 24)), target)
    pair.check(x=floats(rng, 2, 24, 5, 2 * width + 1))


@each_target
@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 2, 0, 1]])
@pytest.mark.parametrize(("kernel", "strides"), [((3, 3), [2, 2]), ((5, 4), [3, 2])])
def test_a_transposed_convolution_multiplies_no_spare_taps(target, kernel, strides, pads, rng):
    text = f"({images(5, 2)} x) => (y) {{ y = ConvTranspose<strides={strides}, pads={pads}>(x, w, b) }}"
    pair = Pair(model(text, w=floats(rng, 5, 17, *kernel), b=floats(rng, 17)), target)
    for size in [(1, 1), (6, 9)]:
        pair.check(x=floats(rng, 2, 5, *size))
    assert pair.kernels().count("Conv") >= strides[0] * strides[1]


GROUP_NORMS = {
    "operator": "y = GroupNormalization<num_groups=4>(c, scale, bias)",
    "from PyTorch": """rows = Reshape(c, split) n = InstanceNormalization(rows, group_scale, group_bias)
        shape = Shape(c) y = Reshape(n, shape)""",
}


@each_target
@pytest.mark.parametrize("form", GROUP_NORMS)
def test_group_normalization_stays_in_the_layout_of_the_convolution(target, form, rng):
    weights = {"scale": floats(rng, 24), "bias": floats(rng, 24)}
    weights |= {"group_scale": floats(rng, 4), "group_bias": floats(rng, 4), "split": np.array([0, 4, -1])}
    far_from_zero = np.full(24, 30, np.float32)  # E[x^2] - E[x]^2 would cancel.
    text = f"({images(16, 2)} x) => (y) {{ c = Conv(x, w, b) {GROUP_NORMS[form]} }}"
    pair = Pair(model(text, w=floats(rng, 24, 16, 1, 1), b=far_from_zero, **weights), target)
    for size in [(1, 1), (5, 19), (20, 3)]:
        pair.check(x=floats(rng, 2, 16, *size))
    assert "LayerNormalization" not in pair.kernels()


@each_target
def test_layers_that_differ_in_size_share_their_code(target, rng, monkeypatch):
    widths = [64, 128, 192, 256, 320]
    steps = " ".join(f"c{n} = Conv(r{n}, w{n}) r{n + 1} = Relu(c{n})" for n in range(4))
    weights = {f"w{n}": floats(rng, widths[n + 1], widths[n], 1, 1) for n in range(4)}
    generated = []

    def generate(k, kernel):
        generated.append(kernel)
        generate_product(k, kernel)

    monkeypatch.setitem(GENERATORS, PanelProduct, generate)
    pair = Pair(
        model(f"({images(64, 2)} r0) => (y) {{ {steps} y = ReduceMax(r4) }}", **weights), target, cache_dir="off"
    )
    pair.check(r0=floats(rng, 2, 64, 5, 7))
    assert len(generated) == 2  # The first layer reads a copy of the input, with other loops.
