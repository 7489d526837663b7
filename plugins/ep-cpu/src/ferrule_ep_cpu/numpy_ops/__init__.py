"""NumPy kernels for every primitive: they fold constants, run the long tail, and are the oracle for native code."""

from ferrule_ep_cpu.numpy_ops import (  # noqa: F401
    conv,
    elementwise,
    index,
    linear,
    ml,
    random,
    recurrent,
    reduce,
    sequence,
    shape,
    signal,
    text,
    vision,
)
from ferrule_ep_cpu.numpy_ops.table import KERNELS, numpy_kernel

__all__ = ["KERNELS", "numpy_kernel"]
