"""OpenVINO, imported so that it sends no telemetry."""

import functools
import importlib
import sys
from typing import Any

_TELEMETRY = "openvino_telemetry"


def _imported() -> Any:
    """OpenVINO's converter takes a stub that does nothing if the telemetry package cannot be imported."""
    earlier = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]
        if earlier is not None:
            sys.modules[_TELEMETRY] = earlier


openvino = _imported()


@functools.cache
def core() -> Any:
    made = openvino.Core()
    made.set_property({"ENABLE_MMAP": False})  # A segment's files are removed once it is built.
    return made
