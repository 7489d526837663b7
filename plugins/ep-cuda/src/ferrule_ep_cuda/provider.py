"""The CUDA provider."""

from __future__ import annotations

import functools

from ferrule.graph import DType
from ferrule.providers import ProviderSettings
from ferrule_ep_cuda.blas import TYPES
from ferrule_ep_cuda.device import CudaDevice
from ferrule_ep_cuda.products import LibraryProduct, adopt_product, library_algorithms
from ferrule_simt import SimtCompiler, SimtProvider

_AMPERE = 80  # Before sm_80, cuBLAS has no bfloat16, so those products take the tiled kernel.


class CudaProvider(SimtProvider):
    def __init__(self, settings: ProviderSettings) -> None:
        device = CudaDevice(settings.options)
        dtypes = [dtype for dtype in TYPES if dtype is not DType.BFLOAT16 or device.architecture >= _AMPERE]
        adopt = functools.partial(adopt_product, dtypes=dtypes)
        compiler = SimtCompiler(
            device.target, settings.optimization_level >= 2, adopt, {LibraryProduct: library_algorithms}
        )
        super().__init__(settings, device, compiler)
