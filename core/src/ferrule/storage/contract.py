"""What the plan cache asks of a provider."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import Any

from ferrule.providers.contract import Executable, Provider


class StoringProvider(Provider):
    @property
    @abc.abstractmethod
    def plan_folder(self) -> Path | None:
        """None if plans are not to be kept."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """All that decides what `compile` makes, besides the graph, the options and the plugin's own source."""

    @abc.abstractmethod
    def store(self, executable: Executable) -> Any:
        """Data that the codec takes. May raise `Unstorable`."""

    @abc.abstractmethod
    def restore(self, data: Any) -> Executable:
        """Its arrays are read-only, and may be mapped from a file."""
