"""Graph capture: a run is recorded once, and replayed with new values of the same shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.errors import EPFail, FerruleError, InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule.graph import Sizes, TensorType
from ferrule.plan.control import Control
from ferrule.plan.locks import Lock
from ferrule.plan.program import Program, Variant
from ferrule.plan.steps import Launch, Plan, Run, Step
from ferrule.providers.contract import Executable, Replay
from ferrule.providers.selection import OpenProvider

FEATURE = "graph_capture"


class Recording:
    def __init__(self, program: Program, provider: OpenProvider, inputs: list[Any], number: int) -> None:
        variant, sizes, _ = program.select(inputs)
        require_capturable(variant, program, provider)
        self.program, self.variant, self.sizes = program, variant, sizes
        self._number = number
        self._shapes = [x.shape for x in inputs]
        self._lock = Lock()  # A recording has one set of buffers.
        steps = [Step(_recorded(step.action), step.reads, step.writes) for step in variant.plan.steps]
        self._plan = Plan(steps, len(inputs), variant.plan.slot_count, variant.plan.results)
        self._execute: Any = self._plan.shortcut(len(inputs)) or self._plan.execute

    def check(self, program: Program, inputs: list[Any]) -> None:
        if program is self.program and [x.shape for x in inputs] == self._shapes:
            return
        advice = "Use another gpu_graph_id, or -1 to run without capture, or call release_captured_graph first."
        if program is not self.program:
            raise InvalidArgument(f"graph {self._number} was captured with other inputs or outputs. {advice}")
        for value, x, shape in zip(program.source.inputs, inputs, self._shapes, strict=True):
            if x.shape != shape:
                raise InvalidArgument(
                    f"input '{value.name}' has the shape {list(x.shape)}, but graph {self._number} was captured "
                    f"with {list(shape)}. {advice}"
                )

    def replay(self, inputs: list[Any], run: Run | None, targets: Sequence[Any] | None = None) -> list[Any]:
        with self._lock.held:
            if targets is None:
                return self._execute(inputs, self.sizes, run)
            return self._plan.execute(inputs, self.sizes, run, targets)


def require_capturable(variant: Variant, program: Program, provider: OpenProvider) -> None:
    if (reason := _obstacle(variant, program, provider)) is not None:
        raise Unsupported(f"the model cannot be captured on '{provider.name}': {reason}. Turn graph capture off.")


def _obstacle(variant: Variant, program: Program, provider: OpenProvider) -> str | None:
    for step in variant.plan.steps:
        if isinstance(step.action, Control):
            return f"{step.action.subject} is control flow"
        if isinstance(step.action, Launch) and step.action.provider is not provider:
            return f"the provider '{step.action.provider.name}' runs {step.action}"
    constraints = variant.constraints
    for position in (*constraints.contents, *constraints.pinned):
        return f"a shape depends on the content of input '{program.source.inputs[position].name}'"
    if variant.rest is not None:
        return f"the shapes at {variant.rest.source.nodes[0]} depend on computed data"
    if constraints.unknown:
        return "the shape of a result depends on computed data"
    if not all(isinstance(found, TensorType) for found in (*constraints.signature, *variant.types)):
        return "an input or output is no tensor"
    return None


def _recorded(action: Any) -> Any:
    return Launch(action.provider, _Replayer(action.executable), action.nodes) if isinstance(action, Launch) else action


class _Replayer(Executable):
    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._replay: Replay | None = None

    def run(self, inputs: Sequence[Any], sizes: Sizes, outputs: Sequence[Any] | None = None) -> list[Any]:
        if self._replay is None:
            try:
                self._replay = self._executable.capture(inputs, sizes)
            except (FerruleError, MemoryError):
                raise
            except Exception as error:
                raise EPFail(f"capturing the run failed: {error!r}") from error
        return self._replay(inputs, outputs)
