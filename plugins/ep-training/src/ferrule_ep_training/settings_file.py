"""A job as TOML: its model, its data and its settings."""

from __future__ import annotations

import dataclasses
import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule_ep_training.job import Job
from ferrule_ep_training.places import Place, is_url, local_path, without_secrets
from ferrule_ep_training.settings import Settings

SETTINGS_FILE = "finetune.toml"
VERSION = 1
_FIRST_LINE = f"# To repeat this job: ferrule finetune --settings {SETTINGS_FILE} --out DIR"
_PLACES = ("model", "data", "eval_data", "out")
_ALTERNATIVES = (("epochs", "steps"), ("task", "loss"))


def _read(path: Path) -> dict[str, Any]:
    """Keys may be spelled as options are."""
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        raise NoSuchFile(f"there is no settings file '{path}'") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"'{path}' is not TOML in UTF-8, with lines such as epochs = 3: {error}") from None
    if (version := written.pop("version", VERSION)) != VERSION:
        raise InvalidArgument(f"'{path}' has version {version!r}, but this Ferrule reads version {VERSION}")
    kinds = {field.name: field.metadata["kind"] for field in dataclasses.fields(Settings)}
    known = [*_PLACES, *kinds]
    found = {}
    for key, value in written.items():
        if (name := key.lower().replace("-", "_")) not in known:
            close = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {close[0]!r}?" if close else "`ferrule finetune --help` lists them."
            raise InvalidArgument(f"'{path}' has {key!r}, which is no setting. {advice}")
        if name in found:
            raise InvalidArgument(f"'{path}' gives {name} twice")
        if isinstance(value, bool) and kinds.get(name) in (int, float):  # Python would take it for 0 or 1.
            raise InvalidArgument(f"'{path}': {name} is {str(value).lower()}, but must be a number")
        found[name] = value
    return found


def merged(file: str, given: dict[str, Any]) -> dict[str, Any]:
    """The file's entries, under those `given`. Its paths start at its own folder."""
    path = local_path(file, "the settings file")
    found = _read(path)
    for name in found.keys() & _PLACES:
        is_data = name.endswith("data")
        items = found[name] if is_data and isinstance(found[name], list) else [found[name]]
        if not all(isinstance(item, str) for item in items):
            raise InvalidArgument(f"'{path}': {name} is {found[name]!r}, but must be a path in quotes")
        places = [item if is_url(item) else path.parent / local_path(item, name) for item in items]
        if name != "model" or os.path.exists(places[0]):  # Otherwise it is a name on the hub.
            found[name] = places if is_data else str(places[0])
    for pair in _ALTERNATIVES:
        if given.keys() & pair:
            found = {name: value for name, value in found.items() if name not in pair}
    return found | given


def is_users_own(path: Place) -> bool:
    """Whether it exists, and no job wrote it."""
    return path.is_file() and not path.read_bytes().startswith(_FIRST_LINE.encode())


def job_file(job: Job, given: Settings, data: Any, eval_data: Any) -> str:
    """What repeats the job, with the defaults that it chose."""
    chosen = dataclasses.asdict(job.settings) | {"eval_steps": given.eval_steps}
    if given.steps is None:
        chosen |= {"steps": None, "epochs": job.steps // job.order().steps_per_epoch}
    entries: dict[str, Any] = {"version": VERSION, "model": job.origin}
    lines = [_FIRST_LINE]
    for name, source in (("data", data), ("eval_data", eval_data)):
        items = source if isinstance(source, list | tuple) else [source]
        if items and all(isinstance(item, str | os.PathLike) for item in items):
            entries[name] = [
                without_secrets(str(x)) if is_url(x) else os.path.abspath(local_path(x, name)) for x in items
            ]
        elif source is not None:
            lines.append(f"# Its {name} came from Python, so add --{name.replace('_', '-')} FILE.")
    entries |= {
        name: value for name, value in chosen.items() if value is not None and value is not False and value != []
    }
    # A name that is not Unicode has no spelling in TOML, and is no reason to fail.
    return "\n".join([*lines, tomli_w.dumps(entries)]).encode("utf-8", "replace").decode()
