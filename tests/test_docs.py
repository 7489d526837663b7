"""The manual's code runs, its commands exist, and its links lead somewhere."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from ferrule.cli import main
from native import model

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FROM_TRAINING = {"classify", "export", "finetune"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(code, folder):
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_readme_runs_a_model(tmp_path):
    (tmp_path / "model.onnx").write_bytes(model("(float[n, 8] x) => (y) { y = Neg(x) }"))
    assert run(blocks(ROOT / "README.md", "python")[0] + "print(outputs[0].sum())", tmp_path).endswith("-32.0\n")


def test_ci_calls_the_readmes_test_command():
    assert blocks(ROOT / "README.md", "sh")[1] in (ROOT / ".ci/run").read_text()


def test_the_contributors_operator_and_pass_work(tmp_path):
    use = """
import ferrule, onnx.parser
session = ferrule.InferenceSession(onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21, "example": 1]>
    g (float[1] x) => (y) { n = Neg(x) a = Abs(n) y = example.Squareplus<b = 16.0>(a) }'''))
print(session.run(None, {"x": [-3]})[0])
"""
    assert run("\n".join(blocks(ROOT / "CONTRIBUTING.md", "python")) + use, tmp_path) == "[4.]\n"


@each_page
def test_code_parses_and_commands_have_their_options(page):
    for code in blocks(page, "python"):
        ast.parse(code)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["ferrule"] and words[1] != "exec":
            command = main.get_command(click.Context(main), words[1])
            assert command is not None or words[1] in FROM_TRAINING, line
            if command is not None:
                known = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
                assert {word for word in words if re.fullmatch(r"--?[a-z][\w-]*", word)} <= known, line


@each_page
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
