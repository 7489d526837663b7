"""Keeps control characters out of standard output, whichever command or plugin writes to it."""

from __future__ import annotations

from typing import Any, TextIO

from ferrule.terminal import printable


class PrintableStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # click tells a text stream by its refusal of bytes.
        self._stream.write(printable(text, keep="\n\t") if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
