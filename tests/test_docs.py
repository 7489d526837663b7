"""The manual's code runs, its commands exist, and its links lead somewhere. `manual.py` says what runs where."""

import ast
import importlib.util
import pkgutil
import re
import shlex
import subprocess
import sys

import click
import numpy as np
import pytest
from click.testing import CliRunner

import manual
from ferrule.cli import main
from ferrule.graph.nodes import SIZE_READERS
from manual import PAGES, ROOT
from native import model

HOME = "test_docs.py"
FROM_TRAINING = {"classify", "evaluate", "export", "finetune", "predict"}
each_page = pytest.mark.parametrize("page", PAGES)

# What a page takes the reader to have.
BEFORE = {
    "providers.md": """
array = np.ones((4, 8), np.float32)
feed, other_feed = {"x": array}, {"x": 2 * array}
""",
}
# What it says will happen. `printed` has the output of each shell line.
AFTER = {
    "README.md": """
assert outputs[0].sum() == 256
assert "MineExecutionProvider" in printed[-2] and "segment 0 on mine" in printed[-1]
""",
    "CONTRIBUTING.md": """
import onnx.parser
session = ferrule.InferenceSession(onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21, "example": 1]>
    g (float[1] x) => (y) { n = Neg(x) a = Abs(n) y = example.Squareplus<b = 16.0>(a) }'''))
assert session.run(None, {"x": [-3]})[0].tolist() == [4]
""",
    "cli.md": """
assert np.load("out.npz")["y"].shape == (1, 3, 8) and "float[4, 1, 224]" in printed[2]
""",
    "from-onnxruntime.md": """
import onnxruntime
assert ort is ferrule and issubclass(onnxruntime.InferenceSession, ferrule.InferenceSession)
""",
    "providers.md": """
assert y.device_name() == "toy" and y.numpy().sum() == 256
assert report.segments and report.copies and report.nodes and "<html" in report.html()
assert not ferrule.has_kernel("toy", "MatMul", domain="", opset=17, types=["float16"])
""",
    "writing-a-provider.md": """
assert "MineExecutionProvider" in printed[-1]
ferrule_operators()
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
    g (float[1] x) => (y) { s = com.example.Scale<by = 2.0>(x) y = com.example.Square(s) }''')
assert ferrule.InferenceSession(model).run(None, {"x": [3]})[0].tolist() == [36]
assert len(ferrule_rewrites()) == 1
""",
}


def lay_out(folder, page):
    """The files that the page names."""
    if page == "generation.md":
        pytest.importorskip("tokenizers")
        from training import tiny

        tiny.transformer(folder / "smollm2", causal=True, chat=True)
    if page == "cli.md":
        data, image = model("(float[batch, h, w] image) => (y) { y = Tanh(image) }"), np.ones((1, 3, 8), np.float32)
        np.save(folder / "cat.npy", image)
        np.savez(folder / "feed.npz", image=image)
    else:
        data = model("(float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=np.ones((8, 8), np.float32))
    (folder / "model.onnx").write_bytes(data)
    (folder / "application.py").write_text(
        "import ferrule; print(ferrule.InferenceSession('model.onnx').get_providers())"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="the manual's commands are for a POSIX shell")
@pytest.mark.parametrize("page", manual.pages(HOME))
def test_a_reader_can_follow(page, tmp_path):
    lay_out(tmp_path, page)
    code = manual.program(page, HOME, BEFORE.get(page, ""), AFTER.get(page, ""))
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@each_page
def test_no_block_hides_from_the_tests(page):
    excerpts = {"c", "csharp", "java", "ts"} if page in ("standalone.md", "browser.md") else set()  # Tested there.
    assert {language for language, _ in manual.blocks(page)} <= {"python", "sh", "text", *excerpts}
    prose = re.sub(r"^ *```.*?^ *```", "", PAGES[page].read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)
    assert not re.findall(r"\n\n    (?:ferrule|python|pip|pytest|nox|import |from |\w+ ?=).*", prose), (
        "fence this block"
    )


def test_every_exception_is_still_needed():
    steps = [step for page in PAGES for step in manual.steps(page)]
    for start in (*manual.EXCUSED, *manual.INSTALLS):
        assert any(step.text.startswith(start) for step in steps), start
    for (page, start), home in manual.HOMES.items():
        assert any(step.home == home and step.text.startswith(start) for step in manual.steps(page)), (page, start)
        text = (ROOT / "tests" / home).read_text()
        assert re.search(rf'HOME :?= "{home}"', text) and "manual.pages(HOME" in text, home


def test_ci_calls_the_readmes_test_command():
    (step,) = (step for step in manual.steps("README.md") if "nox" in step.text)
    assert f"\n{step.text}\n" in (ROOT / ".ci/run").read_text()


@each_page
def test_code_parses_and_commands_have_their_options(page):
    """For the steps that are excused, this is the only check."""
    for step in manual.steps(page):
        if step.language == "python":
            ast.parse(step.text)
            continue
        words = shlex.split(step.text, comments=True)
        if words[:1] == ["ferrule"] and words[1] != "exec":
            command = main.get_command(click.Context(main), words[1])
            assert command is not None or words[1] in {*FROM_TRAINING, "compile", "quantize"}, step.text
            if command is not None:
                known = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
                assert {word for word in words if re.fullmatch(r"--?[a-z][\w-]*", word)} <= known, step.text


@pytest.mark.parametrize("name", sorted(FROM_TRAINING))
def test_a_training_command_that_is_not_installed_gives_the_readmes_remedy(name, monkeypatch):
    monkeypatch.setattr("ferrule.cli._from_plugins", dict)
    (step,) = (step for step in manual.steps("README.md") if "ep-training" in step.text)
    result = CliRunner().invoke(main, [name, "model"])
    assert result.exit_code == 2 and step.text in result.stderr


@each_page
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[page].read_text("utf-8")):
        assert (PAGES[page].parent / target).exists(), target


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def dotted_names(text):
    """Those in Ferrule's packages. A file's name, such as ferrule.toml, is none, and nor is an operator's."""
    names = re.findall(r"(?<![\w./-])ferrule(?:_\w+)?(?:\.[A-Za-z_]\w*)+", text)
    endings = ".toml", ".py", ".h", ".json", ".mjs", ".mts"
    return {name for name in names if not name.endswith(endings) and name not in SIZE_READERS}


@each_page
def test_dotted_names_exist(page):
    names = dotted_names(PAGES[page].read_text("utf-8"))
    # The optional plugins' names are checked where those are installed.
    installed = {name for name in names if importlib.util.find_spec(name.partition(".")[0])}
    assert {name for name in installed if not resolves(name)} == set()


def test_a_name_that_does_not_exist_is_noticed():
    names = dotted_names("`ferrule.plan.Absent(x).run()`, ferrule.toml and ferrule.graph.Node.")
    assert {name: resolves(name) for name in names} == {"ferrule.plan.Absent": False, "ferrule.graph.Node": True}


def test_the_architecture_page_shows_what_is_printed(monkeypatch, capsys):
    monkeypatch.setenv("FERRULE_DEBUG", "graph,loops,module")
    (code,), forms = (
        [text for kind, text in manual.blocks("architecture.md") if kind == x] for x in ("python", "text")
    )
    exec(code, {})
    printed = capsys.readouterr().err
    assert len(forms) == 3 and all(form in printed for form in forms)
