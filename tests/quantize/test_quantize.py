"""The quantizer. onnxruntime runs each result too."""

import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import ferrule
import manual
from core.support import python
from ferrule.cli import main
from ferrule.errors import InvalidArgument
from ferrule_quantize import editor, quantize, rounding
from ferrule_quantize.source import Weight
from native import floats, model

TEXT = """(int64[b, s] ids) => (float[b, s, 80] y) {
    [embed] e = Gather(table, ids) [up] h = MatMul(e, w) r = Relu(h) rows = Flatten<axis=2>(r)
    [down] d = Gemm<transB=1, alpha=0.5, beta=2.0>(rows, v, bias) shape = Shape(e) back = Reshape(d, shape)
    same = Identity(table) tied = Transpose(same) [head] y = MatMul(back, tied) }"""
IMAGE = """(float[b, 3, 8, 8] x) => (float[b, 40] y) {
    [stem] a = Conv<pads=[1, 1, 1, 1]>(x, first, shift) r = Relu(a) [block] c = Conv<pads=[1, 1, 1, 1]>(r, second)
    s = Add(c, r) p = GlobalAveragePool(s) f = Flatten(p) [classes] y = Gemm<transB=1>(f, last, offset) }"""
BRANCHES = """(float[b, 48] x, bool c) => (float[b, 48] y) { y = If(c) <
    then_branch = yes () => (float[b, 48] p) { [inner] p = MatMul(x, w) },
    else_branch = no () => (float[b, 48] q) { t = Transpose(w) [other] q = MatMul(x, t) }> }"""
BOUNDS = {"int8": 0.03, "int4": 0.2, "float16": 2e-3}


def save(folder, text, opset=17, **weights):
    (folder / "model.onnx").write_bytes(model(text, opset, **weights))
    return folder / "model.onnx"


@pytest.fixture
def text(tmp_path, rng):
    weights = {
        "table": floats(rng, 80, 48),
        "w": floats(rng, 48, 70),
        "v": floats(rng, 48, 70),
        "bias": floats(rng, 48),
    }
    return save(tmp_path, TEXT, **weights), {"ids": rng.integers(0, 80, (6, 5))}


@pytest.fixture
def image(tmp_path, rng):
    shapes = {"first": (32, 3, 3, 3), "shift": (32,), "second": (32, 32, 3, 3), "last": (40, 32), "offset": (40,)}
    return save(tmp_path, IMAGE, **{name: floats(rng, *shape) / 9 for name, shape in shapes.items()}), {
        "x": floats(rng, 16, 3, 8, 8)
    }


def errors(source, result, feed):
    """In Ferrule and in onnxruntime, whose products of 8-bit weights may overflow on x86 without VNNI."""
    onnx.checker.check_model(result)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    (right,) = onnxruntime.InferenceSession(source, options).run(None, feed)
    found = [
        runtime.run(None, feed)[0]
        for runtime in (ferrule.InferenceSession(result), onnxruntime.InferenceSession(result, options))
    ]
    return [np.linalg.norm(y - right) / np.linalg.norm(right) for y in found]


def operators(path):
    return {node.name: node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(
    ("weights", "share", "product"),
    [("int8", 0.5, "MatMulInteger"), ("int4", 0.4, "MatMulNBits"), ("float16", 0.55, "MatMul")],
)
def test_each_format_is_smaller_and_near_in_both_runtimes(text, tmp_path, weights, share, product):
    source, feed = text
    report = quantize(source, tmp_path / "out.onnx", weights=weights, samples=feed, reduce_range=True)
    ours, theirs = errors(source, tmp_path / "out.onnx", feed)
    assert 0 < ours < BOUNDS[weights] and theirs < BOUNDS[weights] and report.error == pytest.approx(ours, rel=0.2)
    assert report.bytes == (tmp_path / "out.onnx").stat().st_size < share * report.source_bytes
    assert report.quantized == ("embed", "up", "down", "head") and operators(tmp_path / "out.onnx")["head"] == product


def test_static_int8_runs_as_integer_convolutions_in_onnxruntime(image, tmp_path):
    source, feed = image
    np.save(tmp_path / "images.npy", feed["x"].astype(np.float64))
    quantize(source, tmp_path / "out.onnx", calibration=tmp_path / "images.npy", reduce_range=True)
    assert max(errors(source, tmp_path / "out.onnx", feed)) < 0.03
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "out.onnx", options)
    assert list(operators(tmp_path / "fused.onnx").values()).count("QLinearConv") == 2


