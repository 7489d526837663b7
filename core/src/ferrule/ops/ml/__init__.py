"""The `ai.onnx.ml` domain."""

from ferrule.ops.ml import features, forest, linear, trees  # noqa: F401
