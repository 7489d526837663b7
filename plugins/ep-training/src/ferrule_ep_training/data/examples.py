"""Examples on disk, a file for each column, which workers map and read at random."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import IO, Any

import numpy as np

from ferrule.graph import Array

IGNORED = -100  # A target that adds nothing to the loss.
_INDEX = "columns.json"


class ExampleWriter(contextlib.ExitStack):
    def __init__(self, folder: Path, pad_token: int = 0) -> None:
        super().__init__()
        folder.mkdir()
        self._folder = folder
        self._pad_token = pad_token
        self._files: dict[str, IO[bytes]] = {}
        self._columns: dict[str, Any] = {}
        self._hash = hashlib.sha256()
        self.count = 0

    def add(self, length: int, count: int, columns: dict[str, Array]) -> None:
        """`count` is the example's weight in a mean loss. Each array adds its first axis to its column."""
        for name, rows in {"ferrule.sizes": np.array([[length, count]], np.int64), **columns}.items():
            if name not in self._files:
                self._columns[name] = rows.dtype.str, rows.shape[1:]
                self._files[name] = self.enter_context((self._folder / f"{len(self._files)}.bin").open("wb"))
            self._files[name].write(data := rows.tobytes())
            self._hash.update(data)
        self.count += 1

    def finish(self) -> str:
        """Returns a hash of all that was added."""
        self.close()
        (self._folder / _INDEX).write_text(json.dumps({"pad_token": self._pad_token, "columns": self._columns}))
        return self._hash.hexdigest()


class Examples:
    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / _INDEX).read_text())
        self.pad_token: int = index["pad_token"]
        self._columns = {
            name: np.asarray(np.memmap(folder / f"{number}.bin", dtype, "r")).reshape(-1, *shape)
            for number, (name, (dtype, shape)) in enumerate(index["columns"].items())
        }
        self.lengths, self.counts = self._columns["ferrule.sizes"].T
        self._ends = np.cumsum(self.lengths)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def rows(self, name: str, samples: Array) -> Array:
        """Of a column with one row for each example."""
        return self._columns[name][samples]

    def padded(self, name: str, samples: Array, fill: int) -> tuple[Array, Array]:
        """Of a column with one row for each token: [samples, longest], and the mask of the real ones."""
        lengths = self.lengths[samples, None]
        positions = np.arange(lengths.max())
        mask = positions < lengths
        tokens = self._columns[name][np.where(mask, self._ends[samples, None] - lengths + positions, 0)]
        return np.where(mask, tokens, fill).astype(np.int64), mask
