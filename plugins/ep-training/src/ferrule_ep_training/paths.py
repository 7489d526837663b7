"""Paths as users give them."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ferrule.errors import InvalidArgument

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")  # `Path` leaves one slash of two. One letter is a drive.


def local_path(given: str | os.PathLike[str], what: str) -> Path:
    """Refuses a URL, which would otherwise become a folder named after its scheme."""
    if _URL.match(os.fspath(given)):
        raise InvalidArgument(
            f"{what} is the URL '{os.fspath(given)}', but must be a path on this machine. "
            "Mount the store, or use a local path and copy the files."
        )
    return Path(os.path.expanduser(given))
