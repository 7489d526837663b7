"""A small encoder's training job, for any provider."""

import numpy as np

from gpu import models


def task(folder, length=9):
    """The model's path, and data in which the first token gives the label away."""
    path = folder / "encoder.onnx"
    path.write_bytes(models.encoder(layers=1, width=12, heads=2, vocabulary=23, classes=3))
    data = models.tokens(40, length, 23)
    return path, data | {"labels": data["input_ids"][:, 0] % 3}


def settings(provider, **given):
    name = provider + ":use_tf32=0" * (provider == "cuda")
    return {"provider": name, "loss": "loss", "batch_size": 8, "learning_rate": 0.01, "eval_share": 0} | given


def losses(rows):
    return np.array([row["loss"] for row in rows if "loss" in row])


def train(folder, provider, length=9, **given):
    from ferrule_ep_training import Trainer

    trainer = Trainer(*task(folder, length), folder / provider, progress=False, **settings(provider, **given))
    return losses(trainer.fit(overwrite=True).metrics)
