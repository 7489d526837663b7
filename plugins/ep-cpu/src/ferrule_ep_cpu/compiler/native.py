"""Compiles a run of nodes into one table of native steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ferrule.graph import Array, DType, Graph, Node, Value
from ferrule.lowering import Group, Product, Schedule, Step, View, can_lower, estimate, lower, volume
from ferrule.lowering.depthwise import lower_depthwise
from ferrule.lowering.operators import SOFTMAX_PRODUCT
from ferrule.lowering.products import lower_product
from ferrule.lowering.quantized import CodedMatrix
from ferrule.lowering.statistics import lower_strided_rows
from ferrule.lowering.winograd import lower_winograd
from ferrule_ep_cpu.compiler.table import make_table
from ferrule_ep_cpu.compiler.weights import Weights
from ferrule_ep_cpu.kernels import attention, loops  # noqa: F401
from ferrule_ep_cpu.kernels.codes import Codes
from ferrule_ep_cpu.kernels.kernel import GENERATORS, ROUTINES, Kernel
from ferrule_ep_cpu.kernels.matmul import PanelProduct
from ferrule_ep_cpu.kernels.packing import BLOCK, CodePanels, Panels
from ferrule_ep_cpu.kernels.recurrent import SCANS, lower_scan, takes_scan
from ferrule_ep_cpu.kernels.selection import lower_top_k, takes_top_k
from ferrule_ep_cpu.kernels.tile import BFLOAT16, BYTES, FLOAT32, INT8, INT16
from ferrule_ep_cpu.kernels.trees import FOREST, lower_forest, takes_forest
from ferrule_ep_cpu.llvm import jit
from ferrule_ep_cpu.runtime.table import StepTable
from ferrule_ep_cpu.target import Target

# LLVM has no float64 form of these.
_FLOAT32_ONLY = frozenset({"Erf", "Expm1", "Log1p"})
# With this many weights to read and pack, another thread compiles meanwhile.
_OVERLAP_ELEMENTS = 1 << 20
_FAR_STRIDE, _MANY_COLUMNS = 128, 128

# Operators that lowering leaves to the provider: whether a node suits the kernel, and the rule that schedules it.
OWN_KERNELS = {
    "TopK": (takes_top_k, lower_top_k),
    FOREST: (takes_forest, lower_forest),
    **dict.fromkeys(SCANS, (takes_scan, lower_scan)),
}

_routines: dict[tuple[str, Target], bytes] = {}


def generate(steps: Sequence[Step], target: Target) -> dict[Hashable, Kernel]:
    """One function for each distinct kernel."""
    functions: dict[Hashable, Kernel] = {}
    for step in steps:
        if step.kernel not in functions:
            functions[step.kernel] = Kernel(f"kernel{len(functions)}", target)
            GENERATORS[type(step.kernel)](functions[step.kernel], step.kernel)
    return functions


@dataclass
class Compiler:
    target: Target
    folder: Path | None
    fuse: bool
    winograd: bool

    def __post_init__(self) -> None:
        self.weights = Weights(self.target.tile_columns)

    def takes(self, node: Node) -> bool:
        if node.op in OWN_KERNELS:
            return OWN_KERNELS[node.op][0](node)
        if not can_lower(node):
            return False
        dtypes = {value.dtype for value in (*node.operands, node.output)}
        if node.op == "Cast" and DType.FLOAT16 in dtypes:
            return self.target.converts_halves
        return node.op not in _FLOAT32_ONLY or DType.DOUBLE not in dtypes

    def schedule(
        self, graph: Graph, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[Schedule, list[Array]]:
        """The steps, and the weights that had to be packed to choose their kernels."""
        rules = {op: rule for op, (_, rule) in OWN_KERNELS.items()}
        schedule = lower(
            graph,
            nodes,
            inputs,
            outputs,
            fuse=self.fuse,
            node_rules=rules,
            group_rule=self._lower_group,
            transposed_from=BLOCK,
        )
        packed: list[Array] = []
        for step in schedule.steps:
            if isinstance(step.kernel, Product):
                step.kernel = self._choose_panels(step, step.kernel, packed)
        return schedule, packed

    def compile(
        self, graph: Graph, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> StepTable:
        schedule, _packed = self.schedule(graph, nodes, inputs, outputs)
        buffers = (buffer for step in schedule.steps for buffer, _ in step.operands)
        weights = {buffer: buffer.constant for buffer in buffers if buffer.constant is not None}
        functions = generate(schedule.steps, self.target)
        load: Callable[[], tuple[bytes, dict[str, bytes]]] = partial(self._emit, list(functions.values()))
        with contextlib.ExitStack() as stack:
            if sum(weight.size for weight in weights.values()) > _OVERLAP_ELEMENTS:
                load = stack.enter_context(ThreadPoolExecutor(1, "ferrule-compiler")).submit(load).result
            constants, (code, routines) = {buffer: self.weights.get(x) for buffer, x in weights.items()}, load()
        return make_table(schedule, inputs, outputs, functions, constants, code, routines)

    def _lower_group(self, schedule: Schedule, group: Group) -> View | None:
        node = group.heavy
        if node is not None and node.op == "MatMul" and group.root.op != SOFTMAX_PRODUCT:
            left = schedule.view(node.operands[0])
            # Reading across a matrix takes a cache line for each step of the depth, again for every panel.
            if estimate(left.strides[-1]) >= _FAR_STRIDE and estimate(node.output.shape[-1]) >= _MANY_COLUMNS:
                return lower_product(schedule, group, node, schedule.arranged(left, node))
        rules = [lower_depthwise, lower_strided_rows, *[lower_winograd] * self.winograd]
        return next(filter(None, (rule(schedule, group) for rule in rules)), None)

    def _choose_panels(self, step: Step, product: Product, packed: list[Array]) -> PanelProduct:
        assert step.right is not None
        weight, source = step.right.as_constant(), step.right.buffer.known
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
        return PanelProduct(product, words, target, is_packed=True)

    def _emit(self, functions: list[Kernel]) -> tuple[bytes, dict[str, bytes]]:
        """The object code of the functions, and of each routine that they call."""
        called = {function: entry for k in functions for function, entry in k.routines.items()}
        for function, (name, target) in called.items():
            if (name, target) not in _routines:
                _routines[name, target] = jit.object_code([ROUTINES[name](function, target)], target, self.folder)
        routines = {function: _routines[entry] for function, entry in called.items()}
        return jit.object_code(functions, self.target, self.folder), routines
