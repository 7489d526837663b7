"""Hands a job to Ray Train, which places the workers and restarts them, and relays their progress."""

from __future__ import annotations

import functools
import json
import logging
import time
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

import ferrule
from ferrule.errors import Fail, FerruleError
from ferrule_ep_training import loop
from ferrule_ep_training.checkpoints import Checkpoints
from ferrule_ep_training.cluster.ray_process_group import RayProcessGroup
from ferrule_ep_training.job import Job
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.worker import Diverged

_POLL_SECONDS = 0.2
_MOST_BLOCKS = 10_000
_RELEASE_SECONDS = 5  # How long the resources of a job that has just ended may take to come free.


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


def _work(config: dict[str, Any]) -> None:
    """Ray restarts the workers after any exception, which cures none of Ferrule's own. After one, they just return."""
    mailbox = config["mailbox"]
    job = config["job"]
    if ray.get(mailbox.error.remote()):
        return
    group = RayProcessGroup(mailbox)
    try:
        if not job.folder.is_dir():
            raise Fail(f"a worker cannot see '{job.folder}'. Choose an output folder that all nodes share.")
        loop.train(job, config["checkpoints"], config["log"], group)
    except FerruleError as error:
        ray.get(mailbox.error.remote(error))
        if not isinstance(error, Diverged):  # The others may be waiting for this worker.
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
    def __init__(self, settings: Settings, threads: int) -> None:
        """Fails at once if the cluster cannot hold the workers. With no `threads`, they share out its free cores."""
        self._settings = settings
        self._threads = threads
        self._gpus = int(tuple(ferrule.get_manifest(settings.provider.partition(":")[0]).devices) == ("gpu",))
        deadline = time.monotonic() + _RELEASE_SECONDS
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        while not self._fits(nodes, free := ray.available_resources(), threads or 1):
            if not self._fits(nodes, ray.cluster_resources(), threads or 1) or time.monotonic() > deadline:
                have = ", ".join(f"{node.get('CPU', 0):g} CPUs and {node.get('GPU', 0):g} GPUs" for node in nodes[:8])
                raise Fail(
                    f"the job needs {settings.workers} workers with {threads or 1} CPUs and {self._gpus} GPUs each; "
                    f"the nodes have {have}, of which {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs are "
                    "free. Ask for fewer workers or threads, or add nodes first."
                )
            time.sleep(_POLL_SECONDS)
        if not threads:
            self._threads = 1
            while not self._gpus and self._fits(nodes, free, self._threads + 1):
                self._threads += 1

    def _fits(self, nodes: list[dict[str, float]], free: dict[str, float], threads: int) -> bool:
        def room(resources: dict[str, float]) -> float:
            by_cpus = resources.get("CPU", 0) // threads
            return min(by_cpus, resources.get("GPU", 0)) if self._gpus else by_cpus

        return min(sum(map(room, nodes)), room(free)) >= self._settings.workers

    def map(self, make: Callable[[int], Callable[[str], Any]], items: Sequence[str]) -> Iterator[Any]:
        """On Ray Data, in order. Each worker calls `make` once, with its threads. Results are JSON."""
        import ray.data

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
                fn_constructor_args=(make, self._threads),
                compute=ray.data.ActorPoolStrategy(size=min(self._settings.workers, len(items))),
                num_cpus=self._threads,
                num_gpus=self._gpus,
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
        log: Path,
        show: Callable[[dict[str, Any]], None],
        is_stopping: Callable[[], bool],
    ) -> None:
        settings = self._settings
        job = job.with_settings(threads=self._threads)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(_Mailbox).remote()
        trainer = DataParallelTrainer(
            _work,
            train_loop_config={"mailbox": mailbox, "job": job, "checkpoints": checkpoints, "log": log},
            scaling_config=ray.train.ScalingConfig(
                num_workers=settings.workers, use_gpu=bool(self._gpus), resources_per_worker={"CPU": self._threads}
            ),
            run_config=ray.train.RunConfig(
                name=checkpoints.run,
                storage_path=str(checkpoints.root),
                failure_config=FailureConfig(
                    max_failures=settings.max_restarts, controller_failure_limit=settings.max_restarts
                ),
            ),
        )
        done: Future[Exception | None] = Future()
        # On the main thread, Ray Train would take Ctrl-C and abort without a checkpoint.
        Thread(target=_fit, args=(trainer, done), daemon=True).start()
        while True:
            is_done = bool(wait([done], _POLL_SECONDS).done)
            for event in ray.get(mailbox.collect.remote(is_stopping())):
                show(event)
            if is_done:
                break
        for error in ray.get(mailbox.error.remote()):
            raise error
        if (failure := done.result()) is not None:
            raise Fail(f"Ray gave up after {settings.max_restarts} restarts. Use --resume to go on. {failure}")


def _fit(trainer: DataParallelTrainer, done: Future[Exception | None]) -> None:
    try:
        trainer.fit()
    except Exception as error:
        done.set_result(error)
    else:
        done.set_result(None)
