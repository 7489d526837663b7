"""The options that commands share: which providers, and which inputs."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click
import numpy as np

import ferrule
from ferrule.diagnosis.samples import check_size_names, random_feed
from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.formats.model import listing
from ferrule.providers.selection import Request, require_provider
from ferrule.session.metadata import Interface
from ferrule.terminal import printable

__all__ = ["echo", "parse_provider", "parse_sizes", "provider_option", "read_feed"]

Command = TypeVar("Command", bound=Callable[..., Any])

LEVELS = {"none": 0, "basic": 1, "extended": 2, "layout": 3, "all": 99}

model_argument = click.argument("model")
provider_option = click.option(
    "-p", "--provider", "providers", multiple=True, metavar="NAME[:KEY=VALUE,...]",
    help="A provider and its options. Repeat it, best first.",
)  # fmt: skip
level_option = click.option("--level", type=click.Choice(list(LEVELS)), default="all", help="How far to optimize.")
threads_option = click.option("-t", "--threads", type=click.IntRange(0), default=0, help="0 uses every core.")


def session_options(command: Command) -> Command:
    return model_argument(provider_option(level_option(threads_option(command))))


def feed_options(command: Command) -> Command:
    files = click.option(
        "-i",
        "--input",
        "files",
        multiple=True,
        metavar="[NAME=]FILE",
        help="A .npy file for one input, or a .npz file of named inputs. The others are random.",
    )
    sizes = click.option(
        "-d",
        "--dim",
        "sizes",
        multiple=True,
        metavar="NAME=SIZE",
        help="A free dimension of the random inputs, by its name or as INPUT:AXIS. The default is 1.",
    )
    seed = click.option("--seed", type=click.IntRange(0), default=0, help="For the random inputs.")
    return files(sizes(seed(command)))


def parse_provider(text: str) -> Request:
    """A session falls back from a provider that is missing, but a command line that names one has a typing error."""
    name, _, rest = text.partition(":")
    options = {key: value for key, _, value in (item.partition("=") for item in rest.split(",") if item)}
    known = require_provider(name).manifest.options
    for key in options.keys() - known.keys():
        raise InvalidArgument(f"the provider '{name}' has no option {key!r}. Its options: {listing(known)}.")
    return name, options


def options_at(level: str, threads: int, **settings: Any) -> ferrule.SessionOptions:
    chosen = ferrule.GraphOptimizationLevel(LEVELS[level])
    return ferrule.SessionOptions(graph_optimization_level=chosen, intra_op_num_threads=threads, **settings)


def open_session(
    model: str, providers: Sequence[str] = (), level: str = "all", threads: int = 0, **settings: Any
) -> ferrule.InferenceSession:
    return ferrule.InferenceSession(
        model, options_at(level, threads, **settings), [parse_provider(text) for text in providers]
    )


def make_feed(model: Model | Interface, files: Sequence[str], sizes: Sequence[str], seed: int) -> dict[str, Any]:
    feed: dict[str, Any] = {}
    names = [found.name for found in model.inputs]
    feedable = {*names, *(found.name for found in model.overridable)}
    for text in files:
        name, _, path = text.partition("=") if text.partition("=")[0] in feedable else ("", "", text)
        loaded = _load(path)
        if isinstance(loaded, dict):
            feed |= loaded
        elif name or len(names) == 1:
            feed[name or names[0]] = loaded
        else:
            raise InvalidArgument(f"say which input '{path}' is for, as NAME={path}. The inputs: {listing(names)}.")
    chosen = parse_sizes(sizes)
    check_size_names(model.inputs, chosen)
    for found in model.inputs:
        pairs = zip(found.shape or (), feed[found.name].shape if found.name in feed else (), strict=False)
        chosen = {name: size for name, size in pairs if isinstance(name, str)} | chosen
    missing = [found for found in model.inputs if found.name not in feed]
    made = random_feed(missing, chosen, seed)
    if made:
        shown = ", ".join(f"{name} {list(array.shape)}" for name, array in list(made.items())[:6])
        echo(f"random inputs: {shown}{', ...' if len(made) > 6 else ''}", err=True)
    return feed | made


def parse_sizes(texts: Iterable[str]) -> dict[str, int]:
    """Of a `--dim` option."""
    return dict(map(_parse_size, texts))


def read_feed(path: str, name: str | None = None) -> dict[str, Any]:
    """From a .npz file. With the `name` of a model's only input, also from a file of one array under any name."""
    feed = _load(path)
    if name is not None and (not isinstance(feed, dict) or len(feed) == 1):
        return {name: next(iter(feed.values())) if isinstance(feed, dict) else feed}
    if not isinstance(feed, dict):
        raise InvalidArgument(f"'{path}' holds one array without a name. Write it with numpy.savez(file, NAME=array).")
    return feed


def _parse_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal() or len(size) > 18:
        raise click.BadParameter(f"{text!r} must look like batch=4", param_hint="--dim")
    return name, int(size)


def _load(path: str) -> Any:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except OSError as error:
        raise InvalidArgument(f"cannot read the input file '{path}': {error.strerror or error}") from None
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile):
        raise InvalidArgument(
            f"'{path}' is no .npy or .npz file of numbers or text. Write it with numpy.save or numpy.savez."
        ) from None


def echo(text: object = "", *, err: bool = False) -> None:
    """Print, with control characters shown instead of being obeyed."""
    click.echo(printable(text), err=err)


def echo_table(rows: Iterable[Sequence[object]], right: Sequence[int] = (), indent: str = "") -> None:
    cells = [[printable(cell, keep="") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row))
        echo((indent + "  ".join(padded)).rstrip())
