"""Graph capture: a run is recorded once, and replayed with new values of the same shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.errors import EPFail, FerruleError, InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Sizes, TensorType
from ferrule.locks import Lock
from ferrule.module import Bind, Call, Callee, Interpreter, ReadSize, Run
from ferrule.plan.callees import SegmentCallee, describe
from ferrule.plan.program import Program, Variant
from ferrule.providers.contract import Executable, Replay
from ferrule.providers.selection import OpenProvider

FEATURE = "graph_capture"


class Recording:
    """The variant's module, with each segment's recording in its place. `names` are those of the inputs."""

    def __init__(
        self, program: Program, names: Sequence[str], provider: OpenProvider, inputs: list[Any], number: int
    ) -> None:
        variant, self._sizes = program.select(inputs)
        require_capturable(variant, names, provider)
        assert isinstance(variant.entry, Interpreter)
        self._entry = Interpreter(variant.entry.module, list(map(_recorded, variant.callees)), variant.entry.devices)
        self._program = program
        self._names = names
        self._number = number
        self._shapes = [x.shape for x in inputs]
        self._lock = Lock()  # A recording has one set of buffers.

    def check(self, program: Program, inputs: list[Any]) -> None:
        if program is self._program and [x.shape for x in inputs] == self._shapes:
            return
        advice = "Use another gpu_graph_id, or -1 to run without capture, or call release_captured_graph first."
        if program is not self._program:
            raise InvalidArgument(f"graph {self._number} was captured with other inputs or outputs. {advice}")
        for name, x, shape in zip(self._names, inputs, self._shapes, strict=True):
            if x.shape != shape:
                raise InvalidArgument(
                    f"input '{name}' has the shape {list(x.shape)}, but graph {self._number} was captured "
                    f"with {list(shape)}. {advice}"
                )

    def replay(self, inputs: list[Any], run: Run | None, targets: Sequence[Any] | None = None) -> list[Any]:
        with self._lock.held:
            return self._entry.run(inputs, self._sizes, run, targets)


def require_capturable(variant: Variant, names: Sequence[str], provider: OpenProvider) -> None:
    if (reason := _obstacle(variant, names, provider)) is not None:
        raise Unsupported(f"the model cannot be captured on '{provider.name}': {reason}. Turn graph capture off.")


def _obstacle(variant: Variant, names: Sequence[str], provider: OpenProvider) -> str | None:
    module = variant.entry.module
    for callee in variant.callees:
        if not isinstance(callee, SegmentCallee):
            return f"{callee.subject} is control flow"
        if callee.provider is not provider:
            return f"the provider '{callee.provider.name}' runs {describe(callee.nodes)}"
    for statement in module.prologue:
        match statement:
            case ReadSize(_, operand) | Bind(operand, np.ndarray()):
                return f"a shape depends on the content of input '{names[operand.buffer]}'"
    if variant.rest is not None:
        return f"the shapes at {variant.rest_start} depend on computed data"
    if any(isinstance(statement, Call) and statement.defines for statement in module.body):
        return "the shape of a result depends on computed data"
    if not all(isinstance(operand.type, TensorType) for operand in (*module.inputs, *module.outputs)):
        return "an input or output is no tensor"
    return None


def _recorded(callee: Callee) -> Callee:
    assert isinstance(callee, SegmentCallee)
    return SegmentCallee(callee.provider, _Replayer(callee.executable), callee.nodes)


class _Replayer(Executable):
    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._replay: Replay | None = None
        self.allows_overlap = executable.allows_overlap

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        if self._replay is None:
            try:
                self._replay = self._executable.capture(inputs, sizes)
            except (FerruleError, MemoryError):
                raise
            except Exception as error:
                raise EPFail(f"capturing the run failed: {error!r}") from error
        return self._replay(inputs, outputs)
