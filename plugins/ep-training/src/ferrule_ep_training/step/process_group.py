"""What a worker needs of the others, and of the process that the user sees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule.errors import Fail
from ferrule.providers import Device, Exchange


class PeerLost(Fail):
    """Another worker no longer answers. The fault is not this one's, and a restart may cure it."""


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

    def take_sent_bytes(self) -> int | None:
        """Of the tensors that went to the others since the last call, if they are counted."""
        return None

    def exchange(self, device: Device | None) -> Exchange | None:
        return None
