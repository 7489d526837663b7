"""Starts a private Ray, or joins a cluster."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

from ferrule.errors import Fail
from ferrule.toolkit import usable_cores
from ferrule_ep_training.settings import Settings

if TYPE_CHECKING:
    from ferrule_ep_training.cluster.ray_cluster import RayCluster

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TRAIN_METRICS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray on loopback.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy program starves the job.
}
_CONNECT_SECONDS = 10


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that starts in here listens on 127.0.0.1 and contacts no other address.

    Whatever its settings, Ray's API server asks cloud metadata services where it runs. So it is not started.
    """
    with mock.patch.dict(os.environ, _QUIET | _LOCAL):
        from ray._private import ray_constants, services

        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # In case Ray was imported before.
            mock.patch.object(services, "start_api_server", lambda *_, **__: (None, None)),
        ):
            yield


def _require_listener(address: str) -> None:
    """Ray itself would try for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address.startswith(("http", "ray://")) or (address != "auto" and not port.isdecimal()):
        raise Fail(f"the address '{address}' must be 'auto', or the head's HOST:PORT, whose usual port is 6379")
    if address != "auto":
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise Fail(f"no Ray cluster answers at {address}: {error}") from None


@contextlib.contextmanager
def connect(settings: Settings) -> Iterator[RayCluster]:
    """A Ray that the program has already started or joined is used, and left running."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(loopback_only() if settings.address is None else mock.patch.dict(os.environ, _QUIET))
        import ray

        threads = settings.threads
        if not ray.is_initialized():
            options: dict[str, Any] = {"address": settings.address, "log_to_driver": False}
            if settings.address is None:
                threads = threads or max(usable_cores() // settings.workers, 1)
                options |= {"address": "local", "num_cpus": threads * settings.workers, "include_dashboard": False}
                options["resources"] = {"TPU": 0}  # Looking for TPUs can ask a metadata service too.
            else:
                _require_listener(settings.address)
            try:
                ray.init(**options, logging_level=logging.ERROR)
            except Exception as error:  # Ray raises many kinds.
                doing = "start Ray" if settings.address is None else f"join the Ray cluster at {settings.address}"
                raise Fail(f"cannot {doing}: {error}") from None
            stack.callback(ray.shutdown)
        from ferrule_ep_training.cluster.ray_cluster import RayCluster

        yield RayCluster(settings, threads)
