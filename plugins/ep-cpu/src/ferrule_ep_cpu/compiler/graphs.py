"""Which nodes the provider takes, and the way from a graph of them to its module."""

from __future__ import annotations

from ferrule.graph import DType, Graph, Node, TensorType, decomposition
from ferrule.lowering import LOWERED, MOVERS, prepare
from ferrule.module import Module
from ferrule.ops import BYTES, HALVES
from ferrule.passes import apply, decompose, fold
from ferrule.providers import KernelList
from ferrule_ep_cpu.compiler.native import NativeCompiler
from ferrule_ep_cpu.kernels.dots import byte_operand
from ferrule_ep_cpu.kernels.random import hashed_draws
from ferrule_ep_cpu.kernels.roi_align import wide_roi_align
from ferrule_ep_cpu.numpy_ops import KERNELS, numpy_kernel
from ferrule_ep_cpu.rules.bfloat16_matmul import bfloat16_products
from ferrule_ep_cpu.rules.deformable import deformable_convolutions
from ferrule_ep_cpu.rules.encoders import string_categories
from ferrule_ep_cpu.rules.group_norm import group_norms
from ferrule_ep_cpu.rules.int8_matmul import byte_products
from ferrule_ep_cpu.rules.integer_convolution import integer_convolutions, is_direct
from ferrule_ep_cpu.rules.integer_power import integer_powers
from ferrule_ep_cpu.rules.pooling import large_pools
from ferrule_ep_cpu.rules.qdq import dequantized_products, feeds_integer_product
from ferrule_ep_cpu.rules.single_steps import single_steps

# NumPy could compute these in 16-bit floats, but between casts they are native.
_WIDENED = LOWERED - {*MOVERS, "BitCast", "Range"}


def kernel_list() -> KernelList:
    whole = {op: frozenset({DType.FLOAT}) for op in LOWERED if not op.startswith("ferrule.")}
    whole["ConvInteger"] = frozenset(BYTES)
    return whole | {op: frozenset(DType) - HALVES if op in _WIDENED else None for op in KERNELS}


class GraphCompiler:
    def __init__(self, native: NativeCompiler, *, is_native: bool, bfloat16: bool) -> None:
        self._native = native
        self._is_native = is_native
        left = byte_operand(native.target)
        self._rewrites = [integer_convolutions(left), hashed_draws, wide_roi_align]
        self._rewrites += [deformable_convolutions, large_pools]
        if left is not None:
            self._rewrites.append(byte_products(left))
        self._rewrites += [integer_powers, string_categories]
        if native.fuse:
            self._rewrites.extend([single_steps, group_norms])
        if bfloat16:
            self._rewrites.append(bfloat16_products)
        # Without a dot product of bytes, float32 is as fast.
        self._multiplies_codes = is_native and native.fuse and left is not None

    def _takes_natively(self, node: Node) -> bool:
        return self._is_native and self._native.takes(node)

    def _lacks_kernel(self, node: Node) -> bool:
        if node.op == "DequantizeLinear" and self._multiplies_codes and feeds_integer_product(node):
            return False
        if node.op == "ConvInteger" and self._is_native and is_direct(node):
            return False
        return node.op not in KERNELS and not self._takes_natively(node)

    def refusal(self, node: Node) -> str | None:
        if node.op in _WIDENED and any(isinstance(x.type, TensorType) and x.dtype in HALVES for x in node.operands):
            return "it computes in float32, not in 16-bit floats"
        return "it has no kernel for this operator" if self._lacks_kernel(node) else None

    def compile(self, whole: Graph, *, is_whole: bool) -> tuple[Module, list[Node]]:
        for graph in whole.with_regions():
            graph.evaluator = numpy_kernel
            if self._multiplies_codes and any(node.op == "DequantizeLinear" for node in graph.nodes):
                apply(graph, dequantized_products, fold)
            if self._is_native:
                prepare(graph, *self._rewrites, fuse=self._native.fuse)
                if any(node.op in decomposition and self._lacks_kernel(node) for node in graph.nodes):
                    decompose(graph, self._lacks_kernel)
        return self._native.compile(whole, is_native=self._is_native, is_whole=is_whole)
