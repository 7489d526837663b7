from __future__ import annotations

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ferrule.cli.common import echo, echo_table, feed_options, make_feed, open_session, session_options


@dataclass
class Total:
    microseconds: float = 0
    flops: int = 0
    bytes: int = 0


@click.command("profile")
@session_options
@feed_options
@click.option("-n", "--runs", type=click.IntRange(1), default=5, show_default=True, help="Runs to average over.")
@click.option("--top", type=click.IntRange(1), default=15, show_default=True, help="How many lines to print.")
@click.option("--by", type=click.Choice(["node", "op"]), default="node", help="A line for each node or operator.")
@click.option("--trace", type=click.Path(dir_okay=False), help="Also save a Chrome trace, which Perfetto opens.")
def command(
    files: list[str], sizes: list[str], seed: int, runs: int, top: int, by: str, trace: str | None, **how: Any
) -> None:
    """Show the kernels that take the most time."""
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(**how, enable_profiling=True, profile_file_prefix=f"{folder}/profile")
        feed = make_feed(session._engine.interface, files, sizes, seed)
        for _ in range(runs + 1):
            session.run(None, feed)
        path = session.end_profiling()
        entries = json.loads(Path(path).read_text("utf-8"))
        if trace is not None:
            shutil.copyfile(path, trace)
    starts = [position for position, entry in enumerate(entries) if entry["cat"] == "Session"]
    entries = entries[starts[min(2, len(starts) - 1)] :]  # Without the load, and the first run, which warms up.
    totals: dict[tuple[str, str, str], Total] = {}
    for entry, following in zip(entries, [*entries[1:], None], strict=True):
        is_opaque = entry["cat"] == "Segment" and (following is None or following["cat"] != "Node")
        if entry["cat"] == "Node" or is_opaque:
            details = entry["args"]
            where = f"{details['provider']} {details.get('kind', '')}".strip()
            key = (entry["name"] if by == "node" or is_opaque else "", details.get("op_name", ""), where)
            total = totals.setdefault(key, Total())
            total.microseconds += entry["dur"]
            total.flops += details.get("flops", 0)
            total.bytes += details.get("bytes", 0)
    whole = sum(total.microseconds for total in totals.values()) or 1
    rows = [("ms", "share", "GFLOP/s", "GB/s", "operator", "runs on", "node")]
    for (name, op, where), total in sorted(totals.items(), key=lambda item: -item[1].microseconds)[:top]:
        spent = total.microseconds
        flops, traffic = (f"{work / spent / 1e3:.1f}" if work and spent else "-" for work in (total.flops, total.bytes))
        rows.append((f"{spent / runs / 1e3:.3f}", f"{spent / whole:.1%}", flops, traffic, op, where, name))
    echo_table(rows, right=range(4))
    echo(f"{whole / runs / 1e3:.3f} ms a run in all kernels, over {runs} runs")
