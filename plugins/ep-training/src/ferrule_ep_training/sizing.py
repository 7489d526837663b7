"""Fits a job to its workers: how much memory each needs, what they must split, and which device each takes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil  # type: ignore[import-untyped]

import ferrule
from ferrule.cli.common import parse_provider
from ferrule.errors import FerruleError, InvalidArgument
from ferrule.runtime import Runtime
from ferrule_ep_training.job import Job
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.optimizer import OPTIMIZERS
from ferrule_ep_training.step.passes import Passes
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.state import FLOAT_BYTES
from ferrule_ep_training.step.worker import arrange

GIB = 1 << 30
_PROCESS_BYTES = 0.4 * GIB  # Python, the compiler, the tokenizer and Ray.
_USABLE = 0.9  # Of a machine's memory.
_BUCKETS_IN_FLIGHT = 4  # Beside the largest and its gradients.
_ACTIVATION_SLACK = 2  # A freed buffer seldom fits the next value. Measured jobs took 1.3 to 1.9 times the live bytes.
_SURELY_FITS = 32  # A worker with this many times the model's bytes is not worth an estimate.
_MOST_WORKERS = 4096
_DEFAULT_RANK = 8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_QUERY_SECONDS = 30


class Footprint:
    """What a worker of this job needs, by the formula in the manual."""

    def __init__(self, job: Job, activations: int | None = None) -> None:
        self.job = job
        self._network = job.network()
        self._start = self._network.at_start() if job.task_class.compares_with_start else None
        self.activations = self._measure() if activations is None else activations

    def _measure(self) -> int:
        """For the largest micro-batch that the longest examples can make."""
        job = self.job
        examples = job.examples()
        training = job.split()[0]
        longest = training[np.argsort(-examples.lengths[training], kind="stable")[: len(job.order().batch(1))]]
        task = job.task(self._network.model)
        passes = Passes(Runtime(threads=1), self._network, task, job.settings)
        piece = max(passes.pieces(examples.lengths[longest]), key=lambda x: len(x) * examples.lengths[longest[x]].max())
        return _ACTIVATION_SLACK * passes.activation_bytes(task.batch(examples, longest[piece]))

    def parts(self, workers: int, shard: str) -> dict[str, float]:
        settings = self.job.settings
        trained, frozen = arrange(self._network, self._start, settings, workers)
        owners = workers if shard == "parameters" else 1
        trained_bytes, frozen_bytes = (x.shard_size * workers * FLOAT_BYTES for x in (trained, frozen))
        largest = [max((x.part for x in y.all), default=0) * workers * FLOAT_BYTES for y in (trained, frozen)]
        in_flight = max(2 * largest[0], largest[1]) + _BUCKETS_IN_FLIGHT * settings.bucket_size * 2**20
        return {
            "weights": (trained_bytes + frozen_bytes) / owners,
            "gradients": trained_bytes / owners,
            "optimizer": trained_bytes * OPTIMIZERS[settings.optimizer][1] / workers,
            "gathered layers": in_flight if owners > 1 else 0,
            "activations": self.activations,
            "the process": _PROCESS_BYTES,
        }

    def total(self, workers: int, shard: str) -> float:
        return sum(self.parts(workers, shard).values())

    def choose(self, workers: int, room: float) -> str:
        """The least sharding that fits, or else the one that needs the least."""
        if self.job.settings.shard != "auto":
            return self.job.settings.shard
        return min(("optimizer", "parameters"), key=lambda shard: max(self.total(workers, shard), room))

    def describe(self, workers: int, shard: str) -> str:
        parts = {name: size / GIB for name, size in self.parts(workers, shard).items() if size}
        shares = ", ".join(f"{name} {size:.2f}" for name, size in parts.items())
        return f"about {sum(parts.values()):.1f} GiB for each worker ({shares})"

    def refusal(self, workers: int, room: float) -> str | None:
        """Why the job does not fit, and what each remedy would make of it."""
        settings = self.job.settings
        shard = self.choose(workers, room)
        if (needed := self.total(workers, shard)) <= room:
            return None
        remedies = {}
        counts = itertools.takewhile(_MOST_WORKERS.__ge__, (workers << n for n in itertools.count()))
        if (enough := next((n for n in counts if self.total(n, "parameters") <= room), None)) is not None:
            remedies[f"--workers {enough} --shard parameters, with as much memory each"] = self.total(
                enough, "parameters"
            )
        lora = {"lora": settings.lora or _DEFAULT_RANK}
        changes: dict[str, dict[str, object]] = {
            "--recompute": {"recompute": True},
            f"--micro-batch-tokens {settings.micro_batch_tokens // 4 or 1}": {
                "micro_batch_tokens": settings.micro_batch_tokens // 4 or 1
            },
            f"--lora {lora['lora']}": {**lora},
            f"--lora {lora['lora']} --frozen-weights 4bit": {**lora, "frozen_weights": "4bit"},
        }
        for flags, change in changes.items():
            if dataclasses.replace(settings, **change) != settings:  # type: ignore[arg-type]
                with contextlib.suppress(FerruleError):  # Not every model takes adapters.
                    other = Footprint(self.job.with_settings(**change), self.activations if "lora" in change else None)
                    remedies[flags] = other.total(workers, shard)
        lines = "".join(f"\n  {flags}: {size / GIB:.1f} GiB" for flags, size in remedies.items() if size < needed)
        return (
            f"the job needs {self.describe(workers, shard)}, but a worker has {room / GIB:.1f} GiB. "
            f"{'These would help:' if lines else 'Use a larger machine.'}{lines}\n"
            "If a worker has more than that, say so with --worker-memory."
        )


def _host_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No limit is spelled "max".
            limits.append(int(Path(file).read_text()))
    return min(limits)


def _nvidia_bytes() -> int | None:
    """Of the machine's smallest GPU."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        return min(map(int, subprocess.check_output(query, text=True, timeout=_QUERY_SECONDS).split())) << 20
    return None


