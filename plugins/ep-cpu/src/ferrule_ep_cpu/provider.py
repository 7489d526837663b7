"""The CPU provider. It imports its compiler on first use, since a stored plan needs none."""

from __future__ import annotations

import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule.errors import InvalidArgument
from ferrule.graph import Evaluator, Graph, Node
from ferrule.providers.cache import cache_folder
from ferrule.providers.contract import Executable, KernelList, ProviderSettings
from ferrule.storage import StoringProvider, Unstorable
from ferrule_ep_cpu.llvm import jit
from ferrule_ep_cpu.runtime.executable import NativeExecutable, Threads
from ferrule_ep_cpu.runtime.layout import LONG_SPIN, MAX_THREADS, SHORT_SPIN
from ferrule_ep_cpu.runtime.phases import PhasedExecutable, Phases
from ferrule_ep_cpu.runtime.pool import default_threads, shared_pool
from ferrule_ep_cpu.runtime.table import StepTable
from ferrule_ep_cpu.target import find_target

if TYPE_CHECKING:
    from ferrule_ep_cpu.compiler.graphs import GraphCompiler


class CpuProvider(StoringProvider):
    def __init__(self, settings: ProviderSettings) -> None:
        super().__init__(settings)
        options = settings.options
        self._target = find_target(options.get("target", ""))
        self._folder = cache_folder("cpu", options.get("cache_dir", ""))
        precision = options.get("precision", "float32")
        if precision not in ("float32", "bfloat16"):
            raise InvalidArgument(f"the CPU's precision is '{precision}', but must be 'float32' or 'bfloat16'")
        self._bfloat16 = precision == "bfloat16" and self._target.has_bfloat16_dot
        if precision == "bfloat16" and not self._bfloat16:
            warnings.warn("this processor has no AVX-512 bfloat16 instructions, so products stay float32", stacklevel=2)

    @functools.cached_property
    def _compiler(self) -> GraphCompiler:
        from ferrule_ep_cpu.compiler.graphs import GraphCompiler
        from ferrule_ep_cpu.compiler.native import Compiler

        level, options = self.settings.optimization_level, self.settings.options
        native = Compiler(self._target, self._folder, level >= 2, level >= 3 and options.get("winograd", True))
        return GraphCompiler(native, is_native=options.get("native", True), bfloat16=self._bfloat16)

    @classmethod
    def kernel_list(cls) -> KernelList:
        from ferrule_ep_cpu.compiler.graphs import kernel_list

        return kernel_list()

    @property
    def evaluator(self) -> Evaluator:
        from ferrule_ep_cpu.numpy_ops import numpy_kernel

        return numpy_kernel

    def supports(self, node: Node) -> str | None:
        return self._compiler.refusal(node)

    def compile(self, graph: Graph) -> Executable:
        return self.restore(self._compiler.compile(graph))

    @property
    def plan_folder(self) -> Path | None:
        return self._folder and self._folder / "plans" if self.settings.options.get("store_plans", True) else None

    @property
    def fingerprint(self) -> str:
        return f"{jit.fingerprint(self._target)} {self._target.name} {self._target.l2_bytes}"

    def store(self, executable: Executable) -> StepTable | Phases:
        if isinstance(executable, NativeExecutable):
            return executable.table
        assert isinstance(executable, PhasedExecutable)
        for part in executable.phases.parts:
            if isinstance(part.work, Node) and part.work.attributes.get("seed") is not None:
                raise Unstorable(f"{part.work} would repeat its numbers if a restored plan had to start over")
        return executable.phases

    def restore(self, data: StepTable | Phases) -> Executable:
        spins = LONG_SPIN if self.settings.options.get("spin_after_run", True) else SHORT_SPIN
        threads = Threads(
            shared_pool(self._folder), min(self.settings.threads or default_threads(), MAX_THREADS), spins
        )
        return NativeExecutable(data, threads) if isinstance(data, StepTable) else PhasedExecutable(data, threads)
