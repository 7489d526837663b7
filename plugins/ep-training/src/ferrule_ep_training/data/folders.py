"""Finds the data in a folder or under a glob: files, a saved Hugging Face data set, or images by class."""

from __future__ import annotations

import glob
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from ferrule.errors import InvalidArgument, NoSuchFile
from ferrule_ep_training.data.columns import listing
from ferrule_ep_training.data.decoded_file import Record
from ferrule_ep_training.data.files import DATA_SUFFIXES, suffix_of

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
# The splits to take from a folder that has several, best first.
TRAINING = ("train",)
VALIDATION = ("validation",)
TESTING = ("test", "validation")
_SPLITS = {
    "train": r"train(ing)?",
    "validation": r"valid(ation)?|val|dev|eval(uation)?|testa",
    "test": r"test(ing|b)?",
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|citation|changelog|dataset_infos?|dataset_dict)(\.|$)", re.IGNORECASE)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX")) or name.lower() in ("thumbs.db", "desktop.ini")


def _files(folder: Path) -> list[Path]:
    found = []
    seen: set[Path] = set()
    for home, folders, names in os.walk(folder, followlinks=True):
        is_new = Path(home).resolve() not in seen  # A link may lead back up.
        seen.add(Path(home).resolve())
        folders[:] = [name for name in folders if is_new and not _is_hidden(name)]
        found += [Path(home, name) for name in names if is_new and not _is_hidden(name)]
    return sorted(found)


def _split_of(entry: Path) -> str | None:
    words = re.split(r"[-_. ]", entry.name.lower())
    return next((split for split, names in _SPLITS.items() if any(re.fullmatch(names, word) for word in words)), None)


def splits(folder: Path) -> dict[str, list[Path]]:
    """The files and folders in it by split, if they are named so. Training on the test file would go unnoticed."""
    entries = [
        entry
        for entry in sorted(folder.iterdir())
        if not _is_hidden(entry.name) and not _ABOUT_THE_DATA.match(entry.name)
        if entry.is_dir() or suffix_of(entry) in DATA_SUFFIXES or _split_of(entry)
    ]
    if [entry.name for entry in entries] == ["data"] and entries[0].is_dir():  # As on the hub.
        return splits(entries[0])
    found: dict[str, list[Path]] = {}
    for entry in entries:
        found.setdefault(_split_of(entry) or "other", []).append(entry)
    # Beside cats and dogs, "train" is a class.
    return found if len(found.keys() - {"other"}) > 1 or found.keys() == {"train"} else {}


def expand(path: Path, wanted: Sequence[str] = ()) -> list[Path]:
    """The files that `path` stands for, in order. A folder of images stays one source."""
    if not path.exists():
        matches = sorted(glob.glob(str(path), recursive=True)) if re.search(r"[*?[]", str(path)) else []
        if not matches:
            raise NoSuchFile(f"there is no file or folder '{path}'")
        files = [Path(match) for match in matches if not os.path.isdir(match)]
        return files or [source for match in matches for source in expand(Path(match))]
    if not path.is_dir():
        return [path]
    if wanted and (found := splits(path)):
        split = next((name for name in wanted if name in found), None)
        if split is None:
            raise InvalidArgument(f"'{path}' has no {wanted[0]} split, only {listing(found)}. Name the files to use.")
        if "other" in found:
            warnings.warn(
                f"of '{path}', these belong to no split: {listing(x.name for x in found['other'])}", stacklevel=2
            )
        return [source for entry in found[split] for source in expand(entry)]
    return _saved_data_set(path) if (path / "state.json").exists() else _contents(path)


def _saved_data_set(folder: Path) -> list[Path]:
    """Other Arrow files in the folder are caches."""
    try:
        return [
            folder / Path(entry["filename"]).name
            for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]
        ]
    except (KeyError, TypeError, ValueError):
        raise InvalidArgument(f"'{folder / 'state.json'}' does not list a data set's files. Save it again.") from None


def _contents(folder: Path) -> list[Path]:
    files = [path for path in _files(folder) if not _ABOUT_THE_DATA.match(path.name)]
    if saved := [path.parent for path in files if path.name == "state.json"]:
        return [source for home in saved for source in _saved_data_set(home)]
    tables = [path for path in files if suffix_of(path) in DATA_SUFFIXES]
    images = [path for path in files if suffix_of(path) in IMAGE_SUFFIXES]
    has_images = len(images) >= max(len(tables), 1)
    if has_images and (indexes := [path for path in tables if path.stem == "metadata"]):
        return indexes
    taken = set(images if has_images else tables)
    if not taken:
        raise NoSuchFile(f"the folder '{folder}' holds no tables, texts or images")
    if others := [path.relative_to(folder) for path in files if path not in taken]:
        warnings.warn(f"files in '{folder}' that are not read: {listing(others)}", stacklevel=2)
    return [folder] if has_images else tables


def read_images(folder: Path) -> Iterator[Record]:
    """An image's class is the folder just below this one."""
    for path in _files(folder):
        if suffix_of(path) in IMAGE_SUFFIXES:
            parts = path.relative_to(folder).parts
            label = {"label": parts[0]} if len(parts) > 1 else {}
            yield f"'{path}'", {"image": "/".join(parts), **label}
