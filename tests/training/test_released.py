"""A checkpoint of each released format resumes. Never change one of these fixtures; add another."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from ferrule_ep_training import Trainer

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("checkpoint-*"))
X = np.arange(48).reshape(16, 3) % 7 / 4
DATA = {"x": X, "y": X @ [[1], [-2], [0.5]]}
SETTINGS = {"loss": "loss", "steps": 8, "batch_size": 4, "learning_rate": 0.1, "eval_share": 0, "progress": False}


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_it_resumes_to_the_weights_of_an_uninterrupted_job(fixture, tmp_path, monkeypatch):
    whole = Trainer(fixture / "model.onnx", DATA, tmp_path / "whole", **SETTINGS).fit()
    shutil.copytree(fixture / "out", tmp_path / "out")
    shown = []
    monkeypatch.setattr("ferrule_ep_training.progress.Progress.show", lambda _, row: shown.append(row.get("step")))
    resumed = Trainer(fixture / "model.onnx", DATA, tmp_path / "out", **SETTINGS).fit(resume=True)
    assert next(filter(None, shown)) == 4
    for pair in zip(*(onnx.load(result.model).graph.initializer for result in (resumed, whole)), strict=True):
        np.testing.assert_allclose(*map(onnx.numpy_helper.to_array, pair), atol=1e-5)
