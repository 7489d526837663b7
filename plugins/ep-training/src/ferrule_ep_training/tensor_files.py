"""safetensors files, written and read a piece at a time. The library wants all tensors in memory, and a path."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import IO, NamedTuple

import numpy as np

from ferrule.graph import Array
from ferrule_ep_training.places import BLOCK_BYTES

_LENGTH_BYTES = 8
_KINDS = {"f": "F", "i": "I", "u": "U"}


class Tensor(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    pieces: Iterable[Array]  # Its elements, in order.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_tensors(file: IO[bytes], tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> int:
    """Returns the file's CRC-32."""
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # So each is aligned.
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in order:
        dtype, shape, _ = tensors[name]
        kind = "BOOL" if dtype.kind == "b" else f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}"
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end := end + tensors[name].nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(start := len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    checksum = zlib.crc32(start)
    unflushed = 0
    for piece in (piece for name in order for piece in tensors[name].pieces):
        data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
        for first in range(0, len(data), BLOCK_BYTES):
            file.write(block := data[first : first + BLOCK_BYTES])
            checksum = zlib.crc32(block, checksum)
            if (unflushed := unflushed + len(block)) >= BLOCK_BYTES:  # A store would queue any number of blocks.
                file.flush()
                unflushed = 0
    return checksum


def tensor_starts(file: IO[bytes]) -> dict[str, int]:
    """Where in the file each tensor's bytes begin."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {name: _LENGTH_BYTES + length + entry["data_offsets"][0] for name, entry in header.items()}
