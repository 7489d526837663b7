"""The command, what it refuses, and `InferenceSession` on its result."""

import json
import pickle
import shutil
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
import small_models
from click.testing import CliRunner
from harness import call
from small_models import parse, tokens

import ferrule
from ferrule import errors
from ferrule.cli import main
from ferrule.graph import DType
from ferrule_standalone import compile_model


def compiled(model, folder, **settings):
    return ferrule.InferenceSession(compile_model(model, folder, cpus=["avx2"], **settings))


def assert_like_onnxruntime(session, model, feed):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for got, wanted in zip(session.run(None, feed), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)


def test_the_command_writes_a_folder_that_other_commands_run(encoder_file, tmp_path):
    np.savez(tmp_path / "feed.npz", **tokens(1, 3))
    out = str(tmp_path / "new/out")
    options = ["--out", out, "--name", "bert", "--dim", "batch=1", "--example", str(tmp_path / "feed.npz")]
    result = CliRunner().invoke(main, ["compile", str(encoder_file), *options])
    assert result.exit_code == 0 and "libbert.so" in result.output, result.output
    files = sorted(path.name for path in (tmp_path / "new/out").iterdir())
    assert files == ["bert.weights", "ferrule.h", "ferrule.json", "libbert.so"]
    assert "states: float[1, 7, 48]" in CliRunner().invoke(main, ["run", out, "--dim", "length=7"]).output
    assert "median" in CliRunner().invoke(main, ["bench", out, "--runs", "2"]).output


def test_the_core_alone_runs_a_folder(encoder):
    program = """if True:
        import sys, numpy as np
        sys.modules.update(dict.fromkeys(["llvmlite", "ferrule_ep_cpu", "ferrule_standalone", "onnx"]))
        import ferrule
        session = ferrule.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
        states, kept = session.run(None, {found.name: [[1, 0, 1]] for found in session.get_inputs()})
        print(states.shape, kept.tolist())"""
    assert call(sys.executable, "-c", program, encoder) == "(1, 3, 48) [[0, 0], [0, 2]]\n"


def test_a_session_describes_the_model_as_its_onnx_file_does(encoder, encoder_file):
    sessions = [ferrule.InferenceSession(source) for source in (encoder, encoder_file)]
    for method in ("get_inputs", "get_outputs", "get_modelmeta", "get_providers", "get_overridable_initializers"):
        assert getattr(sessions[0], method)() == getattr(sessions[1], method)()


def test_a_session_has_the_usual_calls(encoder):
    session = pickle.loads(pickle.dumps(ferrule.InferenceSession(encoder, providers=[("cpu", {"target": "avx2"})])))
    assert session.get_provider_options() == {"CPUExecutionProvider": {"target": "avx2"}}
    feed = tokens()
    assert_like_onnxruntime(session, small_models.encoder(), feed)
    states, kept = session.run(None, feed)
    assert [x.shape for x in session.run(["kept", "kept"], feed)] == [kept.shape] * 2
    binding = session.io_binding()
    for name, x in feed.items():
        binding.bind_cpu_input(name, x)
    target = np.zeros_like(states)
    binding.bind_output("states", "cpu", 0, np.float32, target.shape, target.ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(target, states)
    with pytest.raises(errors.InvalidArgument, match="no output named 'scores'"):
        session.run(["scores"], feed)
    with pytest.raises(errors.InvalidArgument, match=r"holds the index 9000 at \[0, 0\]"):
        session.run(None, feed | {"input_ids": np.full((2, 5), 9000)})
    with pytest.raises(errors.InvalidArgument, match="rank 17"):
        session.run(None, feed | {"input_ids": np.zeros([1] * 17, np.int64)})
    with pytest.raises(errors.NotImplemented, match="no graph to explain"):
        session.explain()
    del session
    assert kept.tolist() == np.array(np.nonzero(feed["attention_mask"])).tolist()


def test_a_session_says_which_settings_it_cannot_follow(encoder):
    with pytest.warns(errors.FallbackWarning, match="ignores 'CUDAExecutionProvider'"):
        session = ferrule.InferenceSession(encoder, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert "to profile them with" in CliRunner().invoke(main, ["profile", str(encoder)]).output


def test_a_folder_that_cannot_be_written_is_named(encoder_file):
    with pytest.raises(errors.Fail, match=r"cannot write the compiled model to '.*encoder\.onnx/out'"):
        compile_model(encoder_file, encoder_file / "out")


def test_another_thread_stops_a_run(mixed):
    session = ferrule.InferenceSession(mixed)
    options = ferrule.RunOptions()
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    with pytest.raises(errors.Fail, match="the run was stopped"):
        session.run(None, small_models.images(turns=2**60), options)
    assert session.run(None, small_models.images())[0].shape == (3, 40)


def test_a_folder_that_is_compiled_again_serves_old_and_new_sessions(tmp_path):
    sessions = [
        compiled(parse(f"g (float[n] x) => (float[n] y) {{ y = {op}(x, k) }}", k=np.float32([k])), tmp_path)
        for op, k in (("Mul", 2), ("Add", 2), ("Add", 7))
    ]
    assert [session.run(None, {"x": [5]})[0].item() for session in sessions] == [10, 7, 12]


def describe(folder, **changes):
    file = folder / "ferrule.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: describe(folder, format=2), "needs a later release"),
        (lambda folder: describe(folder, target="ios-arm64"), "holds code for ios-arm64"),
        (lambda folder: describe(folder, static=True), "holds a static archive"),
        (lambda folder: describe(folder, inputs=[{"name": "x"}]), "is damaged: it lacks 'type'"),
        (lambda folder: describe(folder, inputs=[{"name": [], "type": "float", "shape": None}]), "no tensor's name"),
        (lambda folder: describe(folder, inputs=[{"name": "x", "type": "float", "shape": [0.5]}]), "name and shape"),
        (lambda folder: (folder / "ferrule.json").write_text("{"), "is damaged"),
        (lambda folder: (folder / "libmodel.so").write_bytes(b"\x7fELF"), "is not the library"),
        (lambda folder: (folder / "libmodel.so").unlink(), "cannot read the library"),
        (lambda folder: (folder / "model.weights").write_bytes(b"FERRULEW"), "have 8 bytes"),
    ],
)
def test_a_damaged_folder_is_refused(encoder, tmp_path, damage, message):
    folder = shutil.copytree(encoder, tmp_path / "copy")
    damage(folder)
    with pytest.raises(errors.FerruleError, match=message):
        ferrule.InferenceSession(folder)


RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("g (float[3, 3] x) => (float y) { [det] y = Det(x) }", {}, r"Det on tensor\(float\): 'det'\nCut the model"),
        ("g (string[n] x) => (string[n] y) { y = Identity(x) }", {}, r"input 'x' is tensor\(string\)"),
        ("g (float[] x) => (float[] y) { y = Relu(x) }", {}, "without an example .* the rank of 'x'"),
        (
            "g (float[2, 1] x, int64[1] a) => (float[] y) { b = Abs(a) [late] y = Squeeze(x, b) }",
            {},
            "late.* depends on computed data",
        ),
        ("g (float[n] x, int64 a) => (float[n] y) { y = CumSum(x, a) }", {}, "without an example .* --example"),
        ("g (float[n, m] x, int64 a) => (float[n, m] y) { y = CumSum(x, a) }", {}, "without an example"),
        (RELU, {"sizes": {"m": 3}}, "no free dimension named 'm'"),
        (RELU, {"examples": [{"z": np.ones(1)}]}, "an example holds 'z'"),
        (RELU, {"examples": [{"x": np.ones(1)}]}, "an example's 'x' is float64"),
        (RELU, {"target": "sparc"}, "the target 'sparc' is unknown"),
        (RELU, {"cpus": ["neon"]}, "no instruction set 'neon'"),
        (RELU, {"name": "../x"}, "must be a letter"),
    ],
)
def test_what_cannot_be_compiled_is_named_and_leaves_nothing(tmp_path, text, settings, message):
    with pytest.raises(errors.FerruleError, match=message):
        compile_model(parse(text), tmp_path / "out", **settings)
    assert list(tmp_path.iterdir()) == []


