"""Settings and facts of the whole process."""

from __future__ import annotations

import logging

import ferrule
from ferrule.errors import InvalidArgument
from ferrule.providers.discovery import find_provider, plugins
from ferrule.providers.selection import get_available_providers

_SEVERITIES = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


def get_all_providers() -> list[str]:
    """The installed providers, usable or not."""
    return list(dict.fromkeys(p.manifest.long_name for p in plugins() if p.manifest.kind == "provider"))


def get_device() -> str:
    """Returns "GPU" if a provider has found one, else "CPU"."""
    found = filter(None, map(find_provider, get_available_providers()))
    return "GPU" if any(plugin.devices[0].kind == "gpu" for plugin in found) else "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Set the level of the `ferrule` logger: 0 verbose, 1 info, 2 warning, 3 error, 4 fatal."""
    if severity not in range(len(_SEVERITIES)):
        raise InvalidArgument(f"the severity is {severity!r}, but must be 0, 1, 2, 3 or 4")
    logging.getLogger("ferrule").setLevel(_SEVERITIES[severity])


def get_version_string() -> str:
    return ferrule.__version__


def get_build_info() -> str:
    return f"Ferrule {ferrule.__version__}"


def has_collective_ops() -> bool:
    return False


def set_default_logger_verbosity(verbosity: int) -> None:
    """Changes nothing: there is one verbose level."""


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Changes nothing: sessions always share one pool, and each uses its own `intra_op_num_threads` of it."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Changes nothing: each provider finds its own libraries."""


def disable_telemetry_events() -> None:
    """Changes nothing: Ferrule has no telemetry."""


def enable_telemetry_events() -> None:
    """Changes nothing: Ferrule has no telemetry."""
