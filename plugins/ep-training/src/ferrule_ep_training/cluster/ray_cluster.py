"""Hands a job to Ray Train, which places and watches the workers. Relays their progress, and starts them again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import logging
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread
from typing import Any

import ray
import ray.train
from ray.exceptions import RayError
from ray.train.collective import barrier
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ferrule.errors import Fail, FerruleError
from ferrule_ep_training import loop
from ferrule_ep_training.checkpoints import Checkpoints
from ferrule_ep_training.cluster.capacity import POLL_SECONDS, Capacity, Request, leaving_nodes
from ferrule_ep_training.cluster.ray_process_group import RayProcessGroup
from ferrule_ep_training.job import JOB_FOLDER, Job
from ferrule_ep_training.places import LocalPlace, Place
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.process_group import PeerLost
from ferrule_ep_training.step.worker import Diverged

_MOST_BLOCKS = 10_000
_WATCH_SECONDS = 1  # Between looks at the cluster's nodes.
_SHORTEST_RUN_SECONDS = 60  # Before a job starts again for the sake of more workers. Nodes tend to come together.


class _Mailbox:
    """Where the workers and the driver leave word for each other. It outlives the workers."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._is_stopping = False
        self._error: Exception | None = None

    def post(self, event: dict[str, Any]) -> bool:
        self._events.append(event)
        return self._is_stopping

    def collect(self, is_stopping: bool) -> list[dict[str, Any]]:
        events = self._events
        self._events = []
        self._is_stopping = is_stopping
        return events

    def error(self, new: Exception | None = None) -> list[Exception]:
        self._error = self._error or new
        return [self._error] if self._error else []


@contextlib.contextmanager
def _on_this_node(job: Job, checkpoints: Checkpoints, group: RayProcessGroup) -> Iterator[Job]:
    """From a store, one worker of each node fetches the job's files. They stay for a restart, until the job ends."""
    if isinstance(checkpoints.root, LocalPlace):
        if not job.folder.is_dir():
            raise Fail(
                f"a worker cannot see '{job.folder}'. "
                "Choose an output folder that all nodes share, or one in a store, such as s3://BUCKET/FOLDER."
            )
        yield job
        return
    home = Path(tempfile.gettempdir(), f"ferrule-{checkpoints.run}-{group.node}")
    is_first = group.gather(group.node).index(group.node) == group.rank
    if is_first and not (home / JOB_FOLDER).exists():
        home.mkdir(0o700, exist_ok=True)
        (checkpoints.root / JOB_FOLDER).copy_to(LocalPlace(home / "partial"))
        (home / "partial").rename(home / JOB_FOLDER)
    group.gather(None)
    yield dataclasses.replace(job, folder=home / JOB_FOLDER)
    group.gather(None)
    if is_first:
        shutil.rmtree(home, ignore_errors=True)


def _work(config: dict[str, Any]) -> None:
    """A worker reports its own failure, which no restart would cure. Raising then makes Ray Train end the others."""
    mailbox = config["mailbox"]
    group = RayProcessGroup(mailbox, halves=config["job"].settings.exchange_precision == "bfloat16")
    mailbox.post.remote({"node": group.node})
    try:
        with _on_this_node(config["job"], config["checkpoints"], group) as job:
            loop.train(job, config["checkpoints"], config["log"], group)
    except (PeerLost, RayError):
        raise
    except Diverged as error:
        ray.get(mailbox.error.remote(error))
    except Exception as error:
        if not isinstance(reported := error, FerruleError):
            reported = Fail(f"worker {group.rank} failed: {type(error).__name__}: {error}")
            reported.add_note(traceback.format_exc())
        ray.get(mailbox.error.remote(reported))
        raise
    barrier()  # The first worker owns the rendezvous, which the others may still be reading from.


class _Mapper:
    """Ferrule's own errors come back as results, since Ray would bury them in its tracebacks."""

    def __init__(self, make: Callable[[int], Callable[[str], Any]], threads: int) -> None:
        self._function = functools.cache(functools.partial(make, threads))

    def __call__(self, row: dict[str, Any]) -> dict[str, str]:
        try:
            return {"result": json.dumps([self._function()(row["item"]), None])}
        except FerruleError as error:
            return {"result": json.dumps([None, str(error)])}


