from __future__ import annotations

import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

import click

from ferrule.cli.common import echo, feed_options, make_feed, open_session, session_options
from ferrule.errors import FallbackWarning, FerruleError


@click.command("explain")
@session_options
@feed_options
@click.option("--html", type=click.Path(dir_okay=False), help="Write one self-contained page, and print the summary.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
def command(files: list[str], sizes: list[str], seed: int, html: str | None, as_json: bool, **how: Any) -> None:
    """Show what was fused, where each node runs and why, and each copy."""
    warnings.filterwarnings("ignore", "[0-9]+ of [0-9]+ nodes fall back", FallbackWarning)
    session = open_session(**how)
    found = session.explain()
    if files or sizes:
        found = session.explain(make_feed(session._engine.interface, files, sizes, seed))
    elif not found.is_complete:
        try:
            found = session.explain(make_feed(session._engine.interface, files, sizes, seed))
        except FerruleError as error:
            warnings.warn(f"the model did not run on random inputs: {error}", stacklevel=1)
            found = session.explain()
    if html is not None:
        Path(html).write_text(found.html(), "utf-8", "replace")
    if as_json:
        echo(json.dumps(dataclasses.asdict(found), indent=1))
    else:
        echo(found if html is None else "\n".join([*found.summary(), f"wrote {html}"]))
