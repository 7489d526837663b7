"""A training step's gradients are the CPU provider's."""

import numpy as np
import pytest

from ferrule.providers import move
from gpu import models
from gpu.gradients import gradient_step

pytestmark = pytest.mark.usefixtures("training")


@pytest.mark.parametrize(("in_bfloat16", "tolerance"), [(False, 1e-4), (True, 0.03)])
def test_an_encoders_gradients(provider, in_bfloat16, tolerance):
    data = models.encoder(1, 24, 2, 50, classes=3)
    feed = models.tokens(4, 19, 50) | {"labels": np.array([0, 2, 1, 1])}
    step = gradient_step(data, (provider, {"use_tf32": False} if provider == "cuda" else {}), in_bfloat16=in_bfloat16)
    expected = gradient_step(data, "cpu")(feed)
    floor = 1e-2 * max(np.abs(x).max() for x in expected[1:])  # The gradient of the keys' bias is only rounding.
    for got, wanted in zip(step(feed), expected, strict=True):
        np.testing.assert_allclose(move(got, None), wanted, rtol=0, atol=tolerance * max(np.abs(wanted).max(), floor))