class RayCluster:
    def __init__(self, settings: Settings, threads: int, *, may_grow: bool) -> None:
        self._settings = settings
        self._capacity = Capacity(settings, threads, may_grow=may_grow)

    def map(self, make: Callable[[int], Callable[[str], Any]], items: Sequence[str]) -> Iterator[Any]:
        """On Ray Data, in order. Each worker calls `make` once, with its threads. Results are JSON."""
        import ray.data

        workers, threads = self._capacity.wait(functools.partial(print, file=sys.stderr), bool)
        context = ray.data.DataContext.get_current().copy()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        with ray.data.DataContext.current(context):
            results = ray.data.from_items(
                [{"item": item} for item in items], override_num_blocks=min(len(items), _MOST_BLOCKS)
            ).map(
                _Mapper,
                fn_constructor_args=(make, threads),
                compute=ray.data.ActorPoolStrategy(size=min(workers, len(items))),
                num_cpus=threads,
                num_gpus=self._capacity.gpus,
            )
        try:
            for row in results.iter_rows():
                result, error = json.loads(row["result"])
                if error is not None:
                    raise Fail(error)
                yield result
        except RayError as error:
            raise Fail(f"Ray Data gave up: {str(error).strip().splitlines()[-1]}") from None

    def run(
        self,
        job: Job,
        checkpoints: Checkpoints,
        log: Place,
        show: Callable[[dict[str, Any]], None],
        is_stopping: Callable[[], bool],
    ) -> None:
        """Workers start again from the latest checkpoint when one dies, a node gets notice, or more of them fit."""

        def say(text: str) -> None:
            show({"note": text})

        if not isinstance(checkpoints.root, LocalPlace):
            LocalPlace(job.folder).copy_to(checkpoints.root / JOB_FOLDER)
        restarts = 0
        while not is_stopping():
            workers, threads = self._capacity.wait(say, is_stopping)
            if not workers:
                return
            config = {"job": job.with_settings(threads=threads), "checkpoints": checkpoints, "log": log}
            attempt = _Attempt(config, workers, self._capacity.gpus)
            failure = attempt.run(show, is_stopping)
            if failure is None and not attempt.is_regrouping:
                return
            if failure is not None and not attempt.is_regrouping:
                if (restarts := restarts + 1) > self._settings.max_restarts:
                    raise Fail(f"Ray gave up after {restarts - 1} restarts. Use --resume to go on. {failure}")
                say("A worker died.")


class _Attempt:
    """One group of workers, from their start to their end."""

    def __init__(self, config: dict[str, Any], workers: int, gpus: int) -> None:
        self._config = config
        self._settings: Settings = config["job"].settings
        self._workers = workers
        self._gpus = gpus
        self._nodes: set[str] = set()
        self._started_at: float | None = None
        self._watched_at = 0.0
        self._for_more: Request | None = None
        self.is_regrouping = False

    def _trainer(self, mailbox: Any, folder: str) -> DataParallelTrainer:
        """Ray Train keeps only its own notes in `folder`, on this node."""
        return DataParallelTrainer(
            _work,
            train_loop_config={"mailbox": mailbox, **self._config},
            scaling_config=ray.train.ScalingConfig(
                num_workers=self._workers,
                use_gpu=bool(self._gpus),
                resources_per_worker={"CPU": self._settings.threads},
            ),
            run_config=ray.train.RunConfig(
                name=f"ferrule-{self._config['checkpoints'].run}",
                storage_path=folder,
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
            ),
        )

    def _reason_to_regroup(self) -> str | None:
        now = time.monotonic()
        if self._started_at is None or now < self._watched_at + _WATCH_SECONDS:
            return None
        self._watched_at = now
        if self._nodes & leaving_nodes():
            return "A node is about to be taken away."
        if self._for_more is None:
            self._for_more = Request(self._settings.workers - self._workers, self._settings.threads, self._gpus)
        if now > self._started_at + _SHORTEST_RUN_SECONDS and self._for_more.granted():
            return "The cluster has room for more workers."
        return None

    def _withdraw_request(self) -> None:
        if self._for_more is not None:
            self._for_more.close()

    def run(self, show: Callable[[dict[str, Any]], None], is_stopping: Callable[[], bool]) -> Exception | None:
        """Raises a worker's own error, and returns Ray's."""
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(_Mailbox).remote()
        done: Future[Exception | None] = Future()
        with contextlib.ExitStack() as stack:
            stack.callback(self._withdraw_request)
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            # On the main thread, Ray Train would take Ctrl-C and abort without a checkpoint.
            Thread(target=_fit, args=(self._trainer(mailbox, folder), done), daemon=True).start()
            is_done = False
            while not is_done:
                is_done = bool(wait([done], POLL_SECONDS).done)
                if not (is_done or self.is_regrouping) and (reason := self._reason_to_regroup()):
                    self.is_regrouping = True
                    show({"note": f"{reason} Saving a checkpoint after this step."})
                for event in ray.get(mailbox.collect.remote(is_stopping() or self.is_regrouping)):
                    if "node" in event:
                        self._nodes.add(event["node"])
                    else:
                        self._started_at = self._started_at or time.monotonic()
                        show(event)
        for error in ray.get(mailbox.error.remote()):
            raise error
        return done.result()


def _fit(trainer: DataParallelTrainer, done: Future[Exception | None]) -> None:
    try:
        trainer.fit()
    except Exception as error:
        done.set_result(error)
    else:
        done.set_result(None)
