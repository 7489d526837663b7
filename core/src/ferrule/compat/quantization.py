"""Fills `onnxruntime.quantization`."""

from __future__ import annotations

import importlib
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType


def populate(module: ModuleType) -> None:
    package = sys.modules["onnxruntime"]
    folders = (Path(entry, "onnxruntime") for entry in sys.path)
    real = next((folder for folder in folders if (folder / "quantization/quantize.py").is_file()), None)
    if real is None:
        try:
            ours = importlib.import_module("ferrule_quantize.stand_in")
        except ModuleNotFoundError as error:
            raise ImportError(
                "onnxruntime.quantization needs onnxruntime, or Ferrule's own quantizer. In Ferrule's repository, run: "
                "pip install ./core ./plugins/ep-cpu ./plugins/quantize"
            ) from error
        vars(module).update({name: getattr(ours, name) for name in ours.__all__})
        return
    # It imports helpers from these. Nothing native can load, since `capi` is Ferrule's.
    package.__path__.append(str(real))
    sys.modules["onnxruntime.transformers"].__path__.append(str(real / "transformers"))
    sys.path.append(str(real / "transformers"))  # Its modules import each other by their bare names.
    module.__path__ = [str(real / "quantization")]
    importlib.machinery.SourceFileLoader(module.__name__, str(real / "quantization/__init__.py")).exec_module(module)
