"""Finds out how many workers a cluster can take, by asking for them. An autoscaler sees what is asked for."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

import ray
from ray._private.state import state as cluster_state
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from ferrule.errors import Fail
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.sizing import needs_gpu

POLL_SECONDS = 0.2
_SETTLE_SECONDS = 5  # How long the resources of workers that have just ended may take to come free.
_REMINDER_SECONDS = 60


def leaving_nodes() -> set[str]:
    """Those that have had notice of a preemption, or that an autoscaler is taking away."""
    return set(cluster_state.get_draining_nodes())


class Request:
    """For room for some workers, each on its own. It holds what it gets until it is closed."""

    def __init__(self, count: int, threads: int, gpus: int) -> None:
        bundle: dict[str, float] = {"CPU": threads, "GPU": gpus}
        self._groups = [placement_group([bundle]) for _ in range(count)]

    def granted(self) -> int:
        return sum(placement_group_table(group)["state"] == "CREATED" for group in self._groups)

    def close(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())


class Capacity:
    """With no `threads`, the workers share out the free cores. A cluster that cannot grow must have room at once."""

    def __init__(self, settings: Settings, threads: int, *, may_grow: bool) -> None:
        self._settings = settings
        self._threads = threads
        self._may_grow = may_grow
        self._fewest = settings.min_workers or settings.workers
        self.gpus = int(needs_gpu(settings))
        if not may_grow and self._room(ray.cluster_resources(), threads) < self._fewest:
            raise Fail(f"{self._shortage()}. Ask for fewer workers or threads.")

    def _nodes(self) -> list[dict[str, float]]:
        leaving = leaving_nodes()
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return [node["Resources"] for node in nodes if node["Alive"] and node["NodeID"] not in leaving]

    def _room(self, resources: dict[str, float], threads: int) -> int:
        by_cpus = resources.get("CPU", 0) // (threads or 1)
        return int(min(by_cpus, resources.get("GPU", 0)) if self.gpus else by_cpus)

    def _shortage(self) -> str:
        have = ", ".join(f"{node.get('CPU', 0):g} CPUs and {node.get('GPU', 0):g} GPUs" for node in self._nodes()[:8])
        free = ray.available_resources()
        return (
            f"the job needs {self._fewest} workers with {self._threads or 1} CPUs and {self.gpus} GPUs each; "
            f"the nodes have {have}, of which {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs are free"
        )

    def wait(self, say: Callable[[str], None], is_stopping: Callable[[], bool]) -> tuple[int, int]:
        """How many workers can start, and with how many threads. None do if the job is stopped meanwhile."""
        settings = self._settings
        began = time.monotonic()
        reminder = 0.0
        with contextlib.closing(Request(settings.workers, self._threads or 1, self.gpus)) as request:
            while (count := request.granted()) < settings.workers:
                waited = time.monotonic() - began
                if is_stopping():
                    return 0, 0
                if waited > _SETTLE_SECONDS:
                    if count >= self._fewest:
                        say(f"The cluster has room for {count} of {settings.workers} workers. Going on with those.")
                        break
                    if waited > settings.cluster_timeout or not self._may_grow:
                        raise Fail(
                            f"after {waited:.0f} s, {self._shortage()}. Ask for fewer workers or threads, "
                            "give --min-workers, add nodes, or wait longer with --cluster-timeout."
                        )
                    if waited > reminder:
                        say(f"Waiting up to {settings.cluster_timeout - waited:.0f} s for nodes: {self._shortage()}")
                        reminder = waited + _REMINDER_SECONDS
                time.sleep(POLL_SECONDS)
        return count, self._threads or (1 if self.gpus else self._shared_cores(count))

    def _shared_cores(self, workers: int) -> int:
        time.sleep(2 * POLL_SECONDS)  # The nodes report what the request has given back.
        nodes = self._nodes()
        free = ray.available_resources()
        threads = 1
        while min(sum(self._room(node, threads + 1) for node in nodes), self._room(free, threads + 1)) >= workers:
            threads += 1
        return threads
