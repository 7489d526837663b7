"""Starts jobs as processes that refuse addresses other than loopback."""

import contextlib
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from ferrule_ep_training.metrics import read_metrics
from training import tiny

# 92 rows are left to train on, so each epoch ends with a batch of 2, which is fewer than 3 workers.
SETTINGS = {"steps": 120, "batch_size": 15, "learning_rate": 0.002, "save_steps": 20}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]


class Machine:
    def __init__(self, folder):
        self.folder, self.started = folder, []
        path = [str(Path(__file__).with_name("offline")), os.environ.get("PYTHONPATH")]
        self.environment = {
            key: x for key, x in os.environ.items() if not key.startswith(("RAY_", "AWS_", "NCCL_"))
        } | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "OUTSIDE_LOG": str(folder / "outside.log"),
            "HOME": str(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        }

    def python(self, *arguments, **options):
        options |= {"cwd": self.folder, "env": self.environment, "start_new_session": True, "text": True}
        self.started.append(psutil.Popen([sys.executable, *arguments], **options))
        return self.started[-1]

    def logged(self, *arguments):
        """Starts Python, with its errors in `said`."""
        with (self.folder / "errors.log").open("w") as log:
            return self.python(*arguments, stderr=log)

    def finetune(self, *more, data="data.csv", out="out"):
        return self.logged("-m", "ferrule", "finetune", "model", f"--data={data}", f"--out={out}", *FLAGS, *more)

    @property
    def said(self):
        return (self.folder / "errors.log").read_text()

    def wait_until(self, job, holds):
        deadline = time.monotonic() + 300
        while not holds():
            assert job.poll() is None and time.monotonic() < deadline, self.said
            time.sleep(0.02)

    def wait_for_step(self, job, step):
        self.wait_until(job, lambda: len(tiny.losses(read_metrics(self.folder / "out/metrics.jsonl"))) >= step)

    def assert_result_is(self, expected):
        rows = read_metrics(self.folder / "out/metrics.jsonl")
        np.testing.assert_allclose(tiny.losses(rows), tiny.losses(expected.metrics), atol=1e-4, rtol=0)
        assert rows[-1] == pytest.approx(expected.metrics[-1], abs=1e-4)
        tiny.assert_same_weights(self.folder / "out/model.onnx", expected.model)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def workers_of(process):
    return [child for child in process.children(recursive=True) if "RayTrainWorker" in _command(child)]


def _command(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "".join(process.cmdline())
    return ""


@contextlib.contextmanager
def stopped(*processes):
    for process in processes:
        process.suspend()
    yield
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
