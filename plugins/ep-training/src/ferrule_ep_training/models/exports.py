"""Keeps the export of each Hugging Face model, so that only the first job on it waits for PyTorch."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule.toolkit import cache
from ferrule_ep_training.models import huggingface

MOST_BYTES = 16 << 30  # Past this, the exports that have gone unused longest are removed. The newest always stays.
_SIZES_FILE = "sizes.json"
_PARTIAL = "partial-"
_ABANDONED_SECONDS = 24 * 3600
_LONGEST_CAUSE = 240
_MODEL_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".jinja")
_EXPORTING_PACKAGES = ("torch", "transformers", "onnxscript")
_BRIDGE = Path(__file__).parents[1] / "torch_bridge"
_EXPORTING_CODE = (Path(huggingface.__file__), _BRIDGE / "caches.py", _BRIDGE / "hollow.py")


def unsupported(source: str, cause: str) -> InvalidArgument:
    return InvalidArgument(
        f"cannot train '{source}' for this data:\n  {textwrap.shorten(cause, _LONGEST_CAUSE)}\n"
        "Check the name and --task, choose another model, or give an ONNX file."
    )


def config_path(source: str) -> Path:
    """For a name, the hub is asked for the latest revision. Offline, the one on disk serves."""
    if Path(source).is_dir():
        return Path(source, "config.json")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(source, "config.json"))
    except Exception as error:  # The hub's client and its transport raise many kinds.
        raise unsupported(
            source, f"it is no folder, and the hub gave no config.json: {huggingface.first_line(error)}"
        ) from None


def _key(request: Mapping[str, Any], config: Path) -> str:
    """On the hub, a revision has a folder of its own. Any other folder counts as changed once a file is."""
    state: list[Any] = [str(config.parent.resolve())]
    if Path(request["source"]).is_dir():
        for path in sorted([*config.parent.glob("*"), *config.parent.glob("1_Pooling/*")]):
            if path.suffix in _MODEL_SUFFIXES and path.is_file():
                found = path.stat()
                state.append([path.name, found.st_size, found.st_mtime_ns, found.st_ctime_ns])
    versions = [importlib.metadata.version(name) for name in _EXPORTING_PACKAGES]
    code = [path.read_text("utf-8") for path in _EXPORTING_CODE]
    return hashlib.sha256(json.dumps([{**request, "source": state}, versions, code]).encode()).hexdigest()[:32]


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _SIZES_FILE)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _SIZES_FILE).read_bytes()) == _sizes(folder))
    except (OSError, ValueError):
        return False


def run_export(request: Mapping[str, Any], folder: Path) -> None:
    run = subprocess.run(
        [sys.executable, "-P", huggingface.__file__, str(folder)],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "DISABLE_SAFETENSORS_CONVERSION": "1"},
    )
    if run.returncode:
        report = folder / huggingface.ERROR_FILE
        last = run.stderr.strip().rpartition("\n")[2]
        ending = f"the export ended with status {run.returncode}, perhaps for lack of memory. {last}"
        raise unsupported(request["source"], report.read_text("utf-8") if report.exists() else ending)


def place_export(request: Mapping[str, Any], config: Path, folder: Path, say: Callable[[str], None]) -> None:
    """Put the export into `folder`. Its weights may be a link to the kept ones, so they are never written to."""
    root = cache.cache_folder("exports", "")
    try:
        if root is not None:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        root = None
    if root is None or not os.access(root, os.W_OK):
        say(f"Exporting {request['source']} to ONNX")
        run_export(request, folder)
        return
    kept = root / _key(request, config)
    if not _is_whole(kept):
        say(f"Exporting {request['source']} to ONNX. Later jobs will find it in {root}.")
        shutil.rmtree(kept, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=root) as partial:
            made = Path(partial, "export")
            made.mkdir()
            run_export(request, made)
            (made / _SIZES_FILE).write_text(json.dumps(_sizes(made)))
            with contextlib.suppress(OSError):  # Another job was faster.
                made.rename(kept)
        _trim(root, kept)
    os.utime(kept)
    shutil.copytree(kept, folder, copy_function=_link_or_copy, dirs_exist_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    if source.endswith(".data"):
        with contextlib.suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)


def _trim(root: Path, newest: Path) -> None:
    with contextlib.suppress(OSError):  # Another job may be trimming too.
        total = 0
        for folder in sorted(root.iterdir(), key=lambda folder: -folder.stat().st_mtime):
            if folder.name.startswith(_PARTIAL):
                is_stale = time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
            else:
                total += sum(_sizes(folder).values())
                is_stale = total > MOST_BYTES and folder != newest
            if is_stale:
                shutil.rmtree(folder, ignore_errors=True)
