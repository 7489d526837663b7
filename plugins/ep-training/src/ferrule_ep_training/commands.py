"""`ferrule finetune` and `ferrule classify`."""

from __future__ import annotations

import dataclasses
import itertools
import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ferrule.cli.common import parse_provider, provider_option
from ferrule_ep_training.settings import Settings


def _options_from_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    for field in reversed(dataclasses.fields(Settings)):
        kind, flag = field.metadata["kind"], f"--{field.name.replace('_', '-')}"
        form: dict[str, Any] = {"is_flag": True} if kind is bool else {"multiple": True} if kind is list else {}
        form = form or {"type": click.Choice(kind) if isinstance(kind, tuple) else kind, "default": field.default}
        command = click.option(flag, help=field.metadata["help"], show_default=bool(field.default), **form)(command)
    return command


@click.command("finetune")
@click.argument("model")
@click.option("--data", required=True, metavar="FILE", help="CSV, TSV, JSON Lines, JSON, Parquet or plain text.")
@click.option("--out", required=True, metavar="DIR", help="The folder for checkpoints and the result.")
@click.option("--eval-data", metavar="FILE", help="What to evaluate on, in place of a held-out share.")
@click.option("--resume", is_flag=True, help="Go on from the latest checkpoint in DIR.")
@click.option("--overwrite", is_flag=True, help="Replace the job or the result in DIR.")
@_options_from_settings
def finetune(model: str, data: str, out: str, resume: bool, overwrite: bool, **settings: Any) -> None:
    """Fine-tune a model on text. MODEL is an ONNX file or folder, or a Hugging Face name or folder."""
    from ferrule_ep_training.trainer import Interrupted, Trainer

    try:
        result = Trainer(model, data, out, **settings).fit(resume=resume, overwrite=overwrite)
    except Interrupted as stopped:
        click.echo(stopped, err=True)
        sys.exit(130)
    scores = "".join(f", {name} {score:.4f}" for name, score in result.evaluation.items() if score is not None)
    click.echo(f"Wrote {Path(out) / result.model.name}: step {result.step}{scores}")
    if result.task is not None:
        command = "classify {} 'some text'" if result.task == "classification" else "generate {} --prompt 'some text'"
        click.echo(f"Try it: ferrule {command.format(shlex.quote(out))}")


@click.command("classify")
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("texts", nargs=-1)
@click.option("--top", type=click.IntRange(1), default=1, help="How many labels to show for each text.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each text.")
@provider_option
def classify(model: Path, texts: tuple[str, ...], top: int, as_json: bool, providers: list[str]) -> None:
    """Print the likeliest label of each of TEXTS, or of each line of the standard input."""
    from ferrule_ep_training.classifier import Classifier

    classifier = Classifier(model, [parse_provider(provider) for provider in providers])
    lines = iter(texts) if texts else (line.rstrip("\r\n") for line in sys.stdin)
    while batch := list(itertools.islice(lines, 1 if not texts and sys.stdin.isatty() else 256)):
        batch = [text.encode("utf-8", "replace").decode() for text in batch]
        for text, row in zip(batch, classifier.probabilities(batch), strict=True):
            best = {classifier.labels[n]: float(row[n]) for n in (-row).argsort()[:top]}
            plain = "\t".join(f"{name if name.isprintable() else ascii(name)}\t{p:.3f}" for name, p in best.items())
            click.echo(json.dumps({"text": text, "labels": best}) if as_json else plain)
