"""The object code of the driver and the workers, which every module shares."""

from __future__ import annotations

import sys
from pathlib import Path

from ferrule_ep_cpu.llvm import ir, jit
from ferrule_ep_cpu.runtime import adapter, driver, layout, memory, workers
from ferrule_ep_cpu.target import Target, find_target

_code: list[bytes] = []


def runtime_functions(target: Target) -> list[ir.IrFunction]:
    return [*workers.worker_functions(target), driver.driver(), *adapter.adapter_functions()]


def runtime_code(folder: Path | None) -> bytes:
    """Generating the IR would be a tenth of a warm start, so the cache knows it by the files that generate it."""
    if not _code:
        target = find_target("generic")
        files = [Path(str(module.__file__)) for module in (adapter, driver, ir, layout, memory, workers)]
        has_source = all(map(Path.is_file, files))  # A frozen program may have none.
        subject = b"".join([sys.version.encode(), *map(Path.read_bytes, files)]) if has_source else b""
        _code.append(jit.cached_code(subject, lambda: _text(target), target, folder if has_source else None))
    return _code[0]


def _text(target: Target) -> str:
    return ir.module_text(runtime_functions(target))
