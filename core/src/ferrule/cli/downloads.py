"""The demo's files, from the Hugging Face hub.

`huggingface_hub` and `tokenizers` would add 16 packages and 36 MB to the smallest install, for two known files.
"""

from __future__ import annotations

import hashlib
import http.client
import os
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import click

from ferrule.errors import NoSuchFile

_CHUNK_BYTES = 2**18
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class HubFile:
    """A proxy or a login page may answer in the hub's place, so a file is known by its content."""

    repository: str
    name: str
    size: int
    sha256: str

    def is_at(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256


def fetch(wanted: HubFile, folder: Path) -> Path:
    """The file's path under `folder`. Nothing but that very file is ever left there."""
    path = folder / wanted.repository / wanted.name
    if wanted.is_at(path):
        return path
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    url = f"{endpoint}/{wanted.repository}/resolve/main/{wanted.name}"
    partial = path.with_name(f"{path.name}.{os.getpid()}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise OSError("HF_HUB_OFFLINE is set")
        _download(url, wanted, partial)
        if not wanted.is_at(partial):
            raise OSError("the reply is cut short, or is another file, such as the page of a proxy or a login")
        partial.replace(path)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise NoSuchFile(
            f"the demo cannot download {url}: {getattr(error, 'reason', error)}.\n"
            "With no network, run a model that you have: ferrule run path/to/model.onnx"
        ) from None
    finally:
        partial.unlink(missing_ok=True)
    return path


def _download(url: str, wanted: HubFile, path: Path) -> None:
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        click.progressbar(length=wanted.size, label=f"Fetching {wanted.name}", file=sys.stderr) as bar,
    ):
        while file.tell() <= wanted.size and (chunk := response.read(_CHUNK_BYTES)):
            bar.update(file.write(chunk))
