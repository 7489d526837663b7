"""The manual's page on compiled models."""

import re
import shutil

import numpy as np
import pytest
from harness import BINDINGS
from small_models import tokens

import ferrule
import manual

HOME = "standalone/test_manual.py"


def test_the_readme_ships_a_model(encoder_file, tmp_path, monkeypatch):
    assert manual.pages(HOME) == ["README.md", "standalone.md"]
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(encoder_file, "model.onnx")
    manual.follow("README.md", HOME, {})
    ours, theirs = (ferrule.InferenceSession(name).run(None, tokens())[0] for name in ("library", "small.onnx"))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert (tmp_path / "web/ferrule.mjs").exists()


def test_a_reader_can_follow(encoder_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(encoder_file, "model.onnx")
    shutil.copytree(BINDINGS / "c", "plugins/standalone/bindings/c")
    names = {}
    manual.follow("standalone.md", HOME, names)
    assert names["outputs"][0].shape == (1, 3, 48)
    assert names["printed"][-1].startswith("1 4 48\n")
    assert (tmp_path / "phone/libmodel.a").exists()


@pytest.mark.parametrize(
    ("language", "example"),
    [
        ("c", "c/example.c"),
        ("ts", "node/example.mts"),
        ("java", "java/Example.java"),
        ("csharp", "csharp/Example/Program.cs"),
    ],
)
def test_code_in_another_language_is_from_an_example_that_runs(language, example):
    def unindented(text):
        return re.sub(r"^ +", "", text, flags=re.MULTILINE)

    (block,) = (text for kind, text in manual.blocks("standalone.md") if kind == language)
    assert unindented(block) in unindented((BINDINGS / example).read_text())
