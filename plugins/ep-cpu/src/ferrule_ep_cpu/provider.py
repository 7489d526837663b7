"""The CPU provider."""

from __future__ import annotations

import warnings

from ferrule.errors import InvalidArgument
from ferrule.graph import DType, Evaluator, Graph, Node, TensorType
from ferrule.lowering import prepare, support
from ferrule.lowering.narrow import bfloat16_products, byte_products
from ferrule.ops.common import HALVES
from ferrule.passes import decompose
from ferrule.providers.cache import cache_folder
from ferrule.providers.contract import Executable, KernelList, Provider, ProviderSettings
from ferrule_ep_cpu.compiler.native import Compiler
from ferrule_ep_cpu.compiler.phases import compile_phases
from ferrule_ep_cpu.kernels.dots import byte_operand, has_bfloat16_dot
from ferrule_ep_cpu.numpy_ops import KERNELS, numpy_kernel
from ferrule_ep_cpu.runtime.layout import LONG_SPIN, MAX_THREADS, SHORT_SPIN
from ferrule_ep_cpu.runtime.pool import default_threads
from ferrule_ep_cpu.target import find_target

# NumPy could compute these in 16-bit floats, but between casts they are native.
_WIDENED = support.OPERATORS - {*support.MOVERS, "BitCast", "Range"}


def _computes_in_halves(node: Node) -> bool:
    has_halves = any(isinstance(x.type, TensorType) and x.dtype in HALVES for x in node.operands)
    return has_halves and node.op in _WIDENED


class CpuProvider(Provider):
    def __init__(self, settings: ProviderSettings) -> None:
        super().__init__(settings)
        options = settings.options
        self._is_native = options.get("native", True)
        self._compiler = Compiler(
            find_target(options.get("target", "")),
            min(settings.threads or default_threads(), MAX_THREADS),
            cache_folder("cpu", options.get("cache_dir", "")),
            fuse=settings.optimization_level >= 2,
            winograd=settings.optimization_level >= 3 and options.get("winograd", True),
            idle_spins=LONG_SPIN if options.get("spin_after_run", True) else SHORT_SPIN,
        )
        target, precision = self._compiler.target, options.get("precision", "float32")
        self._rewrites = [byte_products(left)] if (left := byte_operand(target)) else []
        if precision not in ("float32", "bfloat16"):
            raise InvalidArgument(f"the CPU's precision is '{precision}', but must be 'float32' or 'bfloat16'")
        if precision == "bfloat16" and has_bfloat16_dot(target):
            self._rewrites.append(bfloat16_products)
        elif precision == "bfloat16":
            warnings.warn("this processor has no AVX-512 bfloat16 instructions, so products stay float32", stacklevel=2)

    @classmethod
    def kernel_list(cls) -> KernelList:
        whole = {op: frozenset({DType.FLOAT}) for op in support.OPERATORS if not op.startswith("ferrule.")}
        return whole | {op: frozenset(DType) - HALVES if op in _WIDENED else None for op in KERNELS}

    def _takes_natively(self, node: Node) -> bool:
        return self._is_native and self._compiler.takes(node)

    def supports(self, node: Node) -> str | None:
        if _computes_in_halves(node):
            return "it computes in float32, not in 16-bit floats"
        return None if node.op in KERNELS or self._takes_natively(node) else "it has no kernel for this operator"

    def compile(self, graph: Graph) -> Executable:
        graph.evaluator = numpy_kernel
        if self._is_native:
            prepare(graph, *self._rewrites, fuse=self._compiler.fuse)
            if any(node.op not in KERNELS and not self._takes_natively(node) for node in graph.nodes):
                decompose(graph, lambda node: node.op not in KERNELS and not self._takes_natively(node))
        return compile_phases(graph, self._takes_natively, self._compiler.compile, self._compiler.weights.get)

    @property
    def evaluator(self) -> Evaluator:
        return numpy_kernel
