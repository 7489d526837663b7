"""Ferrule runs ONNX models, with the Python API of onnxruntime."""
