"""What a worker needs of the others, and of the process that the user sees."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ferrule.providers import Device, Exchange


class ProcessGroup:
    """A lone worker. All workers make the same calls in the same order, except `publish`."""

    rank = 0
    size = 1

    def __init__(self, publish: Callable[[dict[str, Any]], None], is_stopping: Callable[[], bool]) -> None:
        self.publish = publish
        self.is_stopping = is_stopping

    def gather(self, item: Any) -> list[Any]:
        """Every worker's small `item`, by rank."""
        return [item]

    def exchange(self, device: Device | None) -> Exchange | None:
        return None

    def store(self, folder: Path, write: Callable[[Path], None]) -> None:
        """Have `write` put this worker's files of a checkpoint in `folder`, and wait until all workers' are there."""
        folder.mkdir(parents=True, exist_ok=True)
        write(folder)
