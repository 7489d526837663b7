"""Which nodes become native code, and the way from a prepared graph to its module."""

from __future__ import annotations

import functools

from ferrule.graph import Array, DType, Graph, Node, dims
from ferrule.lowering import (
    SOFTMAX_PRODUCT,
    Backend,
    CodedMatrix,
    Group,
    NodeRule,
    Product,
    Schedule,
    Step,
    View,
    assemble,
    can_lower,
    constants_of,
    lower,
    lower_product,
    volume,
)
from ferrule.module import Module
from ferrule_ep_cpu.compiler.objects import KernelCache, ModuleKernels
from ferrule_ep_cpu.compiler.weights import Weights
from ferrule_ep_cpu.kernels.amx_matmul import may_pay, on_unit
from ferrule_ep_cpu.kernels.amx_operands import EXACT_FLOATS
from ferrule_ep_cpu.kernels.elements import has_stored_operands
from ferrule_ep_cpu.kernels.linear_attention import lower_linear_attention, takes_linear_attention
from ferrule_ep_cpu.kernels.masks import lower_compress, lower_non_zero
from ferrule_ep_cpu.kernels.matmul import is_shallow
from ferrule_ep_cpu.kernels.packing import BLOCK, CodePanels, Panels
from ferrule_ep_cpu.kernels.product_task import PanelProduct
from ferrule_ep_cpu.kernels.quantized_panels import Codes
from ferrule_ep_cpu.kernels.random import RANDOM_DRAW, RANDOM_KEY, lower_random_key
from ferrule_ep_cpu.kernels.ranges import lower_range, takes_range
from ferrule_ep_cpu.kernels.recurrent import SCANS, lower_scan, takes_scan
from ferrule_ep_cpu.kernels.roi_align import lower_roi_align, takes_roi_align
from ferrule_ep_cpu.kernels.selection import lower_top_k
from ferrule_ep_cpu.kernels.suppression import lower_suppression
from ferrule_ep_cpu.kernels.tile import BFLOAT16, BYTES, FLOAT32, INT8, INT16
from ferrule_ep_cpu.kernels.trees import FOREST, lower_forest, takes_forest
from ferrule_ep_cpu.kernels.unique import lower_unique
from ferrule_ep_cpu.llvm.codegen import in_background
from ferrule_ep_cpu.rules.depthwise import lower_depthwise
from ferrule_ep_cpu.rules.encoders import lower_categories, lower_labels, takes_categories, takes_labels
from ferrule_ep_cpu.rules.gathers import lower_plane_gathers
from ferrule_ep_cpu.rules.max_pool_indices import lower_max_pool, takes_max_pool
from ferrule_ep_cpu.rules.padding import lower_constant_pad, lower_folded_pad
from ferrule_ep_cpu.rules.planar import lower_planar
from ferrule_ep_cpu.rules.statistics import lower_strided_rows
from ferrule_ep_cpu.rules.winograd import lower_winograd
from ferrule_ep_cpu.target import Target

# LLVM has no float64 form of these.
_FLOAT32_ONLY = frozenset({"Erf", "Expm1", "Log1p"})
_FAR_STRIDE = 128
_MANY_COLUMNS = 128

# Operators that lowering leaves to the provider: whether a node suits the kernel, and the rule that schedules it.
OWN_KERNELS = {
    "Compress": (has_stored_operands, lower_compress),
    "MaxPool": (takes_max_pool, lower_max_pool),
    "NonMaxSuppression": (has_stored_operands, lower_suppression),
    "NonZero": (has_stored_operands, lower_non_zero),
    "Range": (takes_range, lower_range),
    "RoiAlign": (takes_roi_align, lower_roi_align),
    "TopK": (has_stored_operands, lower_top_k),
    "Unique": (has_stored_operands, lower_unique),
    "ai.onnx.ml.LabelEncoder": (takes_labels, lower_labels),
    "ai.onnx.ml.OneHotEncoder": (takes_categories, lower_categories),
    "ferrule.LinearAttentionScan": (takes_linear_attention, lower_linear_attention),
    RANDOM_KEY: (has_stored_operands, lower_random_key),
    FOREST: (takes_forest, lower_forest),
    **dict.fromkeys(SCANS, (takes_scan, lower_scan)),
}


