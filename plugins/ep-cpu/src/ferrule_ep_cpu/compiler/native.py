"""Compiles a run of nodes into one table of native steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ferrule.graph import Array, DType, Graph, Node, Value
from ferrule.lowering import Buffer, Product, Step, can_lower, lower
from ferrule.ops.common import HALVES
from ferrule_ep_cpu.compiler.weights import Weights
from ferrule_ep_cpu.kernels import attention, loops  # noqa: F401
from ferrule_ep_cpu.kernels.kernel import GENERATORS, ROUTINES, Kernel
from ferrule_ep_cpu.kernels.matmul import PanelProduct
from ferrule_ep_cpu.kernels.tile import FLOAT32, INT8, INT16
from ferrule_ep_cpu.llvm import jit
from ferrule_ep_cpu.runtime.executable import Entry, NativeExecutable
from ferrule_ep_cpu.runtime.pool import shared_pool
from ferrule_ep_cpu.target import Target

# LLVM has no float64 form of these.
_FLOAT32_ONLY = frozenset({"Erf", "Expm1", "Log1p"})
# With this many weights to read and pack, another thread compiles meanwhile.
_OVERLAP_ELEMENTS = 1 << 20

_routines: dict[tuple[str, Target], jit.Library] = {}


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
    threads: int
    folder: Path | None
    fuse: bool
    weights: Weights = field(default_factory=Weights)

    def takes(self, node: Node) -> bool:
        if not can_lower(node):
            return False
        dtypes = {value.dtype for value in (*node.operands, node.output)}
        if node.op == "Cast" and DType.FLOAT16 in dtypes & HALVES:
            return self.target.converts_halves
        return node.op not in _FLOAT32_ONLY or DType.DOUBLE not in dtypes

    def compile(
        self, graph: Graph, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> NativeExecutable:
        schedule = lower(graph, nodes, inputs, outputs, fuse=self.fuse)
        loaders: dict[Buffer, Callable[[], Array]] = {}
        for step in schedule.steps:
            if isinstance(step.kernel, Product):
                self._choose_panels(step, step.kernel, loaders)
            for buffer, _ in step.operands:
                if buffer.known is not None and buffer.known.constant is not None:
                    loaders.setdefault(buffer, partial(self.weights.plain, buffer.known.constant))
        functions = generate(schedule.steps, self.target)
        load = partial(self._load, list(functions.values()))
        if self.threads > 1 and sum(b.size for b in loaders if isinstance(b.size, int)) > _OVERLAP_ELEMENTS:
            with ThreadPoolExecutor(1, "ferrule-compiler") as helper:
                pending = helper.submit(load)
                constants, library = {buffer: read() for buffer, read in loaders.items()}, pending.result()
        else:
            constants, library = {buffer: read() for buffer, read in loaders.items()}, load()
        entries = {key: Entry(library.address(k.name), list(k.symbols), k.scratch_bytes) for key, k in functions.items()}
        return NativeExecutable(
            schedule, [entries[step.kernel] for step in schedule.steps], constants, (inputs, outputs),
            shared_pool(self.folder), self.threads, library,
        )  # fmt: skip

    def _choose_panels(self, step: Step, product: Product, loaders: dict[Buffer, Callable[[], Array]]) -> None:
        weight = step.right and step.right.as_constant()
        words = FLOAT32 if product.dtype is DType.FLOAT else INT16
        if weight is not None:
            buffer = Buffer(weight.dtype, weight.size, Value.of(weight))
            step.operands[product.right.slot] = buffer, 0
            loaders[buffer] = partial(self.weights.panels, weight, len(product.batch), self.target.tile_columns)
            if words is INT16:
                panels = loaders[buffer]()
                words, loaders[buffer] = INT8 if panels.itemsize == 1 else INT16, lambda: panels
        step.kernel = PanelProduct(product, words, weight is not None)

    def _load(self, functions: list[Kernel]) -> jit.Library:
        imports = {}
        for name in sorted(set().union(*(k.routines for k in functions))):
            with jit.lock:
                if (name, self.target) not in _routines:
                    _routines[name, self.target] = jit.Library([ROUTINES[name](self.target)], self.target, self.folder)
            imports[name] = _routines[name, self.target].address(name)
        shared_pool(self.folder)
        return jit.Library(functions, self.target, self.folder, imports)
