"""Profiles in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from ferrule.errors import Fail
from ferrule.module import Event

MAX_EVENTS = 1_000_000


class Profiler:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._owner = os.getpid()
        self._is_saved = False
        self.start_time_ns = time.time_ns()
        self.origin = time.perf_counter()
        self.entries: list[dict[str, Any]] = []

    def record(self, name: str, start: float, events: Sequence[Event] = ()) -> None:
        """Something that began at `start` has just ended."""
        self._add("Session", name, start, time.perf_counter() - start, {})
        for event in events:
            self._add("Segment", event.name, event.start, event.seconds, {"provider": event.provider})
            at = event.start  # Providers report durations, so kernels are drawn end to end.
            for kernel in event.kernels:
                details = {"op_name": kernel.op, "provider": event.provider, "kind": kernel.kind}
                cost = {"nodes": list(kernel.origins), "flops": int(kernel.flops), "bytes": int(kernel.bytes)}
                self._add("Node", kernel.name, at, kernel.seconds, details | cost)
                at += kernel.seconds

    def _add(self, category: str, name: str, start: float, seconds: float, details: dict[str, Any]) -> None:
        if len(self.entries) < MAX_EVENTS:
            times = {"ts": round((start - self.origin) * 1e6, 3), "dur": round(seconds * 1e6, 3)}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self.entries.append({"cat": category, "name": name, "ph": "X", **times, **place, "args": details})

    def save_if_forgotten(self) -> None:
        if not self._is_saved and os.getpid() == self._owner:
            with contextlib.suppress(Fail):
                self.save()

    def save(self) -> str:
        self._is_saved = True
        moment = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self.start_time_ns // 10**9))
        path = f"{self._prefix}_{moment}_{self.start_time_ns // 1000 % 10**6:06}.json"
        try:
            with open(path, "w", encoding="utf-8") as file:
                json.dump(self.entries, file)
        except OSError as error:
            raise Fail(f"cannot write the profile '{path}': {error.strerror}. Set profile_file_prefix.") from None
        return path
