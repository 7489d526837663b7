"""Settings and facts of the whole process."""

from __future__ import annotations

import logging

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
