"""`ferrule finetune` and `ferrule classify`."""

from __future__ import annotations

import dataclasses
import itertools
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from ferrule.cli.common import parse_provider, provider_option
from ferrule_ep_training.settings import Settings

_INTERRUPTED_STATUS = 130  # As a shell reports Ctrl-C.
_BATCH = 256  # Texts that are classified at once.


def _only_once(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """click would keep the last, and a user who names two columns or folders means both."""
    if len(set(values)) > 1:
        raise click.BadParameter(f"it takes one value, but was given {' and '.join(map(repr, values))}")
    return values[0] if values else None


def _options_from_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    for field in reversed(dataclasses.fields(Settings)):
        kind = field.metadata["kind"]
        form: dict[str, Any]
        if kind is bool:
            form = {"is_flag": True}
        elif kind is list:
            form = {"multiple": True}
        elif field.name.endswith("_column"):
            form = {"multiple": True, "callback": _only_once}
        else:
            form = {"type": click.Choice(kind) if isinstance(kind, tuple) else kind, "default": field.default}
        flag = f"--{field.name.replace('_', '-')}"
        command = click.option(flag, help=field.metadata["help"], show_default=bool(field.default), **form)(command)
    return command


@click.command("finetune")
@click.argument("model")
@click.option(
    "--data",
    required=True,
    multiple=True,
    metavar="FILE",
    help="CSV, TSV, JSON Lines, JSON, Parquet or plain text. Repeat it for several files.",
)
@click.option(
    "--out",
    required=True,
    multiple=True,
    callback=_only_once,
    metavar="DIR",
    help="The folder for checkpoints and the result.",
)
@click.option("--eval-data", multiple=True, metavar="FILE", help="What to evaluate on, in place of a held-out share.")
@click.option("--resume", is_flag=True, help="Go on from the latest checkpoint in DIR.")
@click.option("--overwrite", is_flag=True, help="Replace the job or the result in DIR.")
@_options_from_settings
def finetune(
    model: str,
    data: tuple[str, ...],
    eval_data: tuple[str, ...],
    out: str,
    resume: bool,
    overwrite: bool,
    **settings: Any,
) -> None:
    """Fine-tune a model on text. MODEL is an ONNX file or folder, or a Hugging Face name or folder."""
    from ferrule_ep_training.models.config import PAIRS_KEY
    from ferrule_ep_training.trainer import Interrupted, Trainer

    try:
        result = Trainer(model, data, out, eval_data=eval_data or None, **settings).fit(
            resume=resume, overwrite=overwrite
        )
    except Interrupted as stopped:
        click.echo(stopped, err=True)
        sys.exit(_INTERRUPTED_STATUS)
    scores = "".join(f", {name} {score:.4f}" for name, score in result.evaluation.items() if score is not None)
    click.echo(f"Wrote {Path(out) / result.model.name}: step {result.step}{scores}")
    if result.task == "classification":
        takes_pairs = json.loads(result.model.with_name("config.json").read_bytes()).get(PAIRS_KEY)
        texts = "'some text' 'its pair'" if takes_pairs else "'some text'"
        click.echo(f"Try it: ferrule classify {shlex.quote(out)} {texts}")
    elif result.task is not None:
        click.echo(f"Try it: ferrule generate {shlex.quote(out)} --prompt 'some text'")


@click.command("classify")
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("texts", nargs=-1)
@click.option("--top", type=click.IntRange(1), default=1, help="How many labels to show for each text.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each text.")
@provider_option
def classify(model: Path, texts: tuple[str, ...], top: int, as_json: bool, providers: list[str]) -> None:
    """Print the likeliest label of each of TEXTS, or of each line of the standard input.

    A model that was trained on pairs takes TEXTS two at a time, or lines of two texts with a tab between them.
    """
    from ferrule_ep_training.classifier import Classifier

    classifier = Classifier(model, [parse_provider(provider) for provider in providers])
    samples = _samples(texts, takes_pairs=classifier.takes_pairs)
    while batch := list(itertools.islice(samples, 1 if not texts and sys.stdin.isatty() else _BATCH)):
        batch = [[text.encode("utf-8", "replace").decode() for text in sample] for sample in batch]
        for sample, row in zip(batch, classifier.probabilities(batch), strict=True):
            best = {classifier.labels[n]: float(row[n]) for n in (-row).argsort()[:top]}
            plain = "\t".join(f"{name if name.isprintable() else ascii(name)}\t{p:.3f}" for name, p in best.items())
            named = dict(zip(("text", "text_pair"), sample, strict=False))
            click.echo(json.dumps({**named, "labels": best}) if as_json else plain)


def _samples(texts: tuple[str, ...], *, takes_pairs: bool) -> Iterator[list[str]]:
    width = 2 if takes_pairs else 1
    if len(texts) % width:
        raise click.UsageError("this model classifies pairs, so give the texts two at a time")
    yield from (list(texts[start : start + width]) for start in range(0, len(texts), width))
    for number, line in enumerate(() if texts else sys.stdin, 1):
        text = line.rstrip("\r\n")
        sample = text.split("\t") if takes_pairs else [text]
        if len(sample) != width:
            raise click.UsageError(
                f"this model classifies pairs, but line {number} is not two texts with a tab between"
            )
        yield sample