@pytest.mark.parametrize("weights", BOUNDS)
def test_convolutions_old_opsets_and_bodies(image, tmp_path, weights, rng):
    proto = onnx.load(image[0])
    proto.opset_import[0].version = 11
    onnx.save(proto, image[0])
    quantize(image[0], tmp_path / "out.onnx", weights=weights, reduce_range=True)
    assert 0 < max(errors(image[0], tmp_path / "out.onnx", image[1])) < BOUNDS[weights]
    source = save(tmp_path, BRANCHES, w=floats(rng, 48, 48))
    assert quantize(source, tmp_path / "out.onnx", weights=weights, reduce_range=True).quantized == ("inner", "other")
    for taken in (True, False):
        assert (
            0
            < max(errors(source, tmp_path / "out.onnx", {"x": floats(rng, 3, 48), "c": np.array(taken)}))
            < BOUNDS[weights]
        )


def test_the_most_sensitive_layer_stays_in_float(tmp_path, rng):
    """One input of `spiky` is large and has no weight, so rounding its inputs to bytes loses all the others."""
    text = """(float[b, 48] x) => (float[b, 48] y) {
        [before] a = MatMul(x, w) s = Add(a, spike) [spiky] c = MatMul(s, blind) [after] y = MatMul(c, w) }"""
    is_first = np.arange(48) == 0
    source = save(
        tmp_path,
        text,
        w=floats(rng, 48, 48),
        spike=np.float32(1e4 * is_first),
        blind=floats(rng, 48, 48) * ~is_first[:, None],
    )
    feed = {"x": floats(rng, 8, 48)}
    assert quantize(source, tmp_path / "out.onnx", samples=feed).error > 0.5
    report = quantize(source, tmp_path / "out.onnx", samples=feed, max_error=0.05)
    assert report.kept == ("spiky",) and errors(source, tmp_path / "out.onnx", feed)[0] < 0.05
    assert quantize(source, tmp_path / "out.onnx", samples=feed, max_error=0).error == 0
    assert quantize(source, tmp_path / "out.onnx", keep=["spi*"]).kept == ("spiky",)


def test_four_bits_beat_plain_rounding_and_follow_the_activations(rng):
    w = floats(rng, 256, 64)
    weight = Weight("w", ferrule.graph.Constant.of(w))

    def difference(importance):
        packed, scales = rounding.int4(weight, importance)
        codes = np.stack([packed & 15, packed >> 4], axis=3).reshape(64, 8, 32) - 8.0
        return (codes * scales[..., None]).reshape(64, 256).T - w

    blocks = w.T.reshape(64, 8, 32)
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2) / -8
    assert np.linalg.norm(difference(None)) < 0.97 * np.linalg.norm(
        np.clip(np.rint(blocks / step), -8, 7) * step - blocks
    )
    loud = np.arange(256) % 32 == 0
    assert np.linalg.norm(difference(loud * 1e4)[loud]) < 0.7 * np.linalg.norm(difference(None)[loud])


