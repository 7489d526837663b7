"""Compiles a segment into commands that read and write the device's buffers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ferrule.graph import DType, Graph, Node, Sizes, Value, dims
from ferrule.providers import Executable, KernelList, Provider, ProviderSettings, Replay, data_type
from ferrule_ep_toy.memory import ToyDevice

INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Tanh": np.tanh,
    "MatMul": np.matmul,
    "Relu": lambda x, out: np.maximum(x, 0, out=out),
}


class ToyProvider(Provider):
    def __init__(self, settings: ProviderSettings) -> None:
        super().__init__(settings)
        self._device = ToyDevice("toy", settings.options["device_id"])

    @property
    def device(self) -> ToyDevice:
        return self._device

    @classmethod
    def kernel_list(cls) -> KernelList:
        return dict.fromkeys(INSTRUCTIONS, frozenset({DType.FLOAT}))

    def supports(self, node: Node) -> str | None:
        if node.op not in INSTRUCTIONS:
            return "the toy has no such instruction"
        return None if data_type(node) is DType.FLOAT else "the toy computes only in float32"

    def compile(self, graph: Graph) -> Executable:
        return ToyExecutable(graph, self._device)


class ToyExecutable(Executable):
    def __init__(self, graph: Graph, device: ToyDevice) -> None:
        self.graph, self.device = graph, device
        # Weights go to the device once.
        self.weights = {
            value: device.upload(np.array(value.constant.read(), order="C"))
            for value in graph.values()
            if value.constant is not None
        }

    def record(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
        """The commands of one run, and the buffers that they leave the results in. Threads share nothing here."""
        buffers: dict[Value, Any] = self.weights | dict(zip(self.graph.inputs, inputs, strict=True))
        given = dict(zip(self.graph.outputs, outputs or (), strict=False))
        commands = []
        for node in self.graph.nodes:
            shape = dims.evaluate_shape(node.output.shape, sizes)
            result = buffers[node.output] = given.get(node.output) or self.device.allocate(shape, np.dtype("float32"))
            operands = [buffers[value].cells for value in node.operands]
            commands.append(partial(INSTRUCTIONS[node.op], *operands, out=result.cells))
        return commands, [buffers[value] for value in self.graph.outputs]

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        commands, results = self.record(inputs, sizes, outputs)
        submit(commands)
        return results

    def capture(self, inputs: Sequence[Any], sizes: Sizes) -> Replay:
        # Commands hold addresses, so a recording has buffers of its own, and each replay copies in and out.
        staged = [self.device.upload(x) for x in inputs]
        commands, results = self.record(staged, sizes, None)

        def replay(inputs: Sequence[Any], outputs: Sequence[Any] | None) -> list[Any]:
            for target, source in zip(staged, inputs, strict=True):
                self.device.write(target, source)
            submit(commands)
            pairs = zip(outputs or [None] * len(results), results, strict=True)
            targets = [given or self.device.allocate(result.shape, result.dtype) for given, result in pairs]
            for target, result in zip(targets, results, strict=True):
                self.device.write(target, result)
            return targets

        return replay


def submit(commands: list[Any]) -> None:
    with np.errstate(all="ignore"):
        for command in commands:
            command()
