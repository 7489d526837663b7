"""Reads any source of data as records: files, folders, frames, data sets and rows."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.data.arrow import BATCH_ROWS, decoded_rows
from ferrule_ep_training.data.decoded_file import IsHeader, Record
from ferrule_ep_training.data.files import read_records, suffix_of
from ferrule_ep_training.data.folders import IMAGE_SUFFIXES, TRAINING, VALIDATION, expand, read_images, splits
from ferrule_ep_training.places import local_path
from ferrule_ep_training.settings import Settings


def paths_of(data: Any) -> list[Path]:
    """Empty unless the data is a path or a list of them."""
    items = data if isinstance(data, list | tuple) else [data]
    is_paths = all(isinstance(item, str | os.PathLike) for item in items)
    return [local_path(item, "the data") for item in items] if is_paths else []


def sources_of(data: Any, split: Sequence[str] = TRAINING) -> list[Any]:
    """Paths give files, and of a folder with splits those of `split`. Anything else is one source."""
    return [source for path in paths_of(data) for source in expand(path, split)] or [data]


def validation_beside(data: Any) -> list[Path] | None:
    """The validation split of the folders that hold the data."""
    folders = [path for path in paths_of(data) if path.is_dir()]
    return [entry for folder in folders for entry in splits(folder).get(VALIDATION[0], ())] or None


def source_name(source: Any) -> str:
    return f"'{source}'" if isinstance(source, Path) else "the data"


def records(source: Any, settings: Settings, is_header: IsHeader, *, names_classes: bool = True) -> Iterator[Record]:
    """`source` is a path, a data set of Ray or Hugging Face, a table, a dict of columns or an iterable of dicts."""
    if isinstance(source, Path):
        if source.is_dir():
            return read_images(source)
        if suffix_of(source) in IMAGE_SUFFIXES:
            return iter([(f"'{source}'", {"image": source.name})])
        return read_records(source, settings, is_header, names_classes=names_classes)
    if hasattr(source, "iter_batches") and hasattr(source, "context"):
        source = source.copy(source, _deep_copy=True)
        source.context.execution_options.preserve_order = True  # Or no checkpoint would fit a second reading.
        source = source.iter_rows()
    elif names_classes and hasattr(source, "with_format") and getattr(source, "features", None):
        source = decoded_rows(source.with_format("arrow").iter(BATCH_ROWS), source.features.to_dict())
    elif hasattr(source, "to_batches"):
        source = decoded_rows(source.to_batches(), {})
    elif isinstance(source, Mapping) or hasattr(source, "itertuples"):
        source = _rows_of_columns(source)
    if not isinstance(source, Iterable):
        raise InvalidArgument(f"the data must be a path, a dataset, columns or rows, not {type(source).__name__}")
    return (
        (f"row {n}", dict(row) if isinstance(row, Mapping) else InvalidArgument(f"row {n} is not a dict"))
        for n, row in enumerate(source, 1)
    )


def _rows_of_columns(table: Any) -> Iterator[dict[str, Any]]:
    names = list(table.keys())
    for name in names:
        if names.count(name) > 1:
            raise InvalidArgument(f"the data names the column {name!r} twice. Rename one of them.")
        if isinstance(table[name], str | Mapping) or not hasattr(table[name], "__len__"):
            raise InvalidArgument(f"the column {name!r} is a {type(table[name]).__name__}, but must be a list")
    lengths = {name: len(table[name]) for name in names}
    if len(set(lengths.values())) > 1:
        raise InvalidArgument(f"the columns differ in length: {lengths}")
    return (dict(zip(names, row, strict=True)) for row in zip(*(table[name] for name in names), strict=True))
