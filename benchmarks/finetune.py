"""Ferrule's trainer against plain PyTorch, on the same batches and cores.

    python benchmarks/finetune.py speed      # banking77: samples a second and memory, with and without padding
    python benchmarks/finetune.py scaling    # two one-core workers against one
    python benchmarks/finetune.py lora       # distilgpt2 on Shakespeare: held-out loss against peft's
    python benchmarks/finetune.py accuracy   # banking77 with default settings and two workers (long)

FERRULE_DATA names a folder with shakespeare.txt, and PolyAI's banking77/train.csv and banking77/test.csv.
"""

from __future__ import annotations

import argparse
import csv
import functools
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ferrule.toolkit import usable_cores
from ferrule_ep_training import Settings, Trainer
from ferrule_ep_training.data.examples import IGNORED
from ferrule_ep_training.job import Job
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.step.optimizer import learning_rate

DATA = Path(os.environ.get("FERRULE_DATA", "data"))
ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
WARM_STEPS = 2  # Not timed: the first compiles.
EVEN_LENGTH = 32
SCALING_ROUNDS = 3


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, which has a peak of memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def rate_at(job: Job, step: int) -> float:
    return learning_rate(job.settings.learning_rate, step, job.steps, job.settings.warmup, job.settings.schedule)


def throughput(rows: list[dict[str, Any]]) -> float:
    timed = [row for row in rows if "seconds" in row][WARM_STEPS:]
    return sum(row["samples"] for row in timed) / sum(row["seconds"] for row in timed)


def run_steps(job: Job, update: Callable[[Any, int], object]) -> float:
    order, rows = job.order(), []
    for step in range(1, job.steps + 1):
        start, samples = time.perf_counter(), order.batch(step)
        update(samples, step)
        rows.append({"samples": len(samples), "seconds": time.perf_counter() - start})
    return throughput(rows)


def with_ferrule(job: Job) -> dict[str, float]:
    worker, examples, held_out = job.worker(), job.examples(), job.split()[1]
    speed = run_steps(job, lambda samples, step: worker.update(examples, samples, step, rate_at(job, step)))
    result = {"speed": speed, "memory": peak_gigabytes()}
    return result | (worker.evaluate(examples, held_out).scores if len(held_out) else {})


def with_pytorch(job: Job) -> dict[str, float]:
    import torch
    import transformers

    settings, examples, held_out = job.settings, job.examples(), job.split()[1]
    task = job.task(job.network().model)
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    if settings.lora:
        import peft

        config = peft.LoraConfig(
            r=settings.lora, lora_alpha=2 * settings.lora, target_modules="all-linear", fan_in_fan_out=True
        )
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(job.origin), config)
    else:
        classes = len(task.config["id2label"])
        model = transformers.AutoModelForSequenceClassification.from_pretrained(job.origin, num_labels=classes)
    trained = [x for x in model.train().parameters() if x.requires_grad]
    matrices, vectors = ([x for x in trained if x.ndim == rank] for rank in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay)

    def summed_loss(samples: Any) -> Any:
        tokens, mask = map(torch.from_numpy, examples.padded("tokens", samples, task.inputs.pad_token))
        logits = model(input_ids=tokens, attention_mask=mask.long()).logits
        labels = examples.padded("targets", samples, IGNORED)[0] if settings.lora else examples.rows("labels", samples)
        labels = torch.from_numpy(labels).flatten()
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels, reduction="sum")

    def update(samples: Any, step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = rate_at(job, step)
        optimizer.zero_grad()
        (summed_loss(samples) / examples.counts[samples].sum()).backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.clip)
        optimizer.step()

    result = {"speed": run_steps(job, update), "memory": peak_gigabytes()}
    if len(held_out):
        model.eval()
        with torch.no_grad():
            total = sum(summed_loss(held_out[n : n + 8]).item() for n in range(0, len(held_out), 8))
        result["loss"] = total / examples.counts[held_out].sum()
    return result


