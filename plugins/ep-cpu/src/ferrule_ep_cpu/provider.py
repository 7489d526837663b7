"""The CPU provider. It imports its compiler on first use, since a stored plan needs none."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule.errors import InvalidArgument
from ferrule.graph import Evaluator, Graph, Node
from ferrule.module import Callee, Entry, Interpreter, Module, ModuleProvider, NodeCallee
from ferrule.providers import Executable, KernelList, ProviderSettings
from ferrule.toolkit import cache, cached_property, no_fork, usable_cores
from ferrule_ep_cpu.llvm import jit
from ferrule_ep_cpu.runtime.entry import Host, NativeEntry
from ferrule_ep_cpu.runtime.frames import Threads
from ferrule_ep_cpu.runtime.layout import LONG_SPIN, MAX_THREADS, SHORT_SPIN
from ferrule_ep_cpu.runtime.pool import shared_pool
from ferrule_ep_cpu.runtime.segments import SegmentExecutable
from ferrule_ep_cpu.target import find_target

if TYPE_CHECKING:
    from ferrule_ep_cpu.compiler.graphs import GraphCompiler


class CpuProvider(ModuleProvider):
    def __init__(self, settings: ProviderSettings) -> None:
        super().__init__(settings)
        options = settings.options
        self._target = find_target(options.get("target", ""))
        self._is_native = options.get("native", True)
        self._folder = cache.cache_folder("cpu", options.get("cache_dir", ""))
        precision = options.get("precision", "float32")
        if precision not in ("float32", "bfloat16"):
            raise InvalidArgument(f"the CPU's precision is '{precision}', but must be 'float32' or 'bfloat16'")
        self._bfloat16 = precision == "bfloat16" and self._target.has_bfloat16_dot
        if precision == "bfloat16" and not self._bfloat16:
            warnings.warn("this processor has no AVX-512 bfloat16 instructions, so products stay float32", stacklevel=2)

    @cached_property
    def _compiler(self) -> GraphCompiler:
        with no_fork:
            from ferrule_ep_cpu.compiler.graphs import GraphCompiler
            from ferrule_ep_cpu.compiler.native import NativeCompiler
            from ferrule_ep_cpu.compiler.objects import KernelCache

        level = self.settings.optimization_level
        winograd = level >= 3 and self.settings.options.get("winograd", True)
        kernels = KernelCache(self._target, self._folder)
        native = NativeCompiler(self._target, kernels, fuse=level >= 2, winograd=winograd)
        return GraphCompiler(native, is_native=self._is_native, bfloat16=self._bfloat16)

    @cached_property
    def _host(self) -> Host:
        spins = LONG_SPIN if self.settings.options.get("spin_after_run", True) else SHORT_SPIN
        count = min(self.settings.threads or usable_cores(), MAX_THREADS)
        return Host(Threads(shared_pool(self._folder), count, spins))

    @classmethod
    def kernel_list(cls) -> KernelList:
        with no_fork:
            from ferrule_ep_cpu.compiler.graphs import kernel_list

        return kernel_list()

    @property
    def evaluator(self) -> Evaluator:
        with no_fork:
            from ferrule_ep_cpu.numpy_ops import numpy_kernel

        return numpy_kernel

    @property
    def reads_sizes(self) -> bool:
        return self._is_native

    def supports(self, node: Node) -> str | None:
        return self._compiler.refusal(node)

    def compile(self, graph: Graph) -> Executable:
        module, called = self._compiler.compile(graph, is_whole=False)
        return SegmentExecutable(self.load(module, [NodeCallee(node, self.evaluator) for node in called]))

    def lower(self, graph: Graph) -> tuple[Module, list[Node]]:
        return self._compiler.compile(graph, is_whole=True)

    def load(self, module: Module, callees: Sequence[Callee]) -> Entry:
        return NativeEntry(module, callees, self._host) if self._is_native else Interpreter(module, callees)

    @property
    def plan_folder(self) -> Path | None:
        return self._folder and self._folder / "plans" if self.settings.options.get("store_plans", True) else None

    @property
    def fingerprint(self) -> str:
        return f"{jit.fingerprint(self._target)} {self._target.name} {self._target.l2_bytes}"
