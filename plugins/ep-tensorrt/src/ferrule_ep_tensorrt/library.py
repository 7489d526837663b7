"""TensorRT, imported when a session first needs it, and its one logger."""

import functools
import importlib
import importlib.util
import logging
import sys
from typing import Any

from ferrule.errors import EPFail

_INSTALL = "Install ferrule-ep-tensorrt with the extra that matches your driver: [cuda12] or [cuda13]"
_MAJOR_VERSION = "11"


def require_installed() -> None:
    if "tensorrt" not in sys.modules and importlib.util.find_spec("tensorrt") is None:
        raise EPFail(f"TensorRT is not installed. {_INSTALL}")


@functools.cache
def tensorrt() -> Any:
    try:
        module = importlib.import_module("tensorrt")
    except (ImportError, OSError) as error:
        raise EPFail(f"TensorRT cannot be imported ({error}). {_INSTALL}") from error
    if module.__version__.partition(".")[0] != _MAJOR_VERSION:
        raise EPFail(f"TensorRT {module.__version__} is installed, but this needs {_MAJOR_VERSION}. {_INSTALL}")
    return module


@functools.cache
def logger() -> Any:
    """TensorRT keeps the first logger that it gets, and tells the cause of a failure to that alone."""
    trt = tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = ""

        def log(self, severity: Any, message: str) -> None:
            logging.getLogger("ferrule").debug("TensorRT: %s", message)
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.last_error = message

    made = Logger()
    trt.init_libnvinfer_plugins(made, "")  # The parser takes some operators, such as RoiAlign, from plugins.
    return made


def checked(result: Any, action: str) -> Any:
    """TensorRT reports a failure by returning None or False."""
    if result is None or result is False:
        raise EPFail(f"TensorRT could not {action}: {logger().last_error or 'it gave no reason'}")
    return result
