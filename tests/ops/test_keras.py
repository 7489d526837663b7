"""Keras models, converted by tf2onnx, against Keras itself."""

import numpy as np
import pytest

from ops.harness import BACKENDS, integers, normal, session

pytest.importorskip("tf2onnx")
keras = pytest.importorskip("keras")
layers = keras.layers
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


def segmenter(x):
    skip = layers.BatchNormalization()(layers.Conv2D(8, 3, strides=2, padding="same", activation="relu6")(x))
    y = layers.SeparableConv2D(8, 3, padding="same", dilation_rate=2, activation="swish")(layers.MaxPool2D()(skip))
    y = layers.Concatenate()([layers.UpSampling2D(interpolation="bilinear")(y), skip])
    return layers.Softmax()(layers.Conv2DTranspose(3, 3, strides=2, padding="same")(y))


def tagger(x):
    y = layers.Bidirectional(layers.LSTM(6, return_sequences=True))(layers.Embedding(50, 8, mask_zero=True)(x))
    return layers.Dense(3)(layers.GRU(5)(y))


def forecaster(x):
    y = layers.Conv1D(8, 3, padding="causal", activation="gelu")(x)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(2, 4)(y, y, use_causal_mask=True))
    return layers.Dense(2)(layers.GlobalAveragePooling1D()(y))


@pytest.mark.parametrize(
    "build, x",
    [(segmenter, normal(3, 16, 12, 3)), (tagger, integers(0, 9, 3, 11, dtype=np.int32)), (forecaster, normal(3, 9, 4))],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_agrees_with_keras(build, x, tmp_path):
    keras.utils.set_random_seed(0)
    start = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(start, build(start))
    expected = np.asarray(model(x))
    model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    for backend in BACKENDS:
        ours = session((tmp_path / "model.onnx").read_bytes(), backend)
        np.testing.assert_allclose(ours.run(None, {ours.get_inputs()[0].name: x})[0], expected, atol=1e-5)
