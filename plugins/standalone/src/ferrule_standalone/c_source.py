"""Writes constant data as C."""

from __future__ import annotations

import string
from collections.abc import Iterable

_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:()[]'/-").encode())
_LOWEST = -(2**63)


class CSource:
    """Equal definitions get one name."""

    def __init__(self) -> None:
        self.lines = ['#include "code.h"']
        self._names: dict[tuple[str, str], str] = {}

    def array(self, element: str, items: Iterable[str]) -> str:
        """An expression for the address of the first item."""
        content = ",".join(items)
        if not content:
            return "0"
        if (element, content) not in self._names:
            self._names[element, content] = name = f"data{len(self._names)}"
            self.lines.append(f"static {element} const {name}[] = {{{content}}};")
        return self._names[element, content]

    def words(self, numbers: Iterable[int]) -> str:
        return self.array("int64_t", ("INT64_MIN" if number == _LOWEST else str(number) for number in numbers))

    def texts(self, texts: Iterable[str]) -> str:
        return self.array("const char *", map(literal, texts))


def literal(text: str | bytes) -> str:
    """Nothing in it can end the string, or start an escape or a trigraph."""
    content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in content) + '"'


def struct(**fields: object) -> str:
    values = (int(value) if isinstance(value, int) else value for value in fields.values())
    return "{" + ",".join(f".{name}={value}" for name, value in zip(fields, values, strict=True)) + "}"