def test_a_failure_keeps_the_earlier_build(tmp_path):
    compiled(parse(RELU), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(errors.NotImplemented):
        compile_model(parse("g (float[3, 3] x) => (float y) { y = Det(x) }"), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_names_stay_text_in_the_generated_c(tmp_path):
    name = '"};\n#error ??/ \\ %s %n \1A {} é'
    model = parse("g (int64[n] x) => (float[n] y) { y = Gather(table, x) }", table=np.float32([4, 5]))
    model.graph.input[0].name = model.graph.node[0].input[1] = model.graph.node[0].name = model.doc_string = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    messages = []
    for session in (compiled(model, tmp_path, ort_api=True), ferrule.InferenceSession(model)):
        assert session.run(None, {name: [1]})[0].tolist() == [5]
        with pytest.raises(errors.InvalidArgument) as raised:
            session.run(None, {name: [1, 2]})
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


def test_sizes_without_names_may_broadcast_and_branch(tmp_path, rng):
    model = parse(
        """g (float[?, 3] a, float[?, 3] b) => (float[] y) {
            sum = Add(a, b)
            count = Size(sum)
            is_long = Greater(count, six)
            y = If(is_long) <then_branch = t () => (float[] r) { r = Neg(sum) },
                             else_branch = e () => (float[] r) { r = ReduceSum<keepdims = 0>(sum) }>
        }""",
        six=6,
    )
    session = compiled(model, tmp_path)
    for rows in ((5, 5), (1, 4), (4, 1), (1, 1), (2, 2), (0, 0)):
        feed = {name: rng.normal(size=(n, 3)).astype(np.float32) for name, n in zip("ab", rows, strict=True)}
        assert_like_onnxruntime(session, model, feed)


def test_examples_give_ranks_and_axes(tmp_path, rng):
    model = parse("g (float[] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    examples = [{"x": np.ones((2, 3), np.float32), "axes": np.array([axis])} for axis in (0, 1)]
    session = compiled(model, tmp_path, examples=examples)
    x = rng.normal(size=(7, 9)).astype(np.float32)
    for axis in (0, 1):
        assert_like_onnxruntime(session, model, {"x": x, "axes": np.array([axis])})
    with pytest.raises(errors.InvalidArgument, match=r"no code for these inputs: 'x' \[63\], 'axes' \[1\]"):
        session.run(None, {"x": x.ravel(), "axes": [0]})


def test_outputs_that_are_inputs_constants_or_shapes(tmp_path):
    model = parse(
        "g (float[n] x) => (float[n] x, float[2] k, int64[1] s, float[n] y) { s = Shape(x) y = Identity(x) }",
        k=np.float32([1, 2]),
    )
    assert_like_onnxruntime(compiled(model, tmp_path), model, {"x": np.float32([3, 4, 5])})


@pytest.mark.parametrize("dtype", ["double", "int64"])
def test_products_that_a_session_leaves_to_numpy(tmp_path, rng, dtype):
    model = parse(
        f"""g ({dtype}[2, n, 5] a, {dtype}[5, m] b, {dtype}[5] v) => ({dtype}[] p, {dtype}[] q, {dtype}[] r) {{
            p = MatMul(a, b)
            q = MatMul(a, v)
            r = MatMul(v, b)
        }}"""
    )
    shapes = {"a": (2, 3, 5), "b": (5, 19), "v": (5,)}
    feed = {name: rng.normal(0, 9, shape).astype(dtype) for name, shape in shapes.items()}
    assert_like_onnxruntime(compiled(model, tmp_path), model, feed)


@pytest.mark.parametrize("name", ["float16", "float", "double"])
def test_inverse_angles(tmp_path, rng, name):
    model = parse(
        f"g ({name}[n] x) => ({name}[n] a, {name}[n] b, {name}[n] c) {{ a = Acos(x) b = Asin(x) c = Atan(x) }}"
    )
    edges = [0, 1, -1, 1e-30, 1 - 1e-7, 6e4, np.inf, -np.inf, np.nan]
    x = np.concatenate([edges, rng.uniform(-1, 1, 500), rng.normal(0, 9, 100)]).astype(DType[name.upper()].numpy)
    with np.errstate(invalid="ignore"):
        expected = [f(x.astype(np.float64)).astype(x.dtype) for f in (np.arccos, np.arcsin, np.arctan)]
    for got, wanted in zip(compiled(model, tmp_path).run(None, {"x": x}), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=4 * np.finfo(x.dtype).eps, strict=True)


def test_a_float_to_the_power_of_an_integer(tmp_path):
    model = parse("g (float[n] x, int64[n] k) => (float[n] y) { y = Pow(x, k) }")
    feed = {"x": np.float32([-2, 0, 1.5, -1]), "k": np.array([3, 0, -2, 2**24 + 1])}
    assert_like_onnxruntime(compiled(model, tmp_path), model, feed)


def test_integers_round_once_to_float16(tmp_path):
    x = np.array([0, -3, 2049, 2051, 65519, 65520, 2**24 + 1, -(2**62)])
    (y,) = compiled(parse("g (int64[n] x) => (float16[n] y) { y = Cast<to = 10>(x) }"), tmp_path).run(None, {"x": x})
    assert y.tolist() == [0, -3, 2048, 2052, 65504, np.inf, np.inf, -np.inf]


def test_random_numbers_differ_between_runs(tmp_path):
    session = compiled(parse("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }"), tmp_path)
    first, second = (session.run(None, {"x": np.zeros(4000, np.float32)})[0] for _ in range(2))
    assert abs(first.std() - 1) < 0.1 and abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_weights_in_external_files_are_taken_along(tmp_path):
    (tmp_path / "source").mkdir()
    onnx.save(small_models.encoder(), tmp_path / "source/model.onnx", save_as_external_data=True)
    folder = compile_model(tmp_path / "source/model.onnx", tmp_path / "out", cpus=["avx2"])
    shutil.rmtree(tmp_path / "source")
    moved = folder.rename(tmp_path / "moved")
    assert_like_onnxruntime(ferrule.InferenceSession(moved), small_models.encoder(), tokens())
