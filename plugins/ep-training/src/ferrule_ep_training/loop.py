"""What each worker runs: steps, evaluations and checkpoints, from the latest checkpoint to the end."""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.checkpoints import Checkpoint, Checkpoints
from ferrule_ep_training.data.columns import listing
from ferrule_ep_training.job import Job
from ferrule_ep_training.metrics import MetricsLog
from ferrule_ep_training.places import Place
from ferrule_ep_training.sizing import fitted
from ferrule_ep_training.step.optimizer import learning_rate
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.worker import Worker
from ferrule_ep_training.tasks.base import LOWER_IS_BETTER

SAVE_SECONDS = 300


class Best:
    """The evaluation with the best value of the metric, and among equals the lowest loss."""

    def __init__(self, job: Job, entry: dict[str, Any] | None) -> None:
        self._job = job
        settings = job.settings
        is_comparable = entry is not None and settings._keeps_best and entry.get("metric") == settings.best_metric
        self.entry = entry if is_comparable else None  # As a checkpoint holds it.

    def see(self, step: int, scores: dict[str, float]) -> bool:
        """Whether this evaluation is the new best."""
        settings = self._job.settings
        if not settings._keeps_best:
            return False
        name = settings.best_metric or next(name for name in self._job.task_class.metrics if name in scores)
        if name not in scores:
            raise InvalidArgument(f"best_metric is {name!r}, but this evaluation data gives {listing(scores)}")
        score = 0 if name == "loss" else -scores[name] if name in LOWER_IS_BETTER else scores[name]
        merit = [score, -scores["loss"]]
        if all(map(math.isfinite, merit)) and (self.entry is None or merit > self.entry["merit"]):
            self.entry = {"step": step, "merit": merit, "metric": settings.best_metric, "waited": 0}
            return True
        if self.entry is not None:
            self.entry["waited"] = self.entry.get("waited", 0) + 1
        return False

    @property
    def is_stale(self) -> bool:
        patience = self._job.settings.patience
        return self.entry is not None and patience is not None and self.entry["waited"] >= patience


def train(job: Job, checkpoints: Checkpoints, log: Path | Place, group: ProcessGroup) -> None:
    """Returns at the last step, or after saving when the group is asked to stop."""
    job = fitted(job, group)
    with contextlib.closing(job.worker(group)) as worker:
        # One worker chooses, since a network file system may not show all of them the same files yet.
        start: Checkpoint | None = group.gather(checkpoints.latest() if group.rank == 0 else None)[0]
        if start is not None:
            start.restore(worker.state)
        metrics = None
        if group.rank == 0:
            metrics = MetricsLog(log, start.step if start else -1)
            if worker.state.is_split:
                group.publish({"note": f"The parameters are split over {group.size} workers"})
            group.publish({"start": start.step if start else 0})
        if start is None or not start.ends(job):
            _run(job, worker, start, checkpoints, metrics, group)


def _run(
    job: Job,
    worker: Worker,
    start: Checkpoint | None,
    checkpoints: Checkpoints,
    log: MetricsLog | None,
    group: ProcessGroup,
) -> None:
    settings = job.settings
    examples = job.examples()
    order = job.order()
    held_out = job.split()[1]
    assert settings.learning_rate is not None and settings.eval_steps is not None
    best = Best(job, start.header.get("best") if start else None)
    saved_at = time.monotonic()

    def record(row: dict[str, Any]) -> None:
        if log is not None:
            log.add(row)
            group.publish(row)

    def evaluate(step: int) -> dict[str, float]:
        scores = worker.evaluate(examples, held_out).scores
        record({"step": step} | {f"eval_{name}": score for name, score in scores.items()})
        return scores

    if settings.eval_first and start is None:
        evaluate(0)
    for step in range(start.step + 1 if start else 1, job.steps + 1):
        began = time.perf_counter()
        group.take_sent_bytes()  # An evaluation's are not the step's.
        samples = order.batch(step)
        rate = learning_rate(settings.learning_rate, step, job.steps, settings.warmup, settings.schedule)
        loss, norm = worker.update(examples, samples, step, rate)
        row = {"step": step, "epoch": step / order.steps_per_epoch, "loss": loss, "gradient_norm": norm}
        row |= {"learning_rate": rate, "samples": len(samples), "tokens": int(examples.lengths[samples].sum())}
        if (sent := group.take_sent_bytes()) is not None:
            row["sent_bytes"] = sent
        record(row | {"seconds": time.perf_counter() - began})
        is_last = step == job.steps
        is_best = False
        if len(held_out) and (step % settings.eval_steps == 0 or is_last):
            is_best = best.see(step, evaluate(step))
            is_last |= best.is_stale
        is_due = step % settings.save_steps == 0 if settings.save_steps else time.monotonic() - saved_at > SAVE_SECONDS
        is_due, is_stopping = group.gather((is_due, group.rank == 0 and group.is_stopping()))[0]
        if is_due or is_stopping or is_best or is_last:
            if log is not None:
                log.flush()
            checkpoints.save(job, worker.state, group, step, best.entry, is_last=is_last)
            saved_at = time.monotonic()
        if is_stopping or is_last:
            return
