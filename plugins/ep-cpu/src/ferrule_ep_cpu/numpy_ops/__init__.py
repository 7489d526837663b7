"""NumPy kernels for every primitive: they fold constants, run the long tail, and are the oracle for native code."""

from ferrule_ep_cpu.numpy_ops import conv, elementwise, index, linear, reduce, shape  # noqa: F401
from ferrule_ep_cpu.numpy_ops.table import KERNELS, numpy_kernel

__all__ = ["KERNELS", "numpy_kernel"]
