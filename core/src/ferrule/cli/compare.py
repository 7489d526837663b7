from __future__ import annotations

import functools
import os
from typing import Any

import click

import ferrule
from ferrule.cli.common import LEVELS, echo, feed_options, make_feed, model_argument, open_session
from ferrule.diagnosis.check import source_location
from ferrule.diagnosis.compare import Finding, Runner, compare, onnxruntime_runner


@click.command("compare")
@model_argument
@click.argument("first", required=False)
@click.argument("second", required=False)
@feed_options
@click.option("--rtol", type=click.FloatRange(0), default=1e-3, show_default=True, help="The relative tolerance.")
@click.option("--atol", type=click.FloatRange(0), default=1e-4, show_default=True, help="The absolute tolerance.")
def command(
    model: str,
    first: str | None,
    second: str | None,
    files: list[str],
    sizes: list[str],
    seed: int,
    rtol: float,
    atol: float,
) -> None:
    """Find the first node where two configurations or two models part, and the first NaN.

    A configuration is `onnxruntime`, or providers joined by `+`, with an optimization level after `@`:
    `cuda+cpu`, `cpu@basic`. By default, the CPU provider is held against its NumPy kernels with no optimization.
    If FIRST is a second model's file, both run in the configuration SECOND.
    The exit status is 1 if an output differs.
    """
    loaded = ferrule.load_model(model)
    feed = make_feed(loaded, files, sizes, seed)
    if first is not None and (first.lower().endswith(".onnx") or os.path.isfile(first)):
        runners = [_runner(path, second or "cpu", feed) for path in (model, first)]
        found = compare(loaded, runners[0], runners[1], rtol, atol, ferrule.load_model(first))
        first, second = model, first
    else:
        first = first or "cpu"
        second = second or "cpu:native=0@none"
        found = compare(loaded, _runner(model, first, feed), _runner(model, second, feed), rtol, atol)
    echo(f"{first} against {second}")
    for name, detail in found.outputs.items():
        echo(f"  {name}: {detail or 'agrees'}")
        if name in found.distances:
            echo(f"    {found.distances[name]}")
    _show("they first part at", found.first_difference)
    for configuration, finding in zip((first, second), found.first_nans, strict=True):
        _show(f"the first NaN under {configuration} is at", finding)
    if any(found.outputs.values()):
        raise SystemExit(1)


def _show(title: str, finding: Finding | None) -> None:
    if finding is not None:
        location = source_location(finding.node) if finding.node else None
        echo(f"{title} {finding}" + (f"\n  from {location}" if location else ""))


def _runner(model: str, configuration: str, feed: dict[str, Any]) -> Runner:
    if configuration in ("onnxruntime", "ort"):
        return onnxruntime_runner(model, feed)
    providers, _, level = configuration.partition("@")
    if (level or "all") not in LEVELS:
        raise click.UsageError(f"the level in {configuration!r} must be one of {', '.join(LEVELS)}")
    session = open_session(model, providers.split("+") if providers else (), level or "all")
    return functools.partial(session.run, input_feed=feed)
