"""Lets this checkout be imported on a machine where nothing can be installed."""

import importlib.util
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ["core", "plugins/ep-cpu", "plugins/simt", "plugins/ep-cuda", "plugins/ep-training"]

# The compile cache's keys only need some hash.
_HASH = """import functools, hashlib
xxh3_128 = functools.partial(hashlib.blake2b, digest_size=16)
def xxh3_128_hexdigest(data): return xxh3_128(data).hexdigest()
def xxh3_128_digest(data): return xxh3_128(data).digest()
def xxh3_64_intdigest(data): return int.from_bytes(xxh3_128_digest(data)[:8])
"""
# The command line and the trainer's files need these. The checks only import past them.
_UNUSED = ["click", "tqdm", "pyarrow", "safetensors", "safetensors.numpy", "tokenizers", "PIL"]
_PLACEHOLDER = """import sys
from unittest.mock import MagicMock
for name in {names}:
    sys.modules[name] = MagicMock(__path__=[], __spec__=None, ClickException=Exception, Group=object, Command=object)
"""


def missing_modules():
    return [name for name in ("xxhash", *_UNUSED) if "." not in name and importlib.util.find_spec(name) is None]


def import_path(folder):
    """The folders for PYTHONPATH. `folder` gets the packages' metadata, and stand-ins for missing libraries."""
    for package in PACKAGES:
        project = tomllib.loads((ROOT / package / "pyproject.toml").read_text())["project"]
        metadata = folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
        )
        groups = project.get("entry-points", {}).items()
        lines = [line for group, points in groups for line in (f"[{group}]", *map(" = ".join, points.items()))]
        (metadata / "entry_points.txt").write_text("\n".join(lines))
    for name in missing_modules():
        names = [own for own in _UNUSED if own.partition(".")[0] == name]
        (folder / f"{name}.py").write_text(_PLACEHOLDER.format(names=names) if names else _HASH)
    return [folder, *(ROOT / package / "src" for package in PACKAGES)]
