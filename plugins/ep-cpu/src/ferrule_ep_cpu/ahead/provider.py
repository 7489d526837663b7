"""The CPU provider's compiler, for a target that this process need not be able to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule.graph import Evaluator, Graph, Node
from ferrule.lowering import NodeRule
from ferrule.module import Callee, Entry, Interpreter, Module, ModuleProvider
from ferrule.providers import Executable, KernelList, ProviderSettings
from ferrule_ep_cpu.ahead.rewrites import without_numpy
from ferrule_ep_cpu.ahead.units import KernelText
from ferrule_ep_cpu.compiler.graphs import GraphCompiler, kernel_list
from ferrule_ep_cpu.compiler.native import NativeCompiler
from ferrule_ep_cpu.compiler.objects import Generated, KernelCache
from ferrule_ep_cpu.kernels.float64_matmul import lower_float64_product, takes_float64_product
from ferrule_ep_cpu.numpy_ops import numpy_kernel
from ferrule_ep_cpu.target import Target


class AheadProvider(ModuleProvider):
    """The kernels of its modules are `KernelText`s. An entry can run its prologue, and no more."""

    def __init__(self, target: Target) -> None:
        super().__init__(ProviderSettings({}, 1, 99))
        self._compiler = _AllNative(_WithoutBlas(target, _Texts(target, None), fuse=True, winograd=True))

    @classmethod
    def kernel_list(cls) -> KernelList:
        return kernel_list()

    @property
    def evaluator(self) -> Evaluator:
        return numpy_kernel

    @property
    def reads_sizes(self) -> bool:
        return True

    def supports(self, node: Node) -> str | None:
        return self._compiler.refusal(node)

    def compile(self, graph: Graph) -> Executable:
        raise NotImplementedError("a segment cannot be compiled ahead of time")

    def lower(self, graph: Graph) -> tuple[Module, list[Node]]:
        return self._compiler.compile(graph, is_whole=True)

    def load(self, module: Module, callees: Sequence[Callee]) -> Entry:
        return Interpreter(module, callees)


class _WithoutBlas(NativeCompiler):
    def own_rule(self, node: Node) -> NodeRule | None:
        return lower_float64_product if takes_float64_product(node) else super().own_rule(node)


class _AllNative(GraphCompiler):
    def __init__(self, native: NativeCompiler) -> None:
        super().__init__(native, is_native=True, bfloat16=False)
        self._rewrites.append(without_numpy)


class _Texts(KernelCache):
    """Leaves LLVM's work for later, when it is known which kernels the library needs."""

    def jobs(self, kernels: list[Generated]) -> list[Callable[[], bytes]]:
        return []

    def compile(self, generated: Generated) -> Any:
        assert generated.function is not None
        return KernelText.of(generated.function)
