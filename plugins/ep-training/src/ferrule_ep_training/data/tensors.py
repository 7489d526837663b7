"""Turns records into examples for a graph that has its own loss."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Declaration, Model
from ferrule.graph import Array
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.columns import is_ignored, listing
from ferrule_ep_training.data.examples import Example
from ferrule_ep_training.data.notices import Notices
from ferrule_ep_training.data.records import records, source_name, sources_of
from ferrule_ep_training.settings import Settings


class TensorEncoder:
    """Each record holds one sample of each of the model's inputs."""

    def __init__(self, model: Model, settings: Settings, notices: Notices) -> None:
        self._inputs = {found.name: found for found in model.inputs}
        self._settings = settings
        self._notices = notices
        self._shapes: dict[str, tuple[int, ...]] = {}  # Of the first sample.

    def encode(self, data: Any, split: Sequence[str], say: Callable[[str], None]) -> Iterator[Example]:
        for source in sources_of(data, split):
            unused: dict[str, None] = {}
            for place, record in records(source, self._settings, self._is_header, names_classes=False):
                if isinstance(record, str):
                    raise InvalidArgument(f"{place} is plain text, but must have the columns {listing(self._inputs)}")
                if isinstance(record, InvalidArgument):
                    self._notices.bad_row(record)
                    continue
                unused |= dict.fromkeys(name for name in record if name not in self._inputs)
                try:
                    columns = {name: self._sample(place, record, found) for name, found in self._inputs.items()}
                except InvalidArgument as error:
                    self._notices.bad_row(error)
                else:
                    yield Example(1, 1, columns)
            name = source_name(source)
            if doubtful := [column for column in unused if not is_ignored(column, self._settings)]:
                warnings.warn(f"columns of {name} that are no inputs of the model: {listing(doubtful)}", stacklevel=2)
            say(f"Read {name}: {listing(self._inputs)} as the model's inputs; not used: {listing(unused) or 'none'}")

    def _is_header(self, cells: Sequence[str]) -> bool:
        return any(cell.strip() in self._inputs for cell in cells)

    def _sample(self, place: str, record: dict[str, Any], found: Declaration) -> Array:
        if found.name not in record:
            raise InvalidArgument(f"{place} has no column for the model's input '{found.name}'")
        dtype = found.type.dtype.numpy  # type: ignore[union-attr]
        try:
            given = _converted(record[found.name], dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"{place}: '{found.name}' must hold numbers of type {dtype}: {error}") from None
        declared = (found.shape or (None, *given.shape))[1:]
        fits = len(declared) == given.ndim and all(
            size == actual for size, actual in zip(declared, given.shape, strict=True) if isinstance(size, int)
        )
        if not fits or not given.size or self._shapes.setdefault(found.name, given.shape) != given.shape:
            wanted = list(self._shapes.get(found.name, declared))
            raise InvalidArgument(f"{place}: '{found.name}' has the shape {list(given.shape)}, not {wanted}")
        return given[None]


def _converted(value: Any, dtype: np.dtype[Any]) -> Array:
    """NumPy would take the text "false" as true, and wrap an integer that is too large."""
    given = np.asarray(value)
    if given.dtype.kind == "U":
        return np.vectorize(cells.verdict, [bool])(given) if dtype.kind == "b" else given.astype(dtype)
    converted = given.astype(dtype, casting="same_kind")
    if dtype.kind in "iu" and (converted != given).any():
        raise OverflowError(f"{given[converted != given].flat[0]} does not fit")
    return converted
