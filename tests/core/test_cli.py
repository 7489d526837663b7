"""The command line."""

import functools
import hashlib
import http.server
import json
import shutil
import threading
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from core.support import ROOT, floats, model
from ferrule.cli import demo, downloads, main
from ferrule.errors import NoSuchFile
from ferrule.providers import KernelProvider, selection

CHAIN = "(float[batch, 2] x) => (float[batch, 2] y) { [first] a = Abs(x) [second] b = Tanh(a) [third] y = Sin(b) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(CHAIN), "m.onnx")


def ferrule(line, status=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_run():
    assert "y: float[4, 2]" in ferrule("run m.onnx --dim batch=4")
    np.save("x.npy", floats([-1, 2]))
    ferrule("run m.onnx -i x.npy -f a -f y -o out.npz")
    assert np.load("out.npz")["a"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run .", "Name one of those in it: 'm.onnx'"),
        ("generate someone/model", "first run `ferrule export someone/model FOLDER`"),
        ("run m.onnx --dim bach=4", "Its free ones: 'batch'"),
        ("run m.onnx -i m.onnx", "no .npy or .npz"),
        ("run m.onnx -i x=absent.npy", "absent.npy"),
        ("run m.onnx -p abacus", "no provider named 'abacus'"),
        ("run m.onnx -p cpu:nativ=0", "no option 'nativ'"),
        ("run m.onnx -o absent/out.npz", "absent/out.npz"),
        ("optimize m.onnx absent/out.onnx", "cannot write"),
        ("ops Matmul", "Did you mean 'MatMul'"),
        ("new-provider cpu", "taken"),
    ],
)
def test_errors_are_messages(line, words):
    assert words in ferrule(line, 1)


def test_a_compiled_model_is_told_from_an_onnx_file():
    Path("ferrule.json").write_text("{}")
    Path("libmodel.so").write_bytes(b"\x7fELF" + bytes(60))
    assert "It holds a compiled model, which can only run" in ferrule("inspect .", 1)
    assert "name its folder" in ferrule("run libmodel.so", 1)


@pytest.mark.parametrize("manifest", sorted(ROOT.glob("plugins/ep-*/src/*/ferrule.toml")), ids=lambda x: x.parts[-4])
def test_a_missing_provider_of_ours_names_its_folder(manifest, monkeypatch):
    monkeypatch.setattr(selection, "find_provider", lambda name: None)
    for name in tomllib.loads(manifest.read_text()).get("aliases", ()):
        assert f"plugins/{manifest.parts[-4]}" in ferrule(f"run m.onnx -p {name}", 1)


def test_inspect_bench_profile_and_optimize():
    assert "x  tensor(float)  [batch, 2]" in ferrule("inspect m.onnx")
    assert json.loads(ferrule("bench m.onnx -n 4 --json").splitlines()[-1])["runs"] == 4
    assert "GFLOP/s" in (profile := ferrule("profile m.onnx -p cpu:native=0")) and "second" in profile
    assert "3 nodes became 3" in ferrule("optimize m.onnx m.onnx")


def test_ops(toy):
    assert "kernel: float" in ferrule("ops Tanh -p toy --type float32 --opset 13")
    assert "in float32" in ferrule("ops Tanh -p toy --type float16", 1)
    assert "none" in ferrule("ops Tanh -p toy --type double", 1)


def test_the_table_of_operators_is_current():
    table = ferrule("ops --provider cpu --format markdown")
    own = "".join(line for line in table.splitlines(keepends=True) if not line.startswith("| my."))
    assert own in (ROOT / "docs/operators.md").read_text(), "paste the output of that command into the page"


def test_check_lists_every_obstacle(toy):
    assert ferrule("check m.onnx -p cpu") == "cpu: works\n"
    assert "toy: works, with fallback" in (report := ferrule("check m.onnx -p toy")) and "'third'" in report
    source = model("(float[n] x) => (y, z) { [odd] t = my.Odd(x) y = Neg(t) [bad] z = Softmax <axis = 4> (x) }")
    trace = 'File "net.py", line 12, in forward\nFile "/lib/torch/nn/modules/linear.py", line 9, in forward'
    source.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    onnx.save(source, "m.onnx")
    report = ferrule("check m.onnx -p cpu", 1)
    assert "node 'odd', from net.py:12" in report and "'bad' (Softmax): axis 4" in report


def test_compare_names_the_first_wrong_node_and_the_first_nan(register):
    class Wrong(KernelProvider):
        pass

    Wrong.kernel("Tanh")(lambda x: np.sqrt(-x))
    register(Wrong, "wrong")
    assert "y: agrees" in ferrule("compare m.onnx cpu@basic onnxruntime")
    report = ferrule("compare m.onnx wrong cpu", 1)
    assert "first part at node 'second'" in report and "first NaN under wrong is at node 'second'" in report


@pytest.mark.heavy
def test_the_page_in_a_browser(toy, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("no chromium")
    source = model(CHAIN)
    source.graph.node[2].name = hostile = "</td><script>document.title = 1</script>"
    onnx.save(source, "m.onnx")
    ferrule("explain m.onnx -p toy --html page.html")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.goto((tmp_path / "page.html").as_uri())
        names, segments = page.locator("tbody tr:visible td:first-child"), page.locator(".segment")
        assert names.all_inner_texts() == ["first", "second", hostile] and page.title() == "m.onnx: placement"
        colours = segments.evaluate_all("all => all.map(one => getComputedStyle(one).borderColor)")
        assert colours[0] == colours[2] != colours[1]
        page.fill("#search", "ABS")
        assert names.all_inner_texts() == ["first"]
        page.fill("#search", "")
        segments.nth(1).click()
        assert names.all_inner_texts() == ["second"]


def test_demo_without_the_model_says_what_to_do(tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
        assert "ferrule run path/to/model.onnx" in ferrule("demo", 1)


@pytest.mark.parametrize("reply", [b"<html>Log in</html>", b"right", b"wrong bytes", b"right bytes and more"])
def test_only_the_file_that_was_asked_for_is_cached(tmp_path, monkeypatch, reply):
    wanted = downloads.HubFile("owner", "file", 11, hashlib.sha256(b"right bytes").hexdigest())
    served, cached = tmp_path / "owner/resolve/main/file", tmp_path / "cache/owner/file"
    for path in (served, cached):
        path.parent.mkdir(parents=True)
        path.write_bytes(reply)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        with pytest.raises(NoSuchFile, match="another file"):
            downloads.fetch(wanted, tmp_path / "cache")
        assert list(cached.parent.iterdir()) == []
        served.write_bytes(b"right bytes")
        assert downloads.fetch(wanted, tmp_path / "cache").read_bytes() == b"right bytes"
    assert downloads.fetch(wanted, tmp_path / "cache") == cached


def test_word_pieces():
    vocabulary = {word: i for i, word in enumerate(["[CLS]", "[SEP]", "[UNK]", "cafe", "##s", "!"])}
    assert demo.tokenize("Cafés! xyz", vocabulary) == [0, 3, 4, 5, 2, 1]


@pytest.mark.hub
def test_demo():
    best = [line for line in ferrule("demo").splitlines() if "->" in line]
    assert all(word in line for word, line in zip(("Refunds", "rain", "pasta"), best, strict=True))
