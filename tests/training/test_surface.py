"""The trainer's released names, arguments and options keep working."""

import pytest

from test_public_surface import TRAINING, released, surface


@pytest.mark.heavy
def test_nothing_that_was_released_is_gone():
    pytest.importorskip("torch")
    pinned = {line for line in released() if line.startswith(TRAINING)}
    assert "ferrule finetune --data" in pinned
    assert pinned - set(surface(["ferrule_ep_training"])) == set()
