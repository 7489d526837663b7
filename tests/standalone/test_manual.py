"""The manual's page on compiled models."""

import re
import shutil

import pytest
from harness import BINDINGS

import manual


@pytest.mark.parametrize("page", manual.pages(HOME := "standalone/test_manual.py"))
def test_a_reader_can_follow(page, encoder_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(encoder_file, "model.onnx")
    shutil.copytree(BINDINGS / "c", "plugins/standalone/bindings/c")
    names = {}
    manual.follow(page, HOME, names)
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
