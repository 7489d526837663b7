"""Sample inputs, from files or from Python, in batches that are small enough to watch."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.cli.common import read_feed
from ferrule.errors import InvalidArgument
from ferrule.formats import Model

_BATCH = 4  # Every activation of a batch is in memory at once.


class Samples:
    """`given` is a feed, a .npz or .npy file, a folder of those, or several such. Files are read anew on each pass."""

    def __init__(self, given: Any, model: Model) -> None:
        self._inputs = model.inputs
        self._items: list[Mapping[str, Any] | Path] = []
        for item in [given] if isinstance(given, Mapping | str | os.PathLike) else given:
            if isinstance(item, Mapping):
                self._items.append({name: np.array(x) for name, x in item.items()})  # A reader may reuse its arrays.
            elif not isinstance(item, str | os.PathLike):
                raise InvalidArgument(f"a sample is a dict of inputs or a file, not a {type(item).__name__}")
            elif Path(item).is_dir():
                self._items += sorted(path for path in Path(item).iterdir() if path.suffix.lower() in (".npz", ".npy"))
            else:
                self._items.append(Path(item))
        if next(iter(self), None) is None:
            raise InvalidArgument("there are no samples. Give .npz files that hold an array for each input.")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        names = [found.name for found in self._inputs]
        for item in self._items:
            feed = read_feed(str(item), names[0] if len(names) == 1 else None) if isinstance(item, Path) else item
            if missing := [name for name in names if name not in feed]:
                where = f"'{item}'" if isinstance(item, Path) else "a sample"
                raise InvalidArgument(
                    f"{where} lacks the input '{missing[0]}'. It has: {', '.join(feed) or 'nothing'}."
                )
            yield from self._batches({name: feed[name] for name in names})

    def _batches(self, feed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The first axis counts samples, if every input starts with the same free size, or with 1."""
        for found in self._inputs:  # NumPy's defaults are wider than most models' types.
            dtype = getattr(found.type, "dtype", None)
            if dtype is not None and np.can_cast(feed[found.name].dtype, dtype.numpy, "same_kind"):
                feed = {**feed, found.name: feed[found.name].astype(dtype.numpy, copy=False)}
        firsts = {found.shape[0] if found.shape else 0 for found in self._inputs}
        counts = {len(x) if x.ndim else 0 for x in feed.values()}
        first = firsts.pop() if len(firsts) == len(counts) == 1 else 0
        has_ranks = all(found.shape is None or len(found.shape) == feed[found.name].ndim for found in self._inputs)
        if not has_ranks or (isinstance(first, int) and first != 1):  # A session then names the user's own shape.
            yield dict(feed)
            return
        step = 1 if first == 1 else _BATCH
        for start in range(0, counts.pop(), step):
            yield {name: x[start : start + step] for name, x in feed.items()}
