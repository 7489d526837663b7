"""What each worker runs: steps, evaluations and checkpoints, from the latest checkpoint to the end."""

from __future__ import annotations

import contextlib
import json
import math
import time
from pathlib import Path
from typing import Any

from ferrule_ep_training.checkpoints import Checkpoint, Checkpoints
from ferrule_ep_training.job import Job
from ferrule_ep_training.metrics import rewind_metrics
from ferrule_ep_training.step.optimizer import learning_rate
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.worker import Worker

SAVE_SECONDS = 300


def train(job: Job, checkpoints: Checkpoints, log: Path, group: ProcessGroup) -> None:
    """Returns at the last step, or after saving when the group is asked to stop."""
    network = job.network()
    with contextlib.closing(Worker(network, job.task(network.model), job.settings, group)) as worker:
        # One worker chooses, since a network file system may not show all of them the same files yet.
        start: Checkpoint | None = group.gather(checkpoints.latest() if group.rank == 0 else None)[0]
        if start is not None:
            start.restore(worker.state)
        if group.rank == 0:
            rewind_metrics(log, start.step if start else 0)
            group.publish({"start": start.step if start else 0})
        _run(job, worker, start, checkpoints, log, group)


def _run(
    job: Job, worker: Worker, start: Checkpoint | None, checkpoints: Checkpoints, log: Path, group: ProcessGroup
) -> None:
    settings = job.settings
    examples = job.examples()
    order = job.order()
    held_out = job.split()[1]
    assert settings.learning_rate is not None and settings.eval_steps is not None
    best = start.header.get("best") if start and settings.keep_best else None
    saved_at = time.monotonic()

    def record(row: dict[str, Any]) -> None:
        if group.rank == 0:
            with log.open("a") as file:
                file.write(json.dumps({key: x if math.isfinite(x) else None for key, x in row.items()}) + "\n")
            group.publish(row)

    for step in range(start.step + 1 if start else 1, job.steps + 1):
        began = time.perf_counter()
        samples = order.batch(step)
        rate = learning_rate(settings.learning_rate, step, job.steps, settings.warmup, settings.schedule)
        loss, norm = worker.update(examples, samples, step, rate)
        row = {"step": step, "epoch": step / order.steps_per_epoch, "loss": loss, "gradient_norm": norm}
        row |= {"learning_rate": rate, "samples": len(samples), "tokens": int(examples.lengths[samples].sum())}
        record(row | {"seconds": time.perf_counter() - began})
        is_last = step == job.steps
        is_best = False
        if len(held_out) and (step % settings.eval_steps == 0 or is_last):
            scores = worker.evaluate(examples, held_out)
            record({"step": step} | {f"eval_{name}": score for name, score in scores.items()})
            merit = [scores.get("accuracy", 0), -scores["loss"]]
            is_best = settings.keep_best and math.isfinite(merit[1]) and (best is None or merit > best["merit"])
            if is_best:
                best = {"step": step, "merit": merit}
        is_due = step % settings.save_steps == 0 if settings.save_steps else time.monotonic() - saved_at > SAVE_SECONDS
        is_due, is_stopping = group.gather((is_due, group.rank == 0 and group.is_stopping()))[0]
        if is_due or is_stopping or is_best or is_last:
            checkpoints.save(job, worker.state, group, step, best)
            saved_at = time.monotonic()
        if is_stopping:
            return
