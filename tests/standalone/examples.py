"""What the tests of the bindings share. Each example prints a shape, and then four numbers, for one sentence."""

import numpy as np
import onnxruntime
from harness import call

SENTENCE = np.array([[101, 7592, 2088, 102]])


def assert_embeds(printed, model):
    feed = {"input_ids": SENTENCE, "attention_mask": np.ones_like(SENTENCE), "token_type_ids": np.zeros_like(SENTENCE)}
    states = onnxruntime.InferenceSession(model).run(None, feed)[0]
    shape, numbers = printed.splitlines()
    assert tuple(map(int, shape.split())) == states.shape
    np.testing.assert_allclose(list(map(float, numbers.split())), states[0, 0, :4], atol=1e-5)


def npm_install(folder, *packages):
    """Without their scripts, since onnxruntime-node's would download its libraries for CUDA."""
    (folder / "package.json").write_text("{}")
    call("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", *packages, cwd=folder)