class NativeCompiler:
    def __init__(self, target: Target, kernels: KernelCache, *, fuse: bool, winograd: bool) -> None:
        self.target = target
        self.fuse = fuse
        self.weights = Weights(target.tile_columns)
        self._group_rules = [lower_planar, lower_depthwise, lower_plane_gathers, lower_strided_rows]
        self._group_rules += [lower_constant_pad, lower_folded_pad]
        if winograd:
            self._group_rules.append(functools.partial(lower_winograd, target))
        self._kernels = kernels

    def own_rule(self, node: Node) -> NodeRule | None:
        takes, rule = OWN_KERNELS.get(node.op, (None, None))
        return rule if takes is not None and takes(node) else None

    def takes(self, node: Node) -> bool:
        if self.own_rule(node) is not None or node.op == RANDOM_DRAW:
            return True
        if not can_lower(node):
            return False
        dtypes = {value.dtype for value in (*node.operands, node.output)}
        if node.op == "Cast" and DType.FLOAT16 in dtypes:
            return self.target.converts_halves
        return node.op not in _FLOAT32_ONLY or DType.DOUBLE not in dtypes

    def compile(self, graph: Graph, *, is_native: bool, is_whole: bool) -> tuple[Module, list[Node]]:
        """With the node behind each callee."""
        backend = Backend(
            fuse=self.fuse,
            node_rule=self.own_rule,
            group_rule=self._lower_group,
            is_called=lambda node: not (is_native and self.takes(node)),
            has_kernels=is_native,
            transposed_from=BLOCK,
        )
        lowered = lower(graph, backend)
        packed: list[Array] = []  # Keeps the weights that had to be packed to choose their kernels.
        for step in lowered.steps:
            if isinstance(step.kernel, Product):
                step.kernel = on_unit(self._choose_panels(step, step.kernel, packed))
        weights = constants_of(lowered)
        kernels = ModuleKernels(self._kernels, lowered.steps)
        with in_background(kernels.jobs()):
            constants = {buffer: self.weights.get(weight) for buffer, weight in weights.items()}
        return assemble(lowered, kernels.arguments, kernels.compile(), constants, is_whole=is_whole), lowered.called

    def _lower_group(self, schedule: Schedule, group: Group) -> View | None:
        node = group.heavy
        if node is not None and node.op == "MatMul" and group.root.op != SOFTMAX_PRODUCT:
            left = schedule.view(node.operands[0])
            # Reading across a matrix takes a cache line for each step of the depth, again for every panel.
            is_far = dims.estimate(left.strides[-1]) >= _FAR_STRIDE
            if is_far and dims.estimate(node.output.shape[-1]) >= _MANY_COLUMNS and not self._unit_turns(left, node):
                return lower_product(schedule, group, node, schedule.arranged(left, node))
        return next(filter(None, (rule(schedule, group) for rule in self._group_rules)), None)

    def _unit_turns(self, left: View, product: Node) -> bool:
        """Whether the matrix unit takes a transposed matrix, which it turns while it stages it."""
        if not self.target.has_matrix_unit or len(left.shape) != 2 or left.strides[0] != 1:
            return False
        return may_pay(EXACT_FLOATS, left.shape[0], left.shape[1], product.output.shape[-1])

    def _choose_panels(self, step: Step, product: Product, packed: list[Array]) -> PanelProduct:
        assert step.right is not None
        weight = step.right.as_constant()
        source = step.right.buffer.known
        words = {DType.FLOAT: FLOAT32, DType.INT16: INT16, DType.BFLOAT16: BFLOAT16}.get(product.dtype, BYTES)
        target = self.target.fitted(volume(product.columns))
        if weight is None or source is None:
            return PanelProduct(product, words, target, is_packed=False)
        if isinstance(source.constant, CodedMatrix) and weight.shape == source.shape and step.right.is_dense():
            step.operands[product.right.slot] = View.of(CodePanels(source.constant)).buffer, 0
            return PanelProduct(product, words, self.target, is_packed=False, codes=Codes.of(source.constant))
        panels = Panels(weight, len(product.batch), target.tile_columns)
        step.operands[product.right.slot] = View.of(panels).buffer, 0
        if words is INT16:
            packed.append(self.weights.get(panels))
            words = INT8 if packed[-1].itemsize == 1 else INT16
        return PanelProduct(product, words, target, is_packed=True, is_shallow=is_shallow(product))
