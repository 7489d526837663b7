"""The manual's page on browsers."""

import onnx
import pytest
import small_models

import engines
import manual


@pytest.mark.parametrize("page", manual.pages(HOME := "web/test_manual.py"))
def test_a_reader_can_follow(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_models.encoder(), "model.onnx")
    onnx.save(small_models.parse("g (float[n] x) => (float[n] y) { y = Softmax(x) }"), "classifier.onnx")
    names = {}
    manual.follow(page, HOME, names)
    assert "model.simd.wasm" in names["printed"][0]
    assert (tmp_path / "compiled/ferrule.mjs").exists()
    assert "model.webgpu.json" in names["printed"][1]


def test_the_application_is_one_that_runs():
    block = next(text for kind, text in manual.blocks("browser.md") if kind == "ts")
    assert block == (engines.PROGRAMS / "application.mts").read_text()
