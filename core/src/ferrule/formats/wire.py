"""Reads the protobuf wire format in place, so that a weight is found without being copied."""

from __future__ import annotations

import functools
import re
from typing import Any, TypeAlias

import numpy as np

from ferrule.formats.fields import StringStringEntryField
from ferrule.formats.weights import PagedFile
from ferrule.graph import Array

Source: TypeAlias = bytes | PagedFile
Span: TypeAlias = tuple[int, int]

_VARINT = 0
_FIXED64 = 1
_DELIMITED = 2
_FIXED32 = 5
# A field that has come this often is a long list, such as a forest's thresholds. NumPy decodes the rest of it.
_LONG_LIST = 64
_LONGEST_HEAD = 20  # Bytes in a field's tag and its number or length.


class Malformed(Exception):
    """The bytes are not the message that was expected."""


class Message:
    """One message's fields, by number. An entry is an integer, the span of some bytes, or a decoded run."""

    __slots__ = ("fields", "source")

    def __init__(self, source: Source, start: int, end: int) -> None:
        self.source = source
        self.fields: dict[int, list[Any]] = {}
        try:
            self._scan(start, end)
        except IndexError:
            raise Malformed("it ends in the middle of a field") from None

    def _scan(self, at: int, end: int) -> None:
        source = self.source
        fields = self.fields
        item: Any
        loaded = 0 if isinstance(source, PagedFile) else end  # A field's head can be read if it starts before this.
        while at < end:
            if at >= loaded:
                loaded = self._load(at, at + _LONGEST_HEAD) - _LONGEST_HEAD
            tag = source[at]
            at += 1
            if tag > 127:
                tag, at = _varint(source, at - 1)
            kind = tag & 7
            if kind in (_DELIMITED, _VARINT):
                item = source[at]
                at += 1
                if item > 127:
                    item, at = _varint(source, at - 1)
                if kind == _DELIMITED:
                    item = (at, at + item)
                    at = item[1]
            elif kind in (_FIXED32, _FIXED64):
                item = (at, at + (4 if kind == _FIXED32 else 8))
                at = item[1]
            else:
                raise Malformed(f"byte {at - 1} starts no protobuf field")
            if at > end:
                raise Malformed(f"a field needs {at - end} more bytes than there are")
            if tag < 8:
                raise Malformed(f"the field before byte {at} has no number")
            entries = fields.get(tag >> 3)
            if entries is None:
                fields[tag >> 3] = [item]
                continue
            entries.append(item)
            if kind in (_VARINT, _FIXED32) and tag < 128 and len(entries) >= _LONG_LIST:
                at = self._take_run(entries, tag, at, end)

    def _take_run(self, entries: list[Any], tag: int, at: int, end: int) -> int:
        self._load(at, end)
        match = _run_of(tag).match(self.source, at, end)
        if match is None:
            return at
        data = match.group()
        if tag & 7 == _VARINT:
            entries.append(_varints(data)[1::2])
        else:
            entries.append(np.frombuffer(data, np.uint8).reshape(-1, 5)[:, 1:].tobytes())
        return at + len(data)

    def _load(self, start: int, end: int) -> int:
        return self.source.load(start, end) if isinstance(self.source, PagedFile) else end

    def _bytes(self, start: int, end: int) -> bytes:
        self._load(start, end)
        return self.source[start:end]

    def __contains__(self, field: int) -> bool:
        return field in self.fields

    def integer(self, field: int, default: int = 0) -> int:
        item = self.fields[field][-1] if field in self.fields else default
        if not isinstance(item, int):
            raise Malformed(f"field {field} is not a number")
        return item - 2**64 if item >= 2**63 else item

    def spans(self, field: int) -> list[Span]:
        entries = self.fields.get(field, [])
        for entry in entries:
            if type(entry) is not tuple:
                raise Malformed(f"field {field} holds a number in the place of bytes")
        return entries

    def texts(self, field: int, errors: str = "replace") -> list[str]:
        return [self._bytes(start, end).decode("utf-8", errors) for start, end in self.spans(field)]

    def text(self, field: int, errors: str = "replace") -> str:
        return self.texts(field, errors)[-1] if field in self.fields else ""

    def messages(self, field: int) -> list[Message]:
        return [Message(self.source, start, end) for start, end in self.spans(field)]

    def message(self, field: int) -> Message:
        """An empty message if the field is absent."""
        return Message(self.source, *(self.spans(field)[-1] if field in self.fields else (0, 0)))

    def pairs(self, field: int) -> dict[str, str]:
        return {
            entry.text(StringStringEntryField.KEY): entry.text(StringStringEntryField.VALUE)
            for entry in self.messages(field)
        }

    def integers(self, field: int) -> list[int]:
        """A repeated integer, packed or not."""
        numbers: list[int] = []
        for entry in self.fields.get(field, ()):
            if isinstance(entry, int):
                numbers.append(entry - 2**64 if entry >= 2**63 else entry)
            elif isinstance(entry, bytes):
                raise Malformed(f"field {field} holds no integers")
            else:
                run = _varints(self._bytes(*entry)) if isinstance(entry, tuple) else entry
                numbers += run.tolist()
        return numbers

    def floats(self, field: int, dtype: str = "<f4") -> Array:
        """A repeated float or double, packed or not."""
        entries = self.fields.get(field, ())
        if not all(isinstance(entry, tuple | bytes) for entry in entries):
            raise Malformed(f"field {field} holds no floats")
        data = b"".join(entry if isinstance(entry, bytes) else self._bytes(*entry) for entry in entries)
        if len(data) % np.dtype(dtype).itemsize:
            raise Malformed(f"field {field} ends in the middle of a float")
        return np.frombuffer(data, dtype)


def _varint(source: Source, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = source[at]
        at += 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number & (2**64 - 1), at
    raise Malformed(f"the number before byte {at} is too long")


def _varints(data: bytes) -> Array:
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw < 128)
    lengths = np.diff(ends, prepend=-1)
    if raw.size and (raw[-1] > 127 or lengths.max() > 10):
        raise Malformed("a list of numbers is damaged")
    numbers = raw[ends].astype(np.uint64)
    for back in range(1, int(lengths.max(initial=0))):
        longer = np.flatnonzero(lengths > back)
        numbers[longer] = numbers[longer] << np.uint64(7) | raw[ends[longer] - back] & 127
    return numbers.view(np.int64)


@functools.cache
def _run_of(tag: int) -> re.Pattern[bytes]:
    item = rb"[\x80-\xff]{0,9}[\x00-\x7f]" if tag & 7 == _VARINT else rb"[\x00-\xff]{4}"
    return re.compile(b"(?:" + re.escape(bytes([tag])) + item + b"){1,65536}")
