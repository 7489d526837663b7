"""WebAssembly, in Node and in Chromium."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import small_models
from web_cases import WRONG_FEEDS, assert_messages, cases, four_bits

import engines
import ferrule
from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule_standalone import compile_model


def arithmetic_feed():
    x = np.array([0.5, 1.5, 2.5, 3e-6, 7.25, 9, 1, 0.1, 4], np.float32)
    whole = np.array([1, 2, 3, 2**40, 5, 6, 7, 8, 9])
    return {"f": x, "d": x.astype("d"), "h": np.float16([1] * 9), "i": -whole, "u": whole.astype(np.uint64)}


def halves():
    text = "g (float[n] x, float16[m] h) => (float16[n] y, float[m] z) { y = Cast<to = 10>(x) z = Cast<to = 1>(h) }"
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.sort(every[np.isfinite(every)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, ties, np.nextafter(ties, np.float32(0)), np.float32([65520, -1e9, np.inf])])
    return small_models.parse(text), [{"x": x, "h": every}]


def edges():
    """An engine's relaxed instructions may lose a NaN."""
    lines = ["Clip(x, low, high)", "Max(x, low)", "Min(high, x)", "ReduceMax(x)", "ReduceMin(x)", "Softmax(x)"]
    lines += [f"{op}(x)" for op in ("Relu", "Sigmoid", "Exp", "Tanh", "Erf", "Gelu", "HardSigmoid")]
    body = " ".join(f"y{n} = {line}" for n, line in enumerate(lines))
    text = f"g (float[n] x) => ({', '.join(f'y{n}' for n in range(len(lines)))}) {{ {body} }}"
    x = np.float32([1, np.nan, -0.0, np.inf, -np.inf, 3, -9, 0.5] * 8)
    return small_models.parse(text, low=np.float32(-2), high=np.float32(2)), [{"x": x}]


def rows(*counts):
    return [{"x": np.random.default_rng(n).normal(0, 1, (n, 64)).astype(np.float32)} for n in counts]


# Each with its feeds, and the error allowed. Where activations are rounded to int8, a last bit can move one by a step.
MODELS = {
    "attention": (small_models.encoder(), [small_models.tokens(), small_models.tokens(3, 70)], 1e-5),
    "mixed": (small_models.mixed(), [small_models.images(), small_models.images(1, 0)], 1e-3),
    "arithmetic": (small_models.arithmetic(), [arithmetic_feed()], 1e-6),
    "edges": (*edges(), 1e-6),
    "halves": (*halves(), 0),
    "four_bits": (four_bits(4), rows(1, 9), 2e-2),
}


@pytest.mark.parametrize("name", MODELS)
def test_answers_are_the_sessions(name, root, node, page):
    model, feeds, tolerance = MODELS[name]
    compile_model(model, root / name, target="wasm32")
    request = {"folder": name, "cases": cases(root, name, model, *feeds)}
    for engine, cpu, threads in ((node, "simd", 2), (page, "relaxed-simd", 1)):
        options = {"intraOpNumThreads": threads} | ({"cpu": cpu} if engine is node else {})
        found = engine.call("tensors.compare", options=options, **request)
        assert found["backend"]["cpu"] == cpu
        assert max(found["errors"]) <= tolerance, cpu


@pytest.mark.usefixtures("encoder")
def test_a_wrong_feed_is_named_and_the_session_goes_on(engine):
    found = engine.call("api.wrongFeeds", folder="encoder")
    assert_messages(found, WRONG_FEEDS)
    assert found["goesOn"]


def test_loading_reports_its_progress_and_its_failures(engine, encoder):
    found = engine.call("api.loading")
    expected = {
        "nowhere": "nowhere/ferrule.json': ",
        "onnx": "ferrule compile MODEL --out DIR --target wasm32",
        "lost": "lost.weights': ",
        "short": "'model.weights' has 1000 bytes, but should have",
        "other": "belong to another library",
        "html": 'is not JSON, but starts with "<!doctype',
        "format": "has the format 2",
        "huge": "no room for the model's weights (4096.0 MiB) in WebAssembly's 32-bit memory",
        "aborted": "enough",
    }
    assert_messages(found, expected)
    loaded, totals = zip(*found["progress"], strict=True)
    assert list(loaded) == sorted(loaded) and set(totals) == {loaded[-1]}
    assert loaded[0] < (encoder / "model.weights").stat().st_size < loaded[-1]
    assert found["inputs"][0] == {"name": "input_ids", "isTensor": True, "type": "int64", "shape": ["batch", "length"]}
    assert found["kept"] == [0, 0, 0, 1]


def test_a_run_that_is_too_large_is_refused_and_memory_is_used_again(root, node):
    outer = small_models.parse("g (float[n, 1] x) => (float[n, n] y) { t = Transpose(x) y = Mul(x, t) }")
    compile_model(outer, root / "outer", target="wasm32", cpus=["simd"])
    found = node.call("api.tooLarge")
    assert "Use a smaller batch" in found["message"]
    assert found["after"] == [9] * 4


@pytest.mark.usefixtures("encoder")
@pytest.mark.parametrize("path", ["/", "/plain"])
def test_only_an_isolated_page_has_threads(browser, root, url, path):
    found = engines.Page(browser, root, url, path).call("api.workers")
    threads = min(len(os.sched_getaffinity(0)), 2) if path == "/" else 1
    assert (found["threads"], found["started"], found["errors"]) == (threads, threads - 1, [])
    assert found["worst"] < 1e-5


def test_an_application_passes_the_type_checker_and_a_bundler(encoder, root, url, browser, npm_tools):
    work = root / "application"
    shutil.copytree(encoder, work / "compiled")
    shutil.copy(engines.PROGRAMS / "application.mts", work)
    checked = ["--noEmit", "--strict", "--target", "es2022", "--module", "nodenext", "application.mts"]
    subprocess.run([npm_tools / "tsc", *checked], cwd=work, check=True)
    bundled = ["--bundle", "--minify", "--format=esm", "--outfile=bundle.js", "application.mts"]
    subprocess.run([npm_tools / "esbuild", *bundled], cwd=work, check=True)
    with browser.new_page() as page:
        page.goto(url)
        script = "async () => (await import('/application/bundle.js')).main('application/compiled')"
        assert page.evaluate(script) == [1, 3, 48]


def test_the_same_model_gives_the_same_files(encoder, tmp_path):
    again = compile_model(small_models.encoder(), tmp_path, target="WASM32")
    assert {x.name: x.read_bytes() for x in again.iterdir()} == {x.name: x.read_bytes() for x in encoder.iterdir()}
    assert json.loads((again / "ferrule.json").read_text())["cpus"] == ["relaxed-simd", "simd"]


def test_what_cannot_be_compiled_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InvalidArgument, match="--static and --ort-api are for C libraries"):
        compile_model(small_models.encoder(), tmp_path / "out", target="wasm32", static=True)
    monkeypatch.setattr("ferrule_standalone.web._MOST_WEIGHTS", 1000)
    with pytest.raises(Unsupported, match="32-bit memory"):
        compile_model(small_models.encoder(), tmp_path / "out", target="wasm32")
    assert not (tmp_path / "out").exists()


def test_python_says_that_the_folder_is_not_for_it(encoder):
    with pytest.raises(InvalidArgument, match="holds code for wasm32"):
        ferrule.InferenceSession(encoder)
