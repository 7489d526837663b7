from __future__ import annotations

import json
import time
from typing import Any

import click
import numpy as np

from ferrule.cli.common import echo, feed_options, make_feed, open_session, session_options


@click.command("bench")
@session_options
@feed_options
@click.option("--seconds", type=click.FloatRange(0), default=2.0, show_default=True, help="How long to measure.")
@click.option("-n", "--runs", type=click.IntRange(1), help="Measure exactly this many runs instead.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(
    files: list[str], sizes: list[str], seed: int, seconds: float, runs: int | None, as_json: bool, **how: Any
) -> None:
    """Time the loading of a model, its first run and its later runs."""
    start = time.perf_counter()
    session = open_session(**how)
    load = time.perf_counter() - start
    feed = make_feed(session._engine.interface, files, sizes, seed)

    def timed() -> float:
        start = time.perf_counter()
        session.run(None, feed)
        return time.perf_counter() - start

    first = timed()
    deadline = time.perf_counter() + seconds
    times = [timed()]
    while len(times) < (runs or 3) or (runs is None and time.perf_counter() < deadline):
        times.append(timed())
    fastest, median, p90 = 1e3 * np.percentile(times, [0, 50, 90])
    if as_json:
        figures = {"load": 1e3 * load, "first": 1e3 * first, "min": fastest, "median": median, "p90": p90}
        echo(json.dumps({"runs": len(times), **{f"{name}_ms": figure for name, figure in figures.items()}}))
    else:
        echo(f"providers  {', '.join(session.get_providers())}")
        echo(f"load       {1e3 * load:.0f} ms\nfirst run  {1e3 * first:.3f} ms")
        echo(f"median     {median:.3f} ms  (fastest {fastest:.3f}, 90% under {p90:.3f}; {len(times)} runs)")
