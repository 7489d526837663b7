from __future__ import annotations

import click

import ferrule
from ferrule.cli.common import echo, model_argument, parse_provider, provider_option
from ferrule.diagnosis.check import Obstacle, check, source_location
from ferrule.providers.discovery import HOST, usable_providers

SHOWN_NODES = 10


@click.command("check")
@model_argument
@provider_option
@click.option("--all-nodes", is_flag=True, help=f"List all of an obstacle's nodes, not only the first {SHOWN_NODES}.")
def command(model: str, providers: list[str], all_nodes: bool) -> None:
    """Say, without a run, whether a model works on each provider.

    The exit status is 1 if it does not work on one of them.
    """
    loaded = ferrule.load_model(model)
    names = providers or [plugin.name for plugin in usable_providers()] or [HOST]
    verdicts = [check(loaded, parse_provider(name)) for name in names]
    for verdict in verdicts:
        state = "does not work" if not verdict.works else "works, with fallback" if verdict.obstacles else "works"
        echo(f"{verdict.provider}: {state}")
        for obstacle in verdict.obstacles:
            _show(obstacle, None if all_nodes else SHOWN_NODES)
        if verdict.works and verdict.unchecked:
            echo(f"  The types of {verdict.unchecked} nodes depend on data, so only their operators were checked.")
    if not all(verdict.works for verdict in verdicts):
        raise SystemExit(1)


def _show(obstacle: Obstacle, most: int | None) -> None:
    echo(f"  {obstacle.problem}")
    for node in obstacle.nodes[:most]:
        location = source_location(node)
        echo(f"    node '{node.name}'" + (f", from {location}" if location else ""))
    if most is not None and len(obstacle.nodes) > most:
        echo(f"    and {len(obstacle.nodes) - most} more")
    echo(f"    {obstacle.advice}")
