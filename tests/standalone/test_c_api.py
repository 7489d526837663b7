"""The library, from C."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import small_models
from harness import PROGRAMS, VALGRIND, Refused, Runner, build, call
from small_models import parse, tokens

import ferrule
from ferrule_standalone import compile_model

RELEASED = Path(__file__).parent / "fixtures/api-1"


def first_state(seed=0):
    """For the feed that programs/expect.h makes."""
    n = np.arange(64)[None]
    feed = {"input_ids": 37 * n + 64, "attention_mask": np.ones_like(n), "token_type_ids": n % 2}
    states, _ = onnxruntime.InferenceSession(small_models.encoder(seed).SerializeToString()).run(None, feed)
    return pytest.approx(states[0, 0, 0], abs=1e-5)


@pytest.fixture(scope="module")
def runner(encoder):
    return Runner(encoder)


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (3, 70), (0, 4), (2, 0)])
def test_free_sizes_stay_free(runner, encoder_file, shape):
    feed = tokens(*shape)
    feed["attention_mask"][:, 3::2] = 0
    expected = ferrule.InferenceSession(encoder_file).run(None, feed)
    for got, wanted in zip(runner.run(feed).outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


def test_a_library_is_not_unloaded_under_its_threads(encoder, tmp_path):
    """Node unloads it at exit, while the workers of a session that nobody released still spin."""
    call("gcc", f"-I{encoder}", PROGRAMS / "unloading.c", "-ldl", "-o", tmp_path / "unloading")
    call(tmp_path / "unloading", encoder / "libmodel.so")


def test_the_api_keeps_its_promises(encoder, tmp_path):
    assert float(call(build(PROGRAMS / "api.c", encoder, tmp_path / "api"), encoder)) == first_state()


def test_a_program_on_the_first_header_works_with_todays_library(encoder, tmp_path):
    program = build(PROGRAMS / "api.c", encoder, tmp_path / "api", "-include", RELEASED / "ferrule.h")
    assert float(call(program, encoder)) == first_state()


def test_the_header_only_grows(encoder):
    def statements(folder):
        text = re.sub(r"/\*.*?\*/", "", (folder / "ferrule.h").read_text(), flags=re.DOTALL)
        return [line.strip().rstrip(",") for line in text.splitlines() if "FERRULE_API_VERSION" not in line]

    today = iter(statements(encoder))
    assert [line for line in statements(RELEASED) if line and line not in today] == []


def test_the_library_exports_the_api_and_nothing_else(mixed):
    declared = re.findall(r"^FERRULE_API .*?(ferrule_\w+)\(", (mixed / "ferrule.h").read_text(), re.MULTILINE)
    exported = call("nm", "-D", "--defined-only", "--format=just-symbols", mixed / "libmixed.so").split()
    assert sorted(exported) == sorted([*declared, "ferrule_code_mixed"])


def test_a_folder_of_the_first_release_still_runs(tmp_path):
    """It holds `y = Relu(x @ [[1, -2], [3, 4]])`."""
    folder = shutil.copytree(RELEASED, tmp_path / "old")
    feed = {"x": np.array([[1, 2], [3, -1]], np.float32)}
    assert ferrule.InferenceSession(folder).run(None, feed)[0].tolist() == [[7, 6], [0, 0]]
    assert Runner(folder).run(feed).outputs[0].tolist() == [[7, 6], [0, 0]]


def test_ten_thousand_runs_from_eight_threads(encoder, tmp_path):
    call(build(PROGRAMS / "stress.c", encoder, tmp_path / "stress"), encoder, "10000")


def test_valgrind_finds_no_leak_or_stray_access(encoder, tmp_path):
    program = build(PROGRAMS / "stress.c", encoder, tmp_path / "stress")
    call(*VALGRIND, "--show-leak-kinds=all", "--errors-for-leak-kinds=all", program, encoder, "160")
    # Its forked child inherits the stacks of threads that it does not have, which count as possibly lost.
    call(*VALGRIND, "--errors-for-leak-kinds=definite", build(PROGRAMS / "api.c", encoder, tmp_path / "api"), encoder)


@pytest.mark.parametrize("static", [False, True])
def test_a_program_links_two_models(tmp_path, static):
    first, second = (
        compile_model(small_models.encoder(seed), tmp_path / name, name=name, static=static, cpus=["avx2"])
        for seed, name in enumerate(["first", "second"])
    )
    library = second / json.loads((second / "ferrule.json").read_text())["library"]
    assert library.suffix == (".a" if static else ".so")
    program = build(PROGRAMS / "two_models.c", first, tmp_path / "two", library, f"-Wl,-rpath,{second}")
    assert [float(line) for line in call(program, first, second).split()] == [first_state(0), first_state(1)]


def changed(**changes):
    feed = tokens() | changes
    return {name: x for name, x in feed.items() if x is not None}


WRONG_FEEDS = {
    "an index": changed(input_ids=np.array([[1, 2, 3, 4, 5], [6, 7, 31000, 9, 10]])),
    "a negative index": changed(token_type_ids=np.full((2, 5), -3)),
    "a name": changed(attention_mask=None, atention_mask=np.ones((2, 5), np.int64)),
    "a strange name": changed(pixels=np.ones(1)),
    "a missing input": changed(token_type_ids=None),
    "no input": {},
    "a type": changed(input_ids=np.ones((2, 5), np.float32)),
    "a low rank": changed(input_ids=np.ones(5, np.int64)),
    "a high rank": changed(attention_mask=np.ones((1, 2, 5), np.int64)),
    "a length": changed(token_type_ids=np.ones((2, 7), np.int64)),
    "the first input's length": changed(input_ids=np.ones((2, 9), np.int64)),
    "a batch": changed(attention_mask=np.ones((3, 5), np.int64)),
    "both sizes": changed(attention_mask=np.ones((3, 4), np.int64)),
}


def assert_same_error(runner, model, feed):
    with pytest.raises(ferrule.errors.FerruleError) as in_python:
        ferrule.InferenceSession(model).run(None, feed)
    with pytest.raises(Refused) as in_c:
        runner.run(feed)
    assert str(in_c.value) == str(in_python.value).partition(" Convert it with .astype")[0]
    assert in_c.value.status == (2 if isinstance(in_python.value, ferrule.errors.InvalidArgument) else 1)


@pytest.mark.parametrize("feed", WRONG_FEEDS.values(), ids=WRONG_FEEDS)
def test_a_wrong_feed_gets_the_message_of_python(runner, encoder_file, feed):
    assert_same_error(runner, encoder_file, feed)


def floats(*numbers):
    return np.array(numbers, np.float32)


def test_guards_and_kernels_fail_in_the_words_of_python(tmp_path):
    model = parse(
        """g (float[n, 3] x, int64[2] shape, int32[m] d, float step, float[1, 4] box)
            => (float[a, b] y, int32[m] q, float[k] r, float[1, 1, 1, 1] pooled) {
            [fold] y = Reshape(x, shape)
            [divide] q = Div(d, d)
            [count] r = Range(zero, end, step)
            [crop] pooled = RoiAlign<sampling_ratio = 0>(image, box, batch)
        }""",
        zero=np.float32(0),
        end=np.float32(2.5),
        image=np.ones((1, 1, 4, 4), np.float32),
        batch=[0],
    )
    good = {"x": np.ones((4, 3), np.float32), "shape": np.array([2, 6]), "d": np.array([1, 2], np.int32)}
    good |= {"step": floats(1).reshape(()), "box": floats(0, 0, 2, 2)[None]}
    runner = Runner(compile_model(model, tmp_path, cpus=["avx2"]))
    assert runner.run(good).outputs[2].tolist() == [0, 1, 2]
    for change in (
        {"x": np.ones((4, 2), np.float32)},
        {"shape": np.array([5, 3])},
        {"d": np.array([1, 0], np.int32)},
        {"step": floats(0).reshape(())},
        {"step": floats(2**-50).reshape(())},
        {"box": floats(0.00125, 0, 3e20, 2)[None]},
        {"box": floats(0, -123.456, 2, np.inf)[None]},
    ):
        assert_same_error(runner, model, good | change)


def test_a_run_that_needs_too_much_memory_is_refused(tmp_path):
    model = parse("g (float[n] x) => (float[n, n] y) { c = Unsqueeze(x, one) y = Add(c, x) }", one=[1])
    with pytest.raises(Refused, match=r"the result needs 3725\.3 GiB of memory"):
        Runner(compile_model(model, tmp_path, cpus=["avx2"])).run({"x": np.zeros(10**6, np.float32)})


def test_shapes_against_the_declaration_need_an_example(runner, encoder_file, tmp_path):
    feed = changed(attention_mask=np.ones((1, 5), np.int64))
    with pytest.raises(Refused, match=r"\[1, 5\], but .* batch is 2 in input 'input_ids'.* --example"):
        runner.run(feed)
    folder = compile_model(encoder_file, tmp_path, cpus=["avx2"], examples=[feed])
    longer = tokens(4, 9) | {"attention_mask": np.ones((1, 9), np.int64)}
    expected = onnxruntime.InferenceSession(encoder_file).run(None, longer)
    np.testing.assert_allclose(Runner(folder).run(longer).outputs[0], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "status", "message"),
    [
        (lambda weights, _: weights[:-1], 4, r"have \d+ bytes, but should have"),
        (lambda weights, _: weights[:20], 4, "have 20 bytes"),
        (lambda *_: b"", 4, "have 0 bytes"),
        (lambda weights, _: bytes(len(weights)), 4, "is not a file of weights"),
        (lambda _, foreign: foreign, 4, "belong to another library"),
        (None, 3, "cannot read the weights"),
    ],
)
def test_damaged_weights_are_refused(encoder, mixed, tmp_path, damage, status, message):
    folder = shutil.copytree(encoder, tmp_path / "copy")
    file = folder / "model.weights"
    weights = file.read_bytes()
    file.unlink()
    if damage:
        file.write_bytes(damage(weights, (mixed / "mixed.weights").read_bytes()))
    with pytest.raises(Refused, match=message) as refused:
        Runner(folder).run(tokens())
    assert refused.value.status == status


def test_the_header_is_also_cpp(encoder):
    command = ["g++", "-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", "-x", "c++", encoder / "ferrule.h"]
    assert subprocess.run(command).returncode == 0
