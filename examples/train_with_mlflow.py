"""Logs a fine-tuning job to MLflow. Usage: python train_with_mlflow.py MODEL DATA OUT

It needs `pip install mlflow`. MLFLOW_TRACKING_URI says where the run goes.
"""

import dataclasses
import os
import sys

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import mlflow

from ferrule_ep_training import Trainer


def log_row(row: dict[str, float]) -> None:
    """Gets each step's row, and each evaluation's."""
    step = int(row.pop("step"))
    mlflow.log_metrics(row, step)


model, data, out = sys.argv[1:]
with mlflow.start_run():
    trainer = Trainer(model, data, out, callbacks=[log_row])
    mlflow.log_params({"model": model, **dataclasses.asdict(trainer.settings)})
    result = trainer.fit()
    mlflow.log_artifact(os.path.join(out, "finetune.toml"))
print(result.evaluation)
