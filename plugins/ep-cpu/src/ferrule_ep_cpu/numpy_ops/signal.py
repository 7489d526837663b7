"""Fourier transforms."""

from __future__ import annotations

import numpy as np

from ferrule.graph import Array, Node
from ferrule_ep_cpu.numpy_ops.table import kernel


@kernel("DFT")
def dft(
    node: Node, x: Array, length: Array | None = None, axis: Array | None = None, *, inverse: int, onesided: int
) -> Array:
    index = (-2 if axis is None else axis.item()) % x.ndim
    count = None if length is None else length.item()
    signal: Array = np.ascontiguousarray(x, np.float64)
    signal = (signal.view(np.complex128) if x.shape[-1] == 2 else signal)[..., 0]
    if inverse and onesided:
        return np.fft.irfft(signal, count, index)[..., None]
    y = (np.fft.ifft if inverse else np.fft.fft)(signal, count, index)
    y = y.take(range(y.shape[index] // 2 + 1), index) if onesided else y
    return np.stack([y.real, y.imag], -1)
