"""Names come from a model, so their control characters are shown instead of being obeyed."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import LogRecord


def printable(text: object, keep: str = "\n") -> str:
    """`text`, with Python's escape for each character that does not print and is not in `keep`."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def make_printable(record: LogRecord) -> bool:
    """A filter for a logger, which lets every record through."""
    record.msg = printable(record.getMessage())
    record.args = ()
    return True
