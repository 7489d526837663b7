"""The manual's training steps that need no Ray. A small ONNX model lies where each Hugging Face name points."""

import json

import numpy as np
import pytest

import manual
from ferrule.errors import InvalidArgument
from ferrule_ep_training import Trainer
from training import tiny


@pytest.mark.parametrize("page", manual.pages(HOME := "training/test_manual.py"))
def test_a_reader_can_follow(page, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    tiny.lay_out_manual(tmp_path)
    body = 'z = MatMul(x, w) loss = SoftmaxCrossEntropyLoss<reduction="none">(z, y)'
    tiny.save_model("model.onnx", "(float[n, 4] x, int64[n] y) => (float[n] loss)", body, {"w": np.zeros((4, 2))})
    images = rng.normal(size=(64, 4)).astype(np.float32)
    names = {"images": images, "classes": np.int64(images[:, 0] > 0)}
    manual.follow(page, HOME, names)
    assert names["printed"][1].split()[0] in ("red", "green", "blue")
    assert names["result"].evaluation.keys() == {"loss", "accuracy", "f1"}
    assert any("f1" in json.loads(text) for text in names["printed"] if text.startswith("{"))
    assert (tmp_path / "labelled.xlsx").exists()
    assert (tmp_path / "bard/model.onnx").exists()
    assert tiny.initializers("out/model.onnx")["w"][0, 1] > 0


def test_a_hugging_face_name_without_pytorch_gives_the_readmes_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    (step,) = (step for step in manual.steps("README.md") if "ep-training" in step.text)
    with pytest.raises(InvalidArgument) as caught:
        Trainer("some/name", tiny.labelled(), tmp_path, progress=False).fit()
    assert step.text in str(caught.value)
