"""The files that a browser or Node loads."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

from ferrule.errors import NotImplemented as Unsupported
from ferrule_standalone.systems import Cpu
from ferrule_standalone.toolchain import Toolchain

LOADER = "ferrule.mjs"
TYPES = "ferrule.d.mts"

_SOURCES = Path(__file__).parent / "js"
_ENTRY = "session.js"
_IMPORT = re.compile(r"^import \{[^}]*\} from '\./(\w+\.js)';\n", re.MULTILINE)
_MOST_WEIGHTS = 2**32 - 2**28  # Leaves some of 32-bit memory for a run.
_VERSION_DIGITS = 16


def require_addressable(weights_bytes: int) -> None:
    if weights_bytes > _MOST_WEIGHTS:
        raise Unsupported(
            f"the weights take {weights_bytes / 2**30:.2f} GiB, and WebAssembly's 32-bit memory has room for "
            f"{_MOST_WEIGHTS / 2**30:.2f} GiB of them. Quantize the model, or split it."
        )


def describe_weights(path: Path, identity: bytes) -> dict[str, Any]:
    """`version` goes into the file's URL, so that no cache mixes the files of two builds."""
    return {"file": path.name, "bytes": path.stat().st_size, "version": identity.hex()[:_VERSION_DIGITS]}


def describe_code(path: Path) -> dict[str, Any]:
    return describe_weights(path, hashlib.sha256(path.read_bytes()).digest())


def describe_module(path: Path, cpu: Cpu, is_shared: bool) -> dict[str, Any]:
    return describe_code(path) | {"cpu": cpu.name, "threads": is_shared, "pages": _initial_pages(path.read_bytes())}


def _initial_pages(module: bytes) -> int:
    """Of the imported memory. JavaScript cannot ask a module for this."""
    entry = b"\x03env\x06memory\x02"
    low, high, *_ = module[module.index(entry) + len(entry) + 1 :][:2]  # After the flags, in LEB128.
    return low if low < 0x80 else low - 0x80 + (high << 7)


def write_loader(tools: Toolchain) -> list[str]:
    """The sources become one module, so that a page makes one request. No two of them define the same name."""
    parts: dict[str, str] = {}

    def include(name: str) -> None:
        text = (_SOURCES / name).read_text("utf-8")
        for imported in _IMPORT.findall(text):
            if imported not in parts:
                include(imported)
        text = _IMPORT.sub("", text)
        parts[name] = text if name == _ENTRY else re.sub(r"^export ", "", text, flags=re.MULTILINE)

    include(_ENTRY)
    return [tools.write(LOADER, "\n".join(parts.values())), tools.write(TYPES, (_SOURCES / TYPES).read_bytes())]