def test_a_model_with_external_data_is_held_one_tensor_at_a_time(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(editor, "MOST_EMBEDDED_BYTES", 1 << 20)
    weights = {f"w{n}": floats(rng, 512, 512) / 23 for n in range(40)}
    text = (
        "(float[b, 512] x0) => (float[b, 512] x40) {"
        + " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(40))
        + "}"
    )
    onnx.save(
        onnx.load(save(tmp_path, text, **weights)),
        tmp_path / "large.onnx",
        save_as_external_data=True,
        location="large.bin",
    )
    tracemalloc.start()
    report = quantize(tmp_path / "large.onnx", tmp_path / "out.onnx", reduce_range=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < report.source_bytes / 5 and (tmp_path / "out.onnx.data").stat().st_size > report.bytes * 0.9
    assert max(errors(tmp_path / "large.onnx", tmp_path / "out.onnx", {"x0": floats(rng, 2, 512)})) < 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.onnx", "part of the source"),
        ("absent/out.onnx", "a folder that exists"),
        ("out.onnx --max-error 0.1", "needs sample inputs"),
        ("out.onnx --keep nothing", "no node with a weight matches 'nothing'"),
        ("out.onnx --calibration wrong.npz", "lacks the input 'ids'. It has: a, b"),
        ("out.onnx --calibration empty", "there are no samples"),
        ("out.onnx --weights float16 --calibration wrong.npz", "needs no calibration"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(text, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    np.savez("wrong.npz", a=1, b=2)
    (tmp_path / "empty").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    result = CliRunner().invoke(main, ["quantize", "model.onnx", *arguments.split()])
    assert result.exit_code == 1 and message in result.stderr
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_sample_without_its_batch_axis_is_named_with_its_own_shape(tmp_path):
    source = save(tmp_path, "(float[b, 8, 40] x) => (y) { y = MatMul(x, w) }", w=np.ones((40, 40), np.float32))
    with pytest.raises(InvalidArgument, match=r"has the shape \[8, 40\]"):
        quantize(source, tmp_path / "out.onnx", samples={"x": np.ones((8, 40))})


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    source = save(tmp_path, "(float[b, 40] x) => (y) { y = MatMul(x, w) }", w=np.full((40, 40), np.inf, np.float32))
    with pytest.raises(InvalidArgument, match="the weight 'w' holds an infinity"):
        quantize(source, tmp_path / "out.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


SCRIPT = """
import numpy as np
from {} import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

class Reader(CalibrationDataReader):
    rows = iter(np.load("feed.npz")["x"])
    def get_next(self):
        return next(({{"x": x[None]}} for x in self.rows), None)

quantize_dynamic("model.onnx", "dynamic.onnx", weight_type=QuantType.QUInt8, nodes_to_exclude=["stem"])
quantize_static("model.onnx", "static.onnx", Reader(), per_channel=True)
"""


@pytest.mark.parametrize("module", ["onnxruntime.quantization", "ferrule_quantize.stand_in"])
def test_onnxruntimes_functions_work_under_exec(image, tmp_path, module):
    source, feed = image
    np.savez(tmp_path / "feed.npz", **feed)
    check = "import onnxruntime, sys; assert onnxruntime.__ferrule__; print('done')"
    assert "done" in python("-m", "ferrule", "exec", "-c", SCRIPT.format(module) + check, cwd=tmp_path)
    assert operators(tmp_path / "dynamic.onnx")["stem"] == "Conv"
    assert all(0 < errors(source, tmp_path / name, feed)[0] < 0.05 for name in ("dynamic.onnx", "static.onnx"))


def test_compare_says_how_far_two_models_differ(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("feed.npz", **text[1])
    report = quantize("model.onnx", "out.onnx", samples="feed.npz", keep=["embed"])
    result = CliRunner().invoke(main, ["compare", "model.onnx", "out.onnx", "-i", "feed.npz"])
    assert result.exit_code == 1 and "they first part at node 'up'" in result.stdout
    assert float(result.stdout.split("relative error ")[1].split()[0]) == pytest.approx(report.error, rel=0.2)


@pytest.mark.parametrize("page", manual.pages(HOME := "quantize/test_quantize.py"))
def test_a_reader_can_follow(page, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("feed.npz", **text[1])
    names = {}
    manual.follow(page, HOME, names)
    assert "4 of 4 layers in int8" in names["printed"][0] and names["report"].speedup > 0
