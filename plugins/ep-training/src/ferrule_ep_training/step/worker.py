"""Makes updates and evaluations, alone or as one of a group."""

from __future__ import annotations

import math
from collections.abc import Collection

from ferrule.errors import Fail
from ferrule.graph import Array
from ferrule_ep_training.data.examples import Examples
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.optimizer import OPTIMIZERS, Optimizer
from ferrule_ep_training.step.passes import Passes, open_runtime
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.state import TrainingState
from ferrule_ep_training.tasks.base import Report, Task

_CLIP_EPSILON = 1e-6  # As in PyTorch, so that a clipped step matches.


class Diverged(Fail):
    """The loss or a gradient is not finite. Every worker raises it in the same step, before any weight changes."""


class Worker:
    """The weights of the `head` have its learning rate."""

    def __init__(
        self, network: Network, task: Task, settings: Settings, group: ProcessGroup, head: Collection[str] = ()
    ) -> None:
        self._task = task
        self._settings = settings
        self._group = group
        runtime, casts = open_runtime(settings)
        self.state = TrainingState(
            network.layout, OPTIMIZERS[settings.optimizer][1], runtime.device, group.rank, group.size
        )
        for name, initial in network.parameters.items():
            self.state.write(name, initial.read())
        start = Network(network.model) if task.compares_with_start else None
        self._passes = Passes(runtime, network, task, settings, group, self.state, start, casts=casts)
        self._optimizer = Optimizer(runtime, self.state, settings, head)
        self._exchange = group.exchange(self.state.device)

    def backward(self, examples: Examples, samples: Array, step: int) -> float:
        """Find this worker's part of the gradients of the batch's mean loss, and return its part of that loss."""
        self._optimizer.clear_gradients()
        return self._task.backward(self._passes, examples, samples, step)

    def update(self, examples: Examples, samples: Array, step: int, rate: float) -> tuple[float, float]:
        """One step on the global batch `samples`. Returns its loss and the norm of its gradients."""
        loss = self.backward(examples, samples, step)
        if self._exchange is not None:
            self._exchange.reduce_scatter(self.state.gradients)
        loss, square = map(sum, zip(*self._group.gather((loss, self._optimizer.squared_norm())), strict=True))
        norm = math.sqrt(square)
        limit = self._settings.clip
        if not math.isfinite(loss + norm):
            what = f"the norm of the gradients is {norm}" if math.isfinite(loss) else f"the loss is {loss}"
            raise Diverged(f"{what} at step {step}")
        self._optimizer.update(step, rate, min(limit / (norm + _CLIP_EPSILON), 1) if limit else 1)
        if self._exchange is not None:
            self._exchange.all_gather(self.state.parameters)
        return loss, norm

    def evaluate(self, examples: Examples, samples: Array) -> Report:
        return self._task.evaluate(self._passes, examples, samples)

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
