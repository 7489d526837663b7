"""onnxruntime's Python API."""
