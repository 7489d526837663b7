"""All that exists only to imitate onnxruntime: its name, version number, private attributes and helper modules.

`site/` holds a package and a distribution called `onnxruntime`. Putting that folder on the path is all it takes,
for imports, for checks of package metadata and for child processes.
"""

from __future__ import annotations

import importlib.machinery
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import ferrule
from ferrule import errors
from ferrule.graph import DType
from ferrule.providers.manifest import parse_type
from ferrule.session import absent, session

VERSION = "1.32.0"  # Also in the name and the METADATA of the distribution in `site/`.

_SITE = str(Path(__file__).absolute().with_name("site"))
_FERRULES_OWN = (
    "errors", "get_manifest", "has_kernel", "load_model", "register_operator", "register_provider",
    "replace_onnxruntime", "unregister_provider",
)  # fmt: skip
_ERRORS = (
    "EPFail", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented",
    "RuntimeException",
)  # fmt: skip
_NEVER_RAISED = (
    "DeviceReset", "EngineError", "ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NoModel", "NotFound",
)  # fmt: skip


def replace_onnxruntime() -> None:
    """Make `import onnxruntime` give Ferrule, in this process and in those that it starts."""
    loaded = sys.modules.get("onnxruntime")
    if loaded is not None and not hasattr(loaded, "__ferrule__"):
        raise errors.Fail(
            "onnxruntime is imported already. Call ferrule.replace_onnxruntime() before the imports that use it, "
            "or start the program with `ferrule exec`."
        )
    sys.path[:] = [_SITE, *(entry for entry in sys.path if entry != _SITE)]
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", _SITE)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *inherited])


class InferenceSession(session.InferenceSession):
    """With the private attributes that clients read. They may also set them."""

    def __init__(self, path_or_bytes: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(path_or_bytes, *arguments, **keywords)
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else self._source
        self._sess_options = self.get_session_options()
        self._inputs_meta = self.get_inputs()
        self._outputs_meta = self.get_outputs()
        self._model_meta = self.get_modelmeta()

    def _open(self, asked: Any) -> None:
        super()._open(asked)
        self._providers = self.get_providers()
        self._provider_options = self.get_provider_options()


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return {found.name: found.type for found in ort_session.get_inputs()}[name]

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return {found.name: found.type for found in ort_session.get_outputs()}[name]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return parse_type(ort_type).numpy.type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return int(parse_type(ort_type))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        name = "bfloat16" if parse_type(ort_type) is DType.BFLOAT16 else parse_type(ort_type).numpy.name
        return getattr(importlib.import_module("torch"), name)

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return getattr(importlib.import_module("torch"), np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return np.dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        described = (*ort_session.get_inputs(), *ort_session.get_outputs())
        return {found.name: TypeHelper.ort_type_to_numpy_type(found.type) for found in described}


def populate(package: ModuleType) -> None:
    """Fill the package `onnxruntime`, and add its modules."""
    api = {name: getattr(ferrule, name) for name in ferrule.__all__ if name not in _FERRULES_OWN}
    api |= {
        "InferenceSession": InferenceSession,
        "get_version_string": lambda: VERSION,
    }
    raised = {name: getattr(errors, name) for name in _ERRORS}
    raised |= {name: type(name, (errors.FerruleError,), {}) for name in _NEVER_RAISED}
    vars(package).update(api, __version__=VERSION, __ferrule__=ferrule.__version__, __getattr__=_missing)
    modules: dict[str, dict[str, Any]] = {
        "capi": {},
        "capi._pybind_state": api | raised,
        "capi.onnxruntime_pybind11_state": api | raised,
        "capi.onnxruntime_inference_collection": api | {"Session": InferenceSession},
        "transformers": {},
        "transformers.io_binding_helper": {"TypeHelper": TypeHelper},
    }
    for path, contents in modules.items():
        name = f"{package.__name__}.{path}"
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(contents, __path__=[], __spec__=importlib.machinery.ModuleSpec(name, None, is_package=True))
        vars(module)["__getattr__"] = _missing
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)


def _missing(name: str) -> Any:
    if name in absent.ADVICE:
        raise absent.refusal(name)
    raise AttributeError(f"Ferrule stands in for onnxruntime in this process, and has no '{name}'")
