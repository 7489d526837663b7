"""The steps of the GPU providers' pages."""

import re

import pytest

import ferrule
import manual
from native import model


@pytest.mark.filterwarnings("error::ferrule.errors.FallbackWarning")
@pytest.mark.parametrize("page", manual.pages(HOME := "gpu/test_manual.py"))
def test_a_reader_can_follow(page, request, tmp_path, monkeypatch):
    provider = request.getfixturevalue(page.removesuffix(".md"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(model("(float[n] x) => (float[n] y) { y = Neg(x) }"))
    names = {"ferrule": ferrule}
    manual.follow(page, HOME, names)
    assert re.search(rf"^{provider} \(.*\): usable", names["printed"][0], re.MULTILINE)
    assert names["session"].get_providers()[0].lower().startswith(provider)
    assert names["session"].run(None, {"x": [3]})[0].tolist() == [-3]
