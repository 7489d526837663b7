"""Lowers a whole model to the GPU kernels, within the limits that every WebGPU adapter has."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import DType, Evaluator, Graph, Node
from ferrule.module import Callee, Entry, Interpreter, Launch, Module, ModuleProvider
from ferrule.providers import Executable, KernelList, ProviderSettings
from ferrule_simt import SimtCompiler, SimtProvider, refusal, wgsl_target

_MOST_TENSORS = 64  # All weights share a buffer or two, so a kernel binds far fewer buffers than it has tensors.
_TARGET = wgsl_target(group_size=256, shared_bytes=16384, most_tensors=_MOST_TENSORS)
_USUAL_BUFFERS = 8  # Every adapter binds this many.
_MOST_NAMED = 8


class NotForGpus(Unsupported):
    """The model compiles for WebAssembly alone."""


def not_for_gpus(reason: str) -> NotForGpus:
    return NotForGpus(f"a browser runs all of a model on the GPU or none of it, but {reason}. Use --target wasm32.")


def _buffer_count(launch: Launch, module: Module) -> int:
    """If its weights lie in one buffer."""
    return len({None if buffer in module.constants else buffer for buffer, _ in launch.buffers}) + bool(launch.checks)


class GpuProvider(ModuleProvider):
    """`evaluator` folds constants. An entry can run its prologue, and no more."""

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__(ProviderSettings({}, 1, 99))
        self._evaluator = evaluator

    @classmethod
    def kernel_list(cls) -> KernelList:
        return SimtProvider.kernel_list()

    @property
    def evaluator(self) -> Evaluator:
        return self._evaluator

    @property
    def reads_sizes(self) -> bool:
        return False

    def supports(self, node: Node) -> str | None:
        return refusal(node, _TARGET)

    def compile(self, graph: Graph) -> Executable:
        raise NotImplementedError("a segment cannot be compiled ahead of time")

    def lower(self, graph: Graph) -> tuple[Module, list[Node]]:
        reasons = {
            node.op: f"{node.op} at '{node.name}' ({why})" for node in graph.nodes if (why := self.supports(node))
        }
        if reasons:
            raise not_for_gpus("WebGPU lacks " + "; ".join(list(reasons.values())[:_MOST_NAMED]))
        for value in graph.outputs:  # One that no node computes is still copied by a kernel.
            if value.dtype is DType.DOUBLE:
                raise not_for_gpus(f"'{value.name}' is float64, which WebGPU lacks")
        graph.evaluator = self._evaluator
        for fuse in (True, False):
            module = SimtCompiler(_TARGET, fuse).compile(graph, lambda constant: constant.read(), is_whole=True)
            if all(_buffer_count(x, module) <= _USUAL_BUFFERS for x in module.body if isinstance(x, Launch)):
                break
        return module, []

    def load(self, module: Module, callees: Sequence[Callee]) -> Entry:
        return Interpreter(module, callees)
