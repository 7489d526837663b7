"""The WebGPU provider."""

from __future__ import annotations

from ferrule.graph import DType, Node, TensorType
from ferrule.providers import KernelList, ProviderSettings
from ferrule_ep_webgpu.device import WebGpuDevice
from ferrule_ep_webgpu.discovery import choose
from ferrule_simt import SimtCompiler, SimtProvider


class WebGpuProvider(SimtProvider):
    def __init__(self, settings: ProviderSettings) -> None:
        self._context = context = choose(settings.options["device_id"], settings.options["device"])
        compiler = SimtCompiler(context.target, fuse=settings.optimization_level >= 2, refines=True)
        super().__init__(settings, WebGpuDevice(context), compiler)

    @classmethod
    def kernel_list(cls) -> KernelList:
        return {op: types and types - {DType.DOUBLE} for op, types in super().kernel_list().items()}

    def supports(self, node: Node) -> str | None:
        for value in (*node.operands, *node.outputs):
            nbytes = value.size * value.dtype.itemsize if isinstance(value.type, TensorType) else None
            if isinstance(nbytes, int) and nbytes > self._context.largest_buffer:
                return f"'{value.name}' is larger than the adapter's largest buffer"
        if len(node.operands) > self._context.most_buffers // 2 and node.op != "Concat":
            return "it has more tensors than the adapter can bind"
        return super().supports(node)
