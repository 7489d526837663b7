"""Starts a private Ray, or joins a cluster."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

from ferrule.errors import Fail
from ferrule.toolkit import usable_cores
from ferrule_ep_training.settings import Settings

if TYPE_CHECKING:
    from ferrule_ep_training.cluster.ray_cluster import RayCluster

_SPANS_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Only a private Ray gets these. On any other, they would keep the nodes from reaching each other.
_PRIVATE = {
    _SPANS_MACHINES: "0",  # On Linux too, this keeps Ray on loopback.
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_free_objects_batch_size": "1",  # Or the object store keeps a hundred spent pieces of buckets.
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy program starves the job.
}
_CONNECT_SECONDS = 10
_LONGEST_TEMPORARY_FOLDER = 39  # Bytes. Ray's sockets lie deep inside it, and the path of one may have 107.


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray that starts in here listens on 127.0.0.1 and contacts no other address. A later one is as usual.

    Whatever its settings, Ray's API server asks cloud metadata services where it runs. So it is not started.
    """
    was_imported = "ray" in sys.modules
    try:
        with mock.patch.dict(os.environ, _PRIVATE | _room_for_sockets()):
            from ray._private import ray_constants, services

            with (
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
                mock.patch.object(services, "start_api_server", lambda *_, **__: (None, None)),
            ):
                yield
    finally:
        if not was_imported and (constants := sys.modules.get("ray._private.ray_constants")):  # It has read ours.
            constants.ENABLE_RAY_CLUSTER = constants.env_bool(_SPANS_MACHINES, not constants.IS_WINDOWS_OR_OSX)  # type: ignore[attr-defined]


def _starting_apart() -> contextlib.AbstractContextManager[object]:
    """Ray's processes get groups of their own, so they outlast a SIGTERM to the job's group until it has saved.

    That needs Linux, which still ends them with the driver.
    """
    from ray._private import services, utils

    if sys.platform != "linux" or not utils.detect_fate_sharing_support():  # type: ignore[no-untyped-call]
        return contextlib.nullcontext()
    return mock.patch.object(services, "ConsolePopen", functools.partial(services.ConsolePopen, start_new_session=True))


def _room_for_sockets() -> dict[str, str]:
    is_deep = len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_TEMPORARY_FOLDER
    return {"RAY_TMPDIR": "/tmp"} if is_deep and sys.platform == "linux" and "RAY_TMPDIR" not in os.environ else {}


def _require_listener(address: str, origin: str) -> None:
    """Ray itself would try for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address.startswith(("http", "ray://")) or (address != "auto" and not port.isdecimal()):
        raise Fail(f"the address '{address}'{origin} must be 'auto', or the head's HOST:PORT, whose usual port is 6379")
    if address != "auto":
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise Fail(f"no Ray cluster answers at {address}{origin}: {error}") from None


@contextlib.contextmanager
def connect(settings: Settings) -> Iterator[RayCluster]:
    """A Ray that the program has already started or joined is used as it is, and left running."""
    address = settings.address or os.environ.get("RAY_ADDRESS") or "local"
    is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    is_private = address == "local" and not is_running
    threads = settings.threads
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"address": address, "log_to_driver": False, "logging_level": logging.ERROR}
        if is_private:
            stack.enter_context(loopback_only())
            stack.enter_context(_starting_apart())
            threads = threads or max(usable_cores() // settings.workers, 1)
            options |= {"num_cpus": threads * settings.workers, "include_dashboard": False}
            options["resources"] = {"TPU": 0}  # Looking for TPUs can ask a metadata service too.
        elif not is_running:
            _require_listener(address, "" if settings.address else " (from RAY_ADDRESS; --address local ignores it)")
        import ray

        if not is_running:
            try:
                ray.init(**options)
            except Exception as error:  # Ray raises many kinds.
                doing = "start Ray" if is_private else f"join the Ray cluster at {address}"
                raise Fail(f"cannot {doing}: {error}") from None
            stack.callback(ray.shutdown)
        from ferrule_ep_training.cluster.ray_cluster import RayCluster

        yield RayCluster(settings, threads, may_grow=not is_private)
