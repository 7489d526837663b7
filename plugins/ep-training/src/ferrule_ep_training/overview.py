"""Says what a job will do."""

from __future__ import annotations

import math

import numpy as np

from ferrule.runtime import Runtime
from ferrule_ep_training.job import Job
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.step.optimizer import OPTIMIZERS
from ferrule_ep_training.step.passes import Passes
from ferrule_ep_training.step.state import TrainingState
from ferrule_ep_training.tasks.base import Task

_LONGEST_SHOWN = 2000  # Characters of an example.
_PROCESS_BYTES = 300e6  # Python, the compiler and the tokenizer.
_FLOAT_BYTES = 4


def describe(job: Job) -> str:
    network = job.network()
    return _describe(job, network, job.task(network.model))


def _describe(job: Job, network: Network, task: Task) -> str:
    settings = job.settings
    training, held_out = job.split()
    trained = sum(map(math.prod, network.layout.shapes.values()))
    rates = f"{settings.learning_rate:.2g}"
    if settings.head_learning_rate is not None:
        rates += f" ({settings.head_learning_rate:.2g} for the head)"
    unit = " packs" if settings.pack else ""
    return (
        f"{task.describe()}: {len(training):,} examples to train on, {len(held_out):,} to evaluate on; "
        f"{trained:,} parameters; {job.steps:,} steps of {settings.batch_size}{unit} at the rate {rates}"
    )


def dry_run(job: Job) -> str:
    network = job.network()
    task = job.task(network.model)
    examples = job.examples()
    training = job.split()[0]
    lengths = examples.lengths[training]
    per_epoch = job.order().steps_per_epoch
    lines = [f"Task: {_describe(job, network, task)}"]
    lines.append(f"Steps: {job.steps:,}, which is {job.steps / per_epoch:.3g} epochs of {per_epoch:,}")
    if task.max_length is not None:
        lines.append(f"Tokens in an example: {lengths.mean():.0f} on average, and {lengths.max():,} at most")
    lines.append("The first example:")
    lines += [f"  {name}: {_shortened(text)}" for name, text in task.show(examples, int(training[0])).items()]
    return "\n".join([*lines, _memory(job, network, task)])


def _shortened(text: str) -> str:
    """Its end is the part that is learnt."""
    half = _LONGEST_SHOWN // 2
    text = text if len(text) <= _LONGEST_SHOWN else f"{text[:half]} ... {text[-half:]}"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _memory(job: Job, network: Network, task: Task) -> str:
    """For the largest micro-batch that the longest examples can make."""
    settings = job.settings
    examples = job.examples()
    training = job.split()[0]
    longest = training[np.argsort(-examples.lengths[training], kind="stable")[: len(job.order().batch(1))]]
    state = TrainingState(network.layout, 0, None, 0, 1)  # Its pages are never touched.
    passes = Passes(Runtime(threads=1), network, task, settings, state=state)
    piece = max(passes.pieces(examples.lengths[longest]), key=lambda x: len(x) * examples.lengths[longest[x]].max())
    activations = passes.activation_bytes(task.batch(examples, longest[piece]))
    trained = network.layout.size * _FLOAT_BYTES
    moments = trained * OPTIMIZERS[settings.optimizer][1]
    sizes = {name: x.size * x.dtype.numpy.itemsize for name, x in network.model.initializers.items()}
    # A weight that stays is laid out for each way in which it is multiplied: forwards, backwards and to evaluate.
    frozen = 3 * sum(size for name, size in sizes.items() if name not in network.parameters)
    frozen += sum(sizes.values()) * task.compares_with_start
    parts = {
        "weights": trained + frozen,
        "gradients": trained,
        "optimizer": moments / settings.workers,
        "activations": activations,
        "the process": _PROCESS_BYTES,
    }
    shares = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in parts.items())
    return (
        f"Memory: about {sum(parts.values()) / 1e9:.1f} GB for each worker ({shares})\n"
        f"Disk: {2 * (trained + moments) / 1e9:.1f} GB for two checkpoints"
    )
