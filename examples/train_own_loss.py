"""Trains an ONNX graph that computes its own loss: a small network that tells two rings of points apart."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import ferrule
from ferrule_ep_training import Trainer

rng = np.random.default_rng(0)
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    rings (float[n, 2] point, int64[n] ring) => (float loss, float[n, 2] scores) {
        sums = Gemm(point, w1, b1)
        hidden = Gelu(sums)
        scores = Gemm(hidden, w2, b2)
        loss = SoftmaxCrossEntropyLoss(scores, ring)
    }
""")
for name, shape in {"w1": (2, 32), "b1": (32,), "w2": (32, 2), "b2": (2,)}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("float32"), name))

point = rng.normal(size=(2000, 2)).astype("float32")
data = {"point": point, "ring": (np.linalg.norm(point, axis=1) > 1.2).astype("int64")}

with tempfile.TemporaryDirectory() as folder:
    onnx.save(model, path := Path(folder, "rings.onnx"))
    result = Trainer(path, data, Path(folder, "trained"), loss="loss", learning_rate=0.02).fit()
    (scores,) = ferrule.InferenceSession(result.model).run(["scores"], data)
    print(f"accuracy {(scores.argmax(1) == data['ring']).mean():.1%}")
