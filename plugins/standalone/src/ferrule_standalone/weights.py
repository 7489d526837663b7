"""The file of weights: a header, and then each distinct array as the kernels read it."""

from __future__ import annotations

import hashlib
import struct
from typing import IO

import numpy as np

from ferrule.graph import Array

# As `WeightsHeader` in code.h.
_HEADER = struct.Struct("<8sQ32s")
_MAGIC = b"FERRULEW"
_VERSION = 1
_ALIGNMENT = 128
# Linux can cache an aligned write of this size as a huge page, which makes a decoder a few percent faster.
_PAGE = 2 << 20


class WeightsFile:
    def __init__(self, file: IO[bytes]) -> None:
        self.size = 0
        self._file = file
        self._page = bytearray()
        self._offsets: dict[bytes, int] = {}
        self._append(bytes(_HEADER.size))

    def add(self, array: Array) -> int:
        """Returns its offset."""
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(content).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self.size
            self._append(content)
        return self._offsets[digest]

    def finish(self) -> bytes:
        """Returns the identity that ties the file to its library."""
        self._append(bytes(_ALIGNMENT))  # A vector may be read from an array's last element on.
        self._file.write(self._page)
        identity = hashlib.sha256(b"".join(self._offsets)).digest()
        self._file.seek(0)
        self._file.write(_HEADER.pack(_MAGIC, _VERSION, identity))
        return identity

    def _append(self, content: bytes | memoryview) -> None:
        padding = -len(content) % _ALIGNMENT
        self.size += len(content) + padding
        for rest in (memoryview(content), memoryview(bytes(padding))):
            while rest:
                room = _PAGE - len(self._page)
                self._page += rest[:room]
                rest = rest[room:]
                if len(self._page) == _PAGE:
                    self._file.write(self._page)
                    self._page.clear()
