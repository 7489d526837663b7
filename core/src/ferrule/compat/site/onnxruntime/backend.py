"""onnxruntime's `onnx.backend` interface."""

from ferrule.backend import is_compatible, prepare, run, supports_device

__all__ = ["is_compatible", "prepare", "run", "supports_device"]
