"""Object code on disk: private to the user, checksummed, written atomically and bounded. Any failure is a miss."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

__all__ = ["cache_folder", "read", "write"]

MAGIC = b"ferrule object 2\n"
MAX_BYTES = 256 << 20

_PARTIAL = "partial"  # The folder of files that are being written.
_ABANDONED_SECONDS = 60


def cache_folder(provider: str, option: str) -> Path | None:
    """None if caching is off. A later change of the working directory does not move it."""
    chosen = option or os.environ.get("FERRULE_CACHE_DIR", "")
    if chosen == "off":
        return None
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    try:
        root = Path(chosen) if chosen else (Path(base) if base else Path.home() / ".cache") / "ferrule"
        folder = root.absolute() / provider
    except (RuntimeError, OSError):  # No home directory, or the working directory was removed.
        return None
    _remove_leftovers(folder)
    return folder


def is_private(folder: Path) -> bool:
    """Code is loaded from it, so nobody else may be able to write there."""
    found = folder.stat()
    return sys.platform == "win32" or (
        found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )


def _header(key: str, code: bytes) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    digest.update(code)
    return MAGIC + digest.digest()


def read(folder: Path, key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = folder / f"{key}.o"
        if not is_private(folder):
            return None
        with path.open("rb") as file:
            header = file.read(len(_header(key, b"")))
            code = file.read()
        if header == _header(key, code):
            with contextlib.suppress(OSError):
                path.touch()
            return code
    return None


def write(folder: Path, key: str, code: bytes, most_bytes: int | None = None) -> None:
    """Once the folder holds over `most_bytes`, what has gone unused longest is removed."""
    with contextlib.suppress(OSError):
        with atomically(folder / f"{key}.o", folder, os.urandom(8).hex()) as file:
            file.write(_header(key, code))
            file.write(code)
        # Listing a full folder takes longer than compiling a kernel, so only one small write in 256 does it.
        if len(code) > MAX_BYTES >> 10 or key.startswith("00"):
            _trim(folder, most_bytes or MAX_BYTES)


@contextlib.contextmanager
def atomically(path: Path, folder: Path, name: str, mode: int = 0o600) -> Iterator[BinaryIO]:
    """A file in the cache `folder` that gets its `path` once it is whole. Raises OSError if `name` is being written."""
    for home in (folder, folder / _PARTIAL, path.parent):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(home):
            raise PermissionError(f"others may write to '{home}'")
    partial = folder / _PARTIAL / name
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        try:
            yield file
            file.close()
            partial.replace(path)
        except BaseException:
            with contextlib.suppress(OSError):  # Closing writes what is still buffered.
                file.close()
            partial.unlink(missing_ok=True)
            raise


def _remove_leftovers(folder: Path) -> None:
    """What a killed process was writing."""
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder / _PARTIAL):
            if abs(time.time() - entry.stat().st_mtime) > _ABANDONED_SECONDS:
                os.unlink(entry.path)


def _trim(folder: Path, most_bytes: int) -> None:
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.is_file()]
    total = 0
    for found, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += found.st_size
        if total > most_bytes:
            os.unlink(path)
