"""Encoded examples, as an Arrow file with a row for each, which workers map and read at random."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from ferrule.graph import Array

IGNORED = -100  # A target that adds nothing to the loss.
_BATCH_BYTES = 1 << 22  # Of the examples that wait to be written.
_SIZES = "ferrule.sizes"
_NOTE = "ferrule.note"


@dataclass(frozen=True)
class Example:
    length: int  # In tokens, as a measure of the work.
    count: int  # Its weight in a mean loss.
    columns: dict[str, Array]  # The first axis of each may differ from example to example.
    note: Any = None  # JSON that judging needs.
    continues: bool = False  # It is held out, or not, together with the example before it.


class ExampleWriter(contextlib.ExitStack):
    """`sink` is a path or one of Arrow's streams."""

    def __init__(self, sink: Any) -> None:
        super().__init__()
        self._sink = str(sink) if isinstance(sink, Path) else sink
        self._writer: Any = None
        self._waiting: list[Example] = []
        self._waiting_bytes = 0
        self._hash = hashlib.sha256()
        self.count = 0

    def add(self, example: Example) -> None:
        for rows in (np.array([example.length, example.count], np.int64), *example.columns.values()):
            self._hash.update(rows.tobytes())
            self._waiting_bytes += rows.nbytes
        self._waiting.append(example)
        self.count += 1
        if self._waiting_bytes > _BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        waiting = self._waiting
        first = waiting[0].columns
        columns = {name: _binary([example.columns[name].tobytes() for example in waiting]) for name in first}
        columns[_SIZES] = _binary([np.array([x.length, x.count, x.continues], np.int64).tobytes() for x in waiting])
        columns[_NOTE] = _binary([json.dumps(example.note).encode() for example in waiting])
        batch = pyarrow.RecordBatch.from_arrays(list(columns.values()), list(columns))
        if self._writer is None:
            layout = json.dumps({name: [rows.dtype.str, rows.shape[1:]] for name, rows in first.items()})
            schema = batch.schema.with_metadata({"layout": layout})
            self._writer = self.enter_context(pyarrow.ipc.new_file(self._sink, schema))
        self._writer.write_batch(batch)
        self._waiting = []
        self._waiting_bytes = 0

    def finish(self) -> str:
        """Returns a hash of all that was added."""
        if self._waiting:
            self._flush()
        self.close()
        return self._hash.hexdigest()


def _binary(cells: Sequence[bytes]) -> Any:
    """From buffers, since `pyarrow.array` imports pandas, which takes a second."""
    offsets = np.cumsum([0, *map(len, cells)], dtype=np.int64)
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(b"".join(cells))]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(cells), buffers)


class Examples:
    """`source` is a path or one of Arrow's buffers."""

    def __init__(self, source: Any) -> None:
        reader = pyarrow.ipc.open_file(pyarrow.memory_map(str(source)) if isinstance(source, Path) else source)
        self._layout = json.loads(reader.schema.metadata[b"layout"])
        self._table = reader.read_all()
        sizes = [np.frombuffer(chunk.buffers()[2], np.int64, 3 * len(chunk)) for chunk in self._table[_SIZES].chunks]
        self.lengths, self.counts, continues = np.concatenate(sizes).reshape(-1, 3).T
        self.groups = np.cumsum(continues == 0) - 1  # Those of one row of the data share a number.

    @classmethod
    def of(cls, examples: Iterable[Example]) -> Examples:
        """In memory."""
        sink = pyarrow.BufferOutputStream()
        with ExampleWriter(sink) as writer:
            for example in examples:
                writer.add(example)
            writer.finish()
        return cls(sink.getvalue())

    def __len__(self) -> int:
        return len(self.lengths)

    def __contains__(self, name: str) -> bool:
        return name in self._layout

    def cells(self, name: str, samples: Iterable[int]) -> list[Array]:
        dtype, shape = self._layout[name]
        column = self._table[name]
        flat = (np.frombuffer(column[int(sample)].as_buffer(), dtype) for sample in samples)
        return [cell.reshape(cell.size // math.prod(shape), *shape) for cell in flat]

    def by_row(self, samples: Array) -> list[Array]:
        """The positions in `samples` of the examples of each row of the data."""
        return np.split(np.arange(len(samples)), np.flatnonzero(np.diff(self.groups[samples])) + 1)

    def note(self, sample: int) -> Any:
        return json.loads(self._table[_NOTE][int(sample)].as_py())

    def rows(self, name: str, samples: Iterable[int]) -> Array:
        """The examples' cells, one after another."""
        return np.concatenate(self.cells(name, samples))

    def padded(self, name: str, samples: Iterable[int], fill: int) -> tuple[Array, Array]:
        return padded(self.cells(name, samples), fill)


def padded(sequences: Sequence[Array], fill: int) -> tuple[Array, Array]:
    """[sequences, longest], and the mask of the real tokens."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.full(mask.shape, fill, np.int64)
    tokens[mask] = np.concatenate(sequences)
    return tokens, mask
