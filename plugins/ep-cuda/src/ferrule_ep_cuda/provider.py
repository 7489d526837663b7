"""The CUDA provider."""

from __future__ import annotations

import functools
import warnings
from dataclasses import replace

from ferrule.errors import FallbackWarning
from ferrule.graph import DType, Graph
from ferrule.lowering import Product, Step
from ferrule.providers import Executable, ProviderSettings
from ferrule_ep_cuda import first_use
from ferrule_ep_cuda.device import CudaDevice
from ferrule_ep_cuda.products import LibraryProduct, adopt_product, library_algorithms
from ferrule_simt import SimtCompiler, SimtProvider

_AMPERE = 80  # From sm_80 on, tensor cores take bfloat16 and TF32.
_WITH_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "MatMul", "com.microsoft.MatMulNBits"}


class CudaProvider(SimtProvider):
    def __init__(self, settings: ProviderSettings) -> None:
        device = CudaDevice(settings.options)
        adopt = functools.partial(_adopt, device, settings.options["use_cublas"])
        compiler = SimtCompiler(
            device.target, settings.optimization_level >= 2, adopt, {LibraryProduct: library_algorithms}, refines=True
        )
        super().__init__(settings, device, compiler)
        types = {DType.FLOAT16, DType.BFLOAT16, *([DType.FLOAT] if settings.options["use_tf32"] else [])}
        self._tensor_core_types = frozenset(types if device.architecture >= _AMPERE else ())

    def compile(self, graph: Graph) -> Executable:
        if self._tensor_core_types and any(node.op in _WITH_PRODUCTS for node in graph.nodes):
            target = self.device.target
            if first_use.tensor_cores_work(self.device, replace(target, tensor_core_types=frozenset({DType.FLOAT}))):
                self._compiler = replace(
                    self._compiler, target=replace(target, tensor_core_types=self._tensor_core_types)
                )
        return super().compile(graph)


def _adopt(device: CudaDevice, uses_cublas: bool, step: Step) -> None:
    if isinstance(step.kernel, Product) and step.kernel.dtype is DType.BFLOAT16 and device.architecture < _AMPERE:
        warnings.warn(
            f"The GPU {device} (sm_{device.architecture}) has no bfloat16, so such products run without cuBLAS and "
            "tensor cores, and slower than float32 ones. Use float16 or float32.",
            FallbackWarning,
            stacklevel=2,
        )
    elif uses_cublas:
        adopt_product(step, functools.partial(first_use.library_works, device))
