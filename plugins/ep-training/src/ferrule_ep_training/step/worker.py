"""Makes updates and evaluations, alone or as one of a group."""

from __future__ import annotations

import math
from collections.abc import Collection

from ferrule.errors import Fail
from ferrule.graph import Array
from ferrule_ep_training.data.examples import Examples
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.collectives import Collectives
from ferrule_ep_training.step.optimizer import OPTIMIZERS, Optimizer
from ferrule_ep_training.step.passes import Passes, open_runtime
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.state import Buckets, TrainingState
from ferrule_ep_training.tasks.base import Report, Task

_CLIP_EPSILON = 1e-6  # As in PyTorch, so that a clipped step matches.


class Diverged(Fail):
    """The loss or a gradient is not finite. Every worker raises it in the same step, before any weight changes."""


def arrange(network: Network, start: Network | None, settings: Settings, workers: int) -> tuple[Buckets, Buckets]:
    """The buckets of the trained weights and of the frozen ones, which include those of `start`."""

    def buckets(owner: Network, names: Collection[str], decayed: Collection[str]) -> Buckets:
        weights = owner.weights
        in_order = sorted(names, key=owner.first_uses.__getitem__) if workers > 1 else names
        shapes = {x: owner.packings[x].packed_shape if x in owner.packings else weights[x].shape for x in in_order}
        return Buckets(shapes, decayed, workers, settings.bucket_size * 2**20)

    frozen = start or network
    return buckets(network, network.parameters, network.decayed), buckets(frozen, frozen.frozen, ())


class Worker:
    """The weights of the `head` have its learning rate."""

    def __init__(
        self, network: Network, task: Task, settings: Settings, group: ProcessGroup, head: Collection[str] = ()
    ) -> None:
        self._task = task
        self._settings = settings
        self._group = group
        runtime, casts = open_runtime(settings)
        start = network.at_start() if task.compares_with_start else None
        trained, frozen = arrange(network, start, settings, group.size)
        moments = OPTIMIZERS[settings.optimizer][1]
        is_split = settings.shard == "parameters"
        self.state = TrainingState(trained, frozen, moments, runtime.device, group.rank, is_split=is_split)
        self.state.frozen.fill((start or network).stored)
        self.state.parameters.fill(network.stored)
        self._optimizer = Optimizer(runtime, self.state, settings, head)
        self._collectives = Collectives(group, self.state, self._optimizer)
        self._passes = Passes(
            runtime, network, task, settings, group, self.state, start, self._collectives, casts=casts
        )

    def backward(self, examples: Examples, samples: Array, step: int) -> float:
        """Find this worker's part of the gradients of the batch's mean loss, and return its part of that loss."""
        self._optimizer.clear(self.state.gradients.data)
        return self._task.backward(self._passes, examples, samples, step)

    def update(self, examples: Examples, samples: Array, step: int, rate: float) -> tuple[float, float]:
        """One step on the global batch `samples`. Returns its loss and the norm of its gradients."""
        loss = self.backward(examples, samples, step)
        self._collectives.finish_gradients()
        loss, square = map(sum, zip(*self._group.gather((loss, self._optimizer.squared_norm())), strict=True))
        norm = math.sqrt(square)
        limit = self._settings.clip
        if not math.isfinite(loss + norm):
            what = f"the norm of the gradients is {norm}" if math.isfinite(loss) else f"the loss is {loss}"
            raise Diverged(f"{what} at step {step}")
        scale = min(limit / (norm + _CLIP_EPSILON), 1) if limit else 1
        parameters = self.state.parameters
        arrivals = []
        for number, bucket in enumerate(parameters.buckets.all):
            self._optimizer.update(bucket, step, rate, scale)
            if not parameters.is_split:
                arrivals.append(self._collectives.all_gather(parameters, number))
        for arrival in arrivals:
            arrival.result()
        return loss, norm

    def evaluate(self, examples: Examples, samples: Array) -> Report:
        return self._task.evaluate(self._passes, examples, samples)

    def close(self) -> None:
        self._collectives.close()
