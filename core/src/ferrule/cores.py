"""How many threads are worth running."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from pathlib import Path


@functools.cache
def usable_cores() -> int:
    """One for each physical core that this process may use, within its container's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    count = len(allowed)
    with contextlib.suppress(OSError):
        count = len(
            {Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list").read_text() for n in allowed}
        )
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count
