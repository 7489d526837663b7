"""The part of a GPU provider that does not depend on the driver."""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakValueDictionary

from ferrule.graph import Constant, Graph, Node
from ferrule.providers import Executable, KernelList, Provider, ProviderSettings
from ferrule.toolkit import debug
from ferrule_simt import operators
from ferrule_simt.calls import calls_of
from ferrule_simt.compiler import SimtCompiler
from ferrule_simt.device import SimtDevice, program_text
from ferrule_simt.executable import SimtExecutable
from ferrule_simt.memory import SimtBuffer


class SimtProvider(Provider):
    def __init__(self, settings: ProviderSettings, device: SimtDevice, compiler: SimtCompiler) -> None:
        super().__init__(settings)
        self._device = device
        self._compiler = compiler
        # Shared by the variants and subgraphs of the session.
        self._weights: WeakValueDictionary[Hashable, SimtBuffer] = WeakValueDictionary()

    @classmethod
    def kernel_list(cls) -> KernelList:
        return operators.kernel_list()

    @property
    def device(self) -> SimtDevice:
        return self._device

    def supports(self, node: Node) -> str | None:
        return operators.refusal(node, self._compiler.target)

    def compile(self, graph: Graph) -> Executable:
        module = self._compiler.compile(graph, self._upload)
        if debug.enabled("ir"):
            debug.show("ir", graph.name, program_text(self._compiler.target, calls_of(module.kernels)))
        return SimtExecutable(module, self._device)

    def _upload(self, constant: Constant) -> SimtBuffer:
        buffer = self._weights.get(constant.key)
        if buffer is None:
            buffer = self._device.allocate(constant.shape, constant.dtype.numpy)
            self._device.write(buffer, constant.read())
            self._weights[constant.key] = buffer
        return buffer
