"""A file as decoded text, and what its readers give."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

from ferrule.errors import InvalidArgument

# A place such as "'train.csv' line 7", and the record there. A string is a piece of plain text.
Record: TypeAlias = tuple[str, dict[str, Any] | str | InvalidArgument]
# Whether any of these names is that of a column which the trainer reads.
IsHeader: TypeAlias = Callable[[Sequence[str]], bool]

MAX_RECORD = 1 << 26  # Characters in a cell or a JSON value.
CHUNK = 1 << 16
TITLE_LINES = 30  # How far down a table's header may be.
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class DecodedFile:
    """Decoded text, in which every line ends in a line feed."""

    def __init__(self, file: IO[bytes], path: Path, encoding: str | None) -> None:
        try:
            self._file = io.TextIOWrapper(file, encoding or "utf-8", errors="surrogateescape")
        except LookupError:
            raise InvalidArgument(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from None
        self.path = path
        self._line = 1
        self.head = list(itertools.islice(self._more(), TITLE_LINES))

    def _more(self) -> Iterator[str]:
        while piece := self._file.readline(CHUNK):
            if ("\0" in piece or not piece.isascii()) and (bad := _UNDECODED.search(piece)):
                raise InvalidArgument(
                    f"{self.place(self._line)} is not {self._file.encoding} text: it has the byte "
                    f"{ord(bad[0]) & 0xFF:#04x}. Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
                )
            if piece.endswith("\n"):
                self._line += 1
            yield piece

    def chunks(self) -> Iterator[str]:
        """Lines, with long ones in pieces."""
        return itertools.chain(self.head, self._more())

    def lines(self) -> Iterator[str]:
        pieces: list[str] = []
        for piece in self.chunks():
            pieces.append(piece)
            if piece.endswith("\n"):
                yield "".join(pieces)
                pieces.clear()
            elif len(pieces) * CHUNK > MAX_RECORD:
                raise InvalidArgument(f"{self.place(self._line)} has over {MAX_RECORD} characters")
        yield "".join(pieces)

    def place(self, line: int) -> str:
        return f"'{self.path}' line {line}"
