"""ATen's operators in ONNX's, by family."""

from ferrule_ep_training.torch_bridge.operators import conv, elementwise, index, reduce, shape  # noqa: F401
from ferrule_ep_training.torch_bridge.operators.rules import DTYPES, RULES, AtenCall

__all__ = ["DTYPES", "RULES", "AtenCall"]
