"""Makes updates and evaluations, alone or as one of a group."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ferrule.errors import Fail
from ferrule.graph import Array
from ferrule.providers import move
from ferrule_ep_training.data.examples import Examples
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.batches import micro_batches, worker_share
from ferrule_ep_training.step.optimizer import OPTIMIZERS, Optimizer
from ferrule_ep_training.step.passes import Passes, open_runtime
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.state import TrainingState
from ferrule_ep_training.tasks import Task

# What one more pass costs, in tokens. A CPU reads the weights and gradients again; a GPU also wants large launches.
_HOST_OVERHEAD = 64
_DEVICE_OVERHEAD = 1024
_CLIP_EPSILON = 1e-6  # As in PyTorch, so that a clipped step matches.


class Diverged(Fail):
    """The loss or a gradient is not finite. Every worker raises it in the same step, before any weight changes."""


class Worker:
    def __init__(self, network: Network, task: Task, settings: Settings, group: ProcessGroup) -> None:
        self._task = task
        self._settings = settings
        self._group = group
        runtime, casts = open_runtime(settings)
        self.state = TrainingState(
            network.layout, OPTIMIZERS[settings.optimizer][1], runtime.device, group.rank, group.size
        )
        for name, initial in network.parameters.items():
            self.state.write(name, initial.read())
        self._passes = Passes(runtime, network, task, self.state, settings, casts=casts)
        self._optimizer = Optimizer(runtime, self.state, settings.optimizer, settings.weight_decay)
        self._exchange = group.exchange(self.state.device)
        self._overhead = _HOST_OVERHEAD if runtime.device is None else _DEVICE_OVERHEAD

    def _my_batches(self, examples: Examples, samples: Array) -> Iterator[Array]:
        samples = samples[worker_share(examples.lengths[samples], self._group.rank, self._group.size)]
        lengths = examples.lengths[samples]
        most = self._settings.micro_batch_tokens
        return (samples[piece] for piece in micro_batches(lengths, most, self._overhead, may_pad=self._task.may_pad))

    def backward(self, examples: Examples, samples: Array, step: int) -> float:
        """Find this worker's part of the gradients of the batch's mean loss, and return its part of that loss."""
        scale = 1 / int(examples.counts[samples].sum())
        self._optimizer.clear_gradients()
        losses = [
            self._passes.accumulate(self._task.batch(examples, chosen), chosen, step, scale)
            for chosen in self._my_batches(examples, samples)
        ]
        return sum(float(move(loss, None)) for loss in losses) * scale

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

    def evaluate(self, examples: Examples, samples: Array) -> dict[str, float]:
        totals = np.zeros(len(self._task.metrics))
        for chosen in self._my_batches(examples, samples):
            totals += [move(total, None) for total in self._passes.evaluate(self._task.batch(examples, chosen))]
        means = np.sum(self._group.gather(totals), axis=0) / examples.counts[samples].sum()
        return dict(zip(self._task.metrics, means.tolist(), strict=True))

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
