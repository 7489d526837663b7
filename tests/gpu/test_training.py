"""Training steps run wholly on the device, and give the CPU provider's losses."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ferrule.cli import main
from gpu import fine_tuning
from gpu.fine_tuning import train

pytestmark = [pytest.mark.usefixtures("training"), pytest.mark.filterwarnings("error::ferrule.errors.FallbackWarning")]


def test_twenty_steps(provider, tmp_path):
    expected = train(tmp_path, "cpu", steps=20)
    np.testing.assert_allclose(train(tmp_path, provider, steps=20), expected, rtol=0, atol=1e-3)
    assert len(expected) == 20 and expected[-5:].mean() < expected[:5].mean()


def test_micro_batches_accumulate_in_place(provider, tmp_path):
    settings = {"length": 5, "steps": 2, "batch_size": 3, "micro_batch_tokens": 2, "warmup": 0}
    np.testing.assert_allclose(train(tmp_path, provider, **settings), train(tmp_path, "cpu", **settings), atol=1e-4)


def test_recomputed_stretches_stay_on_the_device_and_are_not_merged(cuda, tmp_path, monkeypatch):
    from ferrule_simt.executable import SimtExecutable

    products, run = [], SimtExecutable.run

    def count_products(self, *arguments):
        products.append(sum(kernel.op == "MatMul" for kernel in self.kernels()))
        return run(self, *arguments)

    monkeypatch.setattr(SimtExecutable, "run", count_products)
    kept = train(tmp_path, cuda, length=5, steps=2, batch_size=2)
    once = max(products)
    again = train(tmp_path, cuda, length=5, steps=2, batch_size=2, recompute=True)
    assert max(products) > once
    np.testing.assert_allclose(again, kept, atol=1e-5)


def test_a_language_model_with_dropout_from_the_command_line(provider, tmp_path):
    from ferrule_ep_training.metrics import METRICS_FILE, read_metrics
    from training import tiny

    tiny.transformer(tmp_path / "model", causal=True)
    tiny.write_csv(tmp_path / "texts.csv", [{"text": row["text"]} for row in tiny.labelled(40)])
    found = []
    for name in ("cpu", provider):
        arguments = [tmp_path / "model", "--data", tmp_path / "texts.csv", "--out", tmp_path / name, "--steps", 3]
        arguments += ["--provider", fine_tuning.settings(name)["provider"], "--eval-share", 0]
        main(["finetune", *map(str, arguments)], standalone_mode=False)
        found.append(fine_tuning.losses(read_metrics(tmp_path / name / METRICS_FILE)))
    assert len(found[0]) == 3
    np.testing.assert_allclose(*found, atol=1e-4)


def test_bfloat16_products(cuda, tmp_path):
    mixed, exact = train(tmp_path, cuda, steps=5, precision="bfloat16"), train(tmp_path, "cpu", steps=5)
    assert 1e-5 < np.abs(mixed - exact).max() < 0.05


def test_two_workers_exchange_through_nccl(stand_in, tmp_path):
    from ferrule_ep_training import loop
    from ferrule_ep_training.checkpoints import Checkpoints
    from ferrule_ep_training.preparation import prepare
    from ferrule_ep_training.settings import Settings
    from ferrule_ep_training.step.process_group import ProcessGroup

    barrier, items, rows = threading.Barrier(2, timeout=120), [None, None], []

    class Threads(ProcessGroup):
        size = 2

        def gather(self, item):
            items[self.rank] = item
            barrier.wait()
            found = list(items)
            barrier.wait()
            return found

        def exchange(self, device):
            return device.connect(self.rank, self.size, lambda data: self.gather(data)[0])

    path, data = fine_tuning.task(tmp_path)
    job = prepare(str(path), data, None, tmp_path / "job", Settings(**fine_tuning.settings("cuda", steps=5)))

    def work(rank):
        group = Threads(rows.append, lambda: False)
        group.rank = rank
        own = dataclasses.replace(job.settings, provider=f"{job.settings.provider},device_id={rank}")
        checkpoints = Checkpoints(tmp_path / "state", "run")
        loop.train(dataclasses.replace(job, settings=own), checkpoints, tmp_path / "log", group)

    stand_in.runtime.calls.clear()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    np.testing.assert_allclose(fine_tuning.losses(rows), train(tmp_path, "cpu", steps=5), atol=1e-4)
    assert (stand_in.runtime.calls["collective"], stand_in.runtime.calls["communicator aborted"]) == (20, 2)