def race(title: str, job: Job) -> None:
    ours, theirs = isolated(with_ferrule, job), isolated(with_pytorch, job)
    print(f"{title}: {job.steps} steps of {job.settings.batch_size}, {job.settings.threads} threads")
    for key, name in (("speed", "samples a second"), ("memory", "peak GB"), ("loss", "held-out loss")):
        if key in ours:
            ratio = ours[key] / theirs[key]
            print(f"  {name:17} Ferrule {ours[key]:8.3f}  PyTorch {theirs[key]:8.3f}  ratio {ratio:.3f}", flush=True)


def speed(folder: Path, steps: int | None) -> None:
    settings = {"steps": steps or 32, "threads": usable_cores(), "eval_share": 0}
    path = DATA / "banking77/train.csv"
    race("banking77", prepare(ENCODER, path, None, folder / "padded", Settings(**settings)))
    with path.open(newline="", encoding="utf-8") as file:
        rows = [row | {"text": f"{row['text']} " * EVEN_LENGTH} for row in csv.DictReader(file)][::10]
    settings |= {"steps": steps or 17, "max_length": EVEN_LENGTH}
    race(f"No padding ({EVEN_LENGTH} tokens)", prepare(ENCODER, rows, None, folder / "even", Settings(**settings)))


def train_on_one_core_each(folder: Path, workers: int, steps: int, provider: str) -> float:
    settings = {"steps": steps, "batch_size": 128, "threads": 1, "eval_share": 0, "provider": provider}
    trainer = Trainer(ENCODER, DATA / "banking77/train.csv", folder, workers=workers, progress=False, **settings)
    return throughput(trainer.fit(overwrite=True).metrics)


def scaling(folder: Path, steps: int | None, provider: str = "cpu") -> None:
    """Two unconnected jobs show what a second core gives on this machine, where it may share much with the first."""
    rounds = []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:

        def together(jobs: int, workers: int) -> float:
            arguments = workers, steps or 30, provider
            started = [pool.submit(train_on_one_core_each, folder / f"{n}", *arguments) for n in range(jobs)]
            return sum(job.result() for job in started)

        for _ in range(SCALING_ROUNDS):
            rounds.append((together(1, 1), together(1, 2), together(2, 1)))
            print("Samples a second: 1 worker {:.1f}, 2 workers {:.1f}, 2 jobs {:.1f}".format(*rounds[-1]), flush=True)
    one, two, apart = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"Medians at a batch of 128: 2 workers give {two / one:.2f} times one, and 2 unconnected jobs {apart / one:.2f}"
    )


def lora(folder: Path, steps: int | None) -> None:
    settings = Settings(
        lora=8, steps=steps or 30, batch_size=4, max_length=64, eval_share=0.005, threads=usable_cores()
    )
    job = prepare(DECODER, DATA / "shakespeare.txt", None, folder / "job", settings)
    untrained = job.worker().evaluate(job.examples(), job.split()[1]).scores
    print(f"Held-out loss before training: {untrained['loss']:.3f}")
    race("LoRA on distilgpt2", job)


def accuracy(folder: Path, steps: int | None) -> None:
    data = DATA / "banking77"
    result = Trainer(ENCODER, data / "train.csv", folder, eval_data=data / "test.csv", workers=2, steps=steps).fit()
    print(f"Test accuracy: {result.evaluation['accuracy']:.2%}")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (speed, scaling, lora, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--steps", type=int, help=f"in place of the case's own number; at least {WARM_STEPS + 1}")
    parser.add_argument("--provider", default="cpu", help="for scaling, such as cpu:target=avx2")
    arguments = parser.parse_args()
    cases["scaling"] = functools.partial(scaling, provider=arguments.provider)
    with tempfile.TemporaryDirectory() as temporary:
        cases[arguments.case](Path(temporary), arguments.steps)
