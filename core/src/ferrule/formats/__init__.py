"""Reading and writing ONNX files."""

from ferrule.formats.files import read_model
from ferrule.formats.model import Declaration, Model

__all__ = ["Declaration", "Model", "read_model"]
