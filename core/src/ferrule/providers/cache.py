"""Object code on disk: private to the user, checksummed, written atomically and bounded. Any failure is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from pathlib import Path

MAGIC = b"ferrule object 1\n"
MAX_BYTES = 256 << 20


def cache_folder(provider: str, option: str) -> Path | None:
    """None if caching is off. A later change of the working directory does not move it."""
    chosen = option or os.environ.get("FERRULE_CACHE_DIR", "")
    if chosen == "off":
        return None
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    try:
        root = Path(chosen) if chosen else (Path(base) if base else Path.home() / ".cache") / "ferrule"
        return root.absolute() / provider
    except (RuntimeError, OSError):  # No home directory, or the working directory was removed.
        return None


def is_private(folder: Path) -> bool:
    """Code is loaded from it, so nobody else may be able to write there."""
    found = folder.stat()
    return sys.platform == "win32" or (found.st_uid == os.getuid() and not found.st_mode & 0o022)


def _header(key: str, code: bytes) -> bytes:
    return MAGIC + hashlib.sha256(key.encode() + code).digest()


def read(folder: Path, key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = folder / f"{key}.o"
        data = path.read_bytes() if is_private(folder) else b""
        code = data[len(MAGIC) + 32 :]
        if data.startswith(_header(key, code)):
            with contextlib.suppress(OSError):
                path.touch()
            return code
    return None


def write(folder: Path, key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_private(folder):
            partial = folder / f"{key}.{os.urandom(6).hex()}.part"
            partial.write_bytes(_header(key, code) + code)
            partial.replace(folder / f"{key}.o")
            # Listing a full folder takes longer than compiling a small module, so only some writes do it.
            if len(code) > MAX_BYTES >> 14 or key.startswith("0"):
                _trim(folder)


def _trim(folder: Path) -> None:
    """Remove what has gone unused longest."""
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith((".o", ".part"))]
    total = 0
    for found, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += found.st_size
        if total > MAX_BYTES:
            os.unlink(path)
