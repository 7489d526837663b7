"""Says what a job will do."""

from __future__ import annotations

from ferrule_ep_training.job import Job
from ferrule_ep_training.models.network import Network
from ferrule_ep_training.sizing import GIB, Footprint, worker_bytes
from ferrule_ep_training.tasks.base import Task

_LONGEST_SHOWN = 2000  # Characters of an example.


def describe(job: Job) -> str:
    network = job.network()
    return _describe(job, network, job.task(network.model))


def _describe(job: Job, network: Network, task: Task) -> str:
    settings = job.settings
    training, held_out = job.split()
    trained = sum(weight.size for weight in network.parameters.values())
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
    return "\n".join([*lines, _memory(job)])


def _shortened(text: str) -> str:
    """Its end is the part that is learnt."""
    half = _LONGEST_SHOWN // 2
    text = text if len(text) <= _LONGEST_SHOWN else f"{text[:half]} ... {text[-half:]}"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _memory(job: Job) -> str:
    """Workers are taken to be on machines like this one: all on one, or on a cluster each on its own."""
    settings = job.settings
    footprint = Footprint(job)
    room = worker_bytes(settings, 1 if settings.address else settings.workers)
    shard = footprint.choose(settings.workers, room)
    alone = footprint.parts(1, shard)
    lines = [f"Memory: {footprint.describe(settings.workers, shard)}"]
    if settings.workers > 1:
        lines.append(f"Sharding: {shard}")
    lines.append(f"Disk: {2 * (alone['gradients'] + alone['optimizer']) / GIB:.1f} GiB for two checkpoints")
    if (refusal := footprint.refusal(settings.workers, room)) is not None:
        lines.append(f"It would not fit here: {refusal}")
    return "\n".join(lines)
