"""Reading and writing ONNX files."""

from ferrule.formats.files import read_model
from ferrule.formats.model import MAX_EMBEDDED_BYTES, Declaration, Model
from ferrule.formats.writing import write_onnx

__all__ = ["MAX_EMBEDDED_BYTES", "Declaration", "Model", "read_model", "write_onnx"]
