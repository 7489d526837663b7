"""`ferrule finetune`, `evaluate`, `predict` and `classify`."""

from __future__ import annotations

import dataclasses
import itertools
import json
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from ferrule.cli.common import parse_provider, provider_option
from ferrule_ep_training.settings import Settings

_INTERRUPTED_STATUS = 130  # As a shell reports Ctrl-C.
_BATCH = 256  # Texts that are classified at once.
_TARGET_COLUMNS = {f"{role}_column" for role in ("label", "completion", "chosen", "rejected", "negative", "verdict")}
# The settings that also bear on using a model.
_FOR_USING = {
    *(field.name for field in dataclasses.fields(Settings) if field.name.endswith("_column")),
    *("task", "quoting", "encoding", "sheet", "skip_bad_rows", "max_length"),
    *("provider", "threads", "micro_batch_tokens"),
}

Command = TypeVar("Command", bound=Callable[..., Any])


def _only_once(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """click would keep the last, and a user who names two columns or folders means both."""
    if len(set(values)) > 1:
        raise click.BadParameter(f"it takes one value, but was given {' and '.join(map(repr, values))}")
    return values[0] if values else None


def _options(names: Collection[str] | None = None) -> Callable[[Command], Command]:
    """One for each of the settings with these names, or for all."""

    def add(command: Command) -> Command:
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
            if names is None or field.name in names:
                flag = f"--{field.name.replace('_', '-')}"
                command = click.option(flag, help=field.metadata["help"], show_default=bool(field.default), **form)(
                    command
                )
        return command

    return add


def _data_option(*, required: bool) -> Callable[[Command], Command]:
    formats = "CSV, TSV, JSON, Parquet, Arrow, a spreadsheet, CoNLL or text; a folder or a glob. It may be repeated."
    return click.option("--data", required=required, multiple=True, metavar="FILE", help=formats)


@click.command("finetune")
@click.argument("model", required=False)
@_data_option(required=False)
@click.option(
    "--out", multiple=True, callback=_only_once, metavar="DIR", help="The folder or URL for checkpoints and the result."
)
@click.option("--eval-data", multiple=True, metavar="FILE", help="What to evaluate on, in place of a held-out share.")
@click.option("--settings", "file", metavar="FILE", help="TOML with MODEL and any options. Those given here win.")
@click.option("--dry-run", is_flag=True, help="Show the task, an example, the steps and the memory. Train nothing.")
@click.option("--resume", is_flag=True, help="Go on from the latest checkpoint in DIR.")
@click.option("--overwrite", is_flag=True, help="Replace the job or the result in DIR.")
@_options()
def finetune(file: str | None, dry_run: bool, resume: bool, overwrite: bool, **options: Any) -> None:
    """Fine-tune a model. MODEL is an ONNX file or folder, or a Hugging Face name or folder."""
    from ferrule_ep_training.settings_file import merged
    from ferrule_ep_training.trainer import Interrupted, Trainer

    source_of = click.get_current_context().get_parameter_source
    given = {name: x for name, x in options.items() if source_of(name) is not click.core.ParameterSource.DEFAULT}
    settings = merged(file, given) if file else given
    if dry_run:
        settings.setdefault("out", ".")
    for name, flag in (("model", "argument 'MODEL'"), ("data", "option '--data'"), ("out", "option '--out'")):
        if not settings.get(name):
            raise click.UsageError(f"Missing {flag}.")
    trainer = Trainer(**settings)
    if dry_run:
        click.echo(trainer.dry_run())
        return
    try:
        result = trainer.fit(resume=resume, overwrite=overwrite)
    except Interrupted as stopped:
        click.echo(stopped, err=True)
        sys.exit(_INTERRUPTED_STATUS)
    scores = "".join(f", {name} {score:.4f}" for name, score in result.evaluation.items() if score is not None)
    model = result.model if isinstance(result.model, str) else Path(settings["out"]) / result.model.name
    click.echo(f"Wrote {model}: step {result.step}{scores}")
    if trainer._suggestion:
        click.echo(f"Try it: {trainer._suggestion}")


@click.command("evaluate")
@click.argument("model", metavar="DIR")
@_data_option(required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@_options({*_FOR_USING, "loss", "literal_labels"})
def evaluate(model: str, data: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Score a fine-tuned model on data with the right answers."""
    from ferrule_ep_training import evaluation

    scores = evaluation.evaluate(model, data, progress=True, **settings)
    click.echo(json.dumps(scores) if as_json else evaluation.as_table(scores))


@click.command("predict")
@click.argument("model", metavar="DIR")
@_data_option(required=True)
@click.option("--out", required=True, metavar="FILE", help="A .csv, .tsv, .jsonl, .json, .parquet or .xlsx file.")
@click.option("--overwrite", is_flag=True, help="Replace that file.")
@click.option("--max-new-tokens", type=click.IntRange(1), help="The longest text that the model may write.")
@_options({*_FOR_USING, "workers", "address", "cluster_timeout"} - _TARGET_COLUMNS)
def predict(model: str, data: tuple[str, ...], out: str, **options: Any) -> None:
    """Add a fine-tuned model's predictions to each row of a table."""
    from ferrule_ep_training import prediction

    click.echo(f"Wrote {prediction.predict(model, data, out, **options):,} rows to {out}")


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
