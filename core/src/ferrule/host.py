"""The system that this process runs on."""

from __future__ import annotations

import platform
import sys


def host_target() -> str:
    """As `ferrule compile --target` names it."""
    system = {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
    machine = platform.machine().lower()
    if machine in ("arm64", "aarch64"):
        return f"{system}-aarch64" if system == "linux" else f"{system}-arm64"
    return f"{system}-x86_64" if machine == "amd64" else f"{system}-{machine}"
