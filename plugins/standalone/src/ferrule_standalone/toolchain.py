"""Clang, LLD and the archiver, as the `ziglang` package holds them."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ferrule.errors import Fail, RuntimeException
from ferrule_standalone.systems import System

SOURCES = Path(__file__).parent / "c"

# Nothing here comes from a C library or a compiler's own run-time library.
_C_OPTIONS = (
    "-std=gnu17", "-O2", "-ffreestanding", "-nostdinc", "-fvisibility=hidden", "-fno-stack-protector",
    "-fno-strict-aliasing", "-fno-ident", "-ffunction-sections", "-fdata-sections",
)  # fmt: skip


class Toolchain:
    """Works in `folder`, with relative names, so that no path reaches what it makes."""

    def __init__(self, system: System, folder: Path) -> None:
        spec = importlib.util.find_spec("ziglang")
        if spec is None or spec.origin is None:
            raise Fail("the package ziglang, which holds the linker, is missing. Install ferrule-standalone again.")
        self.system = system
        self.folder = folder
        self._home = Path(spec.origin).parent
        self.library = self._home / "lib"

    def write(self, name: str, content: str | bytes) -> str:
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def run(self, *arguments: str) -> None:
        program = self._home / ("zig.exe" if sys.platform == "win32" else "zig")
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(self.folder / "cache"))
        # Clang would search the folders in these before its own.
        environment = {key: value for key, value in os.environ.items() if key not in ("CPATH", "C_INCLUDE_PATH")}
        done = subprocess.run(
            [program, *arguments], cwd=self.folder, env=environment | caches, capture_output=True, check=False
        )
        if done.returncode:
            raise RuntimeException(f"`zig {arguments[0]}` failed:\n{done.stderr.decode(errors='replace')[-4000:]}")

    def compile(self, source: str | Path, definitions: Mapping[str, object] | None = None) -> str:
        """Returns the object file's name."""
        result = f"{Path(source).stem}.o"
        options = [*_C_OPTIONS, *(f"-D{name}={value}" for name, value in (definitions or {}).items())]
        if self.system.object_format == "wasm":
            options += [f"-m{feature}" for feature in sorted(self.system.baseline.features)]
        elif self.system.object_format != "coff":
            options.append("-fPIC")
        else:
            options.append("-mno-incremental-linker-compatible")  # Or the object holds the time.
        if self.system.architecture == "aarch64":
            options.append("-mno-outline-atomics")
        folders = ["-isystem", str(self.library / "include"), "-I", str(SOURCES), "-I", "."]
        self.run("clang", "-target", self.system.triple, *options, *folders, "-c", str(source), "-o", result)
        return result

    def archive(self, result: str, objects: Sequence[str]) -> None:
        kind = {"elf": "gnu", "coff": "coff", "macho": "darwin"}[self.system.object_format]
        self.run("ar", f"--format={kind}", "rcsD", result, *objects)
