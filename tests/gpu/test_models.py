"""Real models run wholly on the device, and agree with onnxruntime. FERRULE_ZOO is benchmarks/zoo.py's folder."""

import os
from pathlib import Path

import numpy as np
import pytest

from gpu.support import assert_close, gpu_session

CASES = {
    "minilm": ["3x37"], "distilbert": ["1x32"], "vit": ["b1"], "resnet50": ["b1"], "smollm2": ["prefill", "decode"],
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(provider, name):
    folder = Path(os.environ.get("FERRULE_ZOO", "")) / name
    if not (folder / "model.onnx").exists():
        pytest.skip("FERRULE_ZOO does not hold this model")
    path = str(folder / "model.onnx")
    session, oracle = (
        gpu_session(path, provider),
        pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"]),
    )
    for case in CASES[name]:
        feed = dict(np.load(folder / f"feeds_{case}.npz"))
        assert_close(session.run(None, feed), oracle.run(None, feed), 1e-4)