def needs_gpu(settings: Settings) -> bool:
    return tuple(ferrule.get_manifest(settings.provider.partition(":")[0]).devices) == ("gpu",)


def worker_bytes(settings: Settings, neighbours: int) -> float:
    """For one of so many workers on this machine."""
    if settings.worker_memory is not None:
        return settings.worker_memory * GIB
    return _USABLE * ((needs_gpu(settings) and _nvidia_bytes()) or _host_bytes() / neighbours)


def own_device(settings: Settings, index: int) -> str:
    """The provider for the worker at `index` on its machine. Workers past the last device start again at the first.

    Ray shows a worker that needs a GPU only its own.
    """
    name, options = parse_provider(settings.provider)
    is_chosen = not {"device", "device_id"}.isdisjoint(options)
    if not index or is_chosen or needs_gpu(settings) or "device_id" not in ferrule.get_manifest(name).options:
        return settings.provider
    for count in range(1, index + 1):
        try:
            Runtime([(name, {**options, "device_id": count})], 1)
        except FerruleError:
            index %= count
            break
    return f"{name}:" + ",".join(f"{key}={value}" for key, value in {**options, "device_id": index}.items())


def fitted(job: Job, group: ProcessGroup) -> Job:
    """With this worker's device, and the sharding of all. It refuses a job that cannot fit, before it takes memory."""
    hosts = group.gather(socket.gethostname())
    here = hosts[group.rank]
    room = min(group.gather(worker_bytes(job.settings, hosts.count(here))))
    shard, refusal = group.gather(_decide(job, group.size, room) if group.rank == 0 else None)[0]
    if refusal is not None:
        raise InvalidArgument(refusal)
    return job.with_settings(shard=shard, provider=own_device(job.settings, hosts[: group.rank].count(here)))


def _decide(job: Job, workers: int, room: float) -> tuple[str, str | None]:
    size = sum(math.prod(weight.shape) for weight in job.network().weights.values()) * FLOAT_BYTES
    if _SURELY_FITS * size + _PROCESS_BYTES < room and job.settings.worker_memory is None:
        return "parameters" if job.settings.shard == "parameters" else "optimizer", None
    footprint = Footprint(job)
    return footprint.choose(workers, room), footprint.refusal(workers, room)
