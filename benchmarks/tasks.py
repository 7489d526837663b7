"""Each task against its peer's own trainer, on the same batches, first weights, rates and cores.

    python benchmarks/tasks.py speed [CASE ...]     # samples a second
    python benchmarks/tasks.py quality CASE ...     # the metrics before training, and after each trainer
    python benchmarks/tasks.py start                # seconds to the first step, of a first and a second start
    python benchmarks/tasks.py export               # only fill the cache of exports, which takes minutes

FERRULE_DATA names a folder with banking77, stsb, wnut17, nlupp, xquad and e2e; docs/training.md credits them.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.toolkit import usable_cores
from ferrule_ep_training import Settings
from ferrule_ep_training.job import Job
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.step.optimizer import learning_rate
from ferrule_ep_training.step.worker import Worker

Rows = list[dict[str, Any]]

DATA = Path(os.environ.get("FERRULE_DATA", "data"))
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
WARM_STEPS = 2  # Not timed: the first compiles.
SIMILAR = 4  # Of the five points of stsb.


def table(name: str) -> Rows:
    with (DATA / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def intents(split: str, _: Path) -> Rows:
    return [{"text": row["text"], "label": row["category"]} for row in table(f"banking77/{split}.csv")]


def scored_pairs(split: str, _: Path) -> Rows:
    rows = table(f"stsb/{split}.csv")
    return [{"text": x["sentence1"], "text_pair": x["sentence2"], "score": float(x["score"])} for x in rows]


def matches(split: str, folder: Path) -> Rows:
    rows = scored_pairs(split, folder)
    return [{"anchor": row["text"], "positive": row["text_pair"]} for row in rows if row["score"] >= SIMILAR]


def several_intents(split: str, _: Path) -> Rows:
    rows = json.loads((DATA / f"nlupp/{split}.json").read_bytes())
    return [{"text": row["text"], "labels": row.get("intents", [])} for row in rows]


def entities(split: str, _: Path) -> Rows:
    text = (DATA / f"wnut17/{split}.conll").read_text("utf-8").replace("\n\t\n", "\n\n")
    sentences = [[line.split("\t") for line in lines.split("\n")] for lines in text.strip().split("\n\n")]
    return [{"tokens": [word for word, _ in pairs], "tags": [tag for _, tag in pairs]} for pairs in sentences]


def questions(split: str, _: Path) -> Rows:
    articles = json.loads((DATA / f"xquad/{split}.json").read_bytes())["data"]
    return [
        {"question": found["question"], "context": paragraph["context"], "answers": found["answers"]}
        for article in articles
        for paragraph in article["paragraphs"]
        for found in paragraph["qas"]
    ]


def descriptions(split: str, _: Path) -> Rows:
    return [{"source": row["mr"], "target": row["ref"]} for row in table(f"e2e/{split}.csv")]


def completions(split: str, folder: Path) -> Rows:
    return [{"prompt": f"{x['source']} means", "completion": f" {x['target']}"} for x in descriptions(split, folder)]


def preferences(split: str, folder: Path) -> Rows:
    """The worse answer describes another restaurant."""
    rows = completions(split, folder)
    pairs = zip(rows, rows[len(rows) // 2 :], strict=False)
    return [{"prompt": a["prompt"], "chosen": a["completion"], "rejected": b["completion"]} for a, b in pairs]


def noise(split: str, folder: Path) -> Rows:
    from PIL import Image

    rng = np.random.default_rng(0)
    rows = [{"image": str(folder / f"{split}-{n}.png"), "label": "ab"[n % 2]} for n in range(64)]
    for row in rows:
        Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(row["image"])
    return rows


@dataclass(frozen=True)
class Case:
    task: str
    model: str
    rows: Callable[[str, Path], Rows]
    batch_size: int
    steps: int  # Of a race for speed.


CASES = {
    "classification": Case("classification", MINILM, intents, 32, 8),
    "regression": Case("regression", MINILM, scored_pairs, 32, 8),
    "multi-label": Case("multi-label", MINILM, several_intents, 32, 8),
    "entities": Case("token-classification", MINILM, entities, 32, 8),
    "matches": Case("embedding", MINILM, matches, 32, 8),
    "scored-pairs": Case("embedding", MINILM, scored_pairs, 32, 8),
    "questions": Case("question-answering", "distilbert/distilbert-base-uncased", questions, 8, 5),
    "seq2seq": Case("seq2seq", "google-t5/t5-small", descriptions, 8, 6),
    "causal-lm": Case("causal-lm", GPT2, completions, 8, 6),
    "preference": Case("preference", GPT2, preferences, 4, 6),
    "images": Case("image-classification", "facebook/dinov2-small", noise, 4, 5),
}


def job_for(case: Case, folder: Path, options: argparse.Namespace, *, is_judged: bool = False) -> tuple[Job, Rows]:
    """On as many rows as the steps take, drawn at random."""
    steps = options.steps or case.steps
    rows = case.rows("train", folder)
    rows = random.Random(0).sample(rows, min(steps, len(rows) // case.batch_size) * case.batch_size)
    test = case.rows("test", folder)[: options.test_rows] if is_judged else None
    settings = Settings(task=case.task, steps=steps, batch_size=case.batch_size, eval_share=0, threads=options.threads)
    return prepare(case.model, rows, test, folder / "job", settings), rows


def train(job: Job, worker: Worker) -> list[float]:
    """Returns each step's seconds."""
    settings = job.settings
    examples = job.examples()
    order = job.order()
    seconds = []
    for step in range(1, job.steps + 1):
        began = time.perf_counter()
        rate = learning_rate(settings.learning_rate, step, job.steps, settings.warmup, settings.schedule)
        worker.update(examples, order.batch(step), step, rate)
        seconds.append(time.perf_counter() - began)
    return seconds


def trained_peer(job: Job, rows: Rows, folder: Path) -> Any:
    import torch
    from peer_trainers import Peer

    torch.set_num_threads(job.settings.threads)
    peer = Peer(job, rows, folder / "peer")
    peer.train()
    return peer


def speed(name: str, folder: Path, options: argparse.Namespace) -> None:
    job, rows = job_for(CASES[name], folder, options)
    seconds = train(job, job.worker())
    show_speeds(name, job, seconds, trained_peer(job, rows, folder))


def show_speeds(name: str, job: Job, seconds: list[float], peer: Any) -> None:
    ours, theirs = (job.settings.batch_size / np.mean(found[WARM_STEPS:]) for found in (seconds, peer.seconds))
    trainer = type(peer.trainer).__name__
    print(f"{name:15} Ferrule {ours:6.1f}  {trainer:26} {theirs:6.1f} samples a second  ratio {ours / theirs:.2f}")


def quality(name: str, folder: Path, options: argparse.Namespace) -> None:
    """Ferrule judges the peer's weights too, so that only the training differs."""
    job, rows = job_for(CASES[name], folder, options, is_judged=True)
    worker = job.worker()

    def show(title: str) -> None:
        scores = worker.evaluate(job.examples(), job.split()[1]).scores
        print(f"  {title:8}", ", ".join(f"{metric} {score:.4f}" for metric, score in scores.items()))

    print(f"{name}: {job.steps} steps of {job.settings.batch_size} at the rate {job.settings.learning_rate:.2g}")
    show("before")
    seconds = train(job, worker)
    show("Ferrule")
    peer = trained_peer(job, rows, folder)
    for key, weight in peer.model.named_parameters():
        if key in worker.state.parameters.views:
            worker.state.parameters.views[key][...] = weight.detach().numpy()
    show("peer")
    show_speeds(name, job, seconds, peer)


def start(folder: Path, options: argparse.Namespace) -> None:
    """From an empty cache. The model is downloaded before."""
    job_for(CASES["classification"], folder, options)
    seconds = []
    for out in (folder / "first", folder / "second"):
        command = [sys.executable, "-m", "ferrule", "finetune", MINILM, "--data", DATA / "banking77/test.csv"]
        command += ["--out", out, "--threads", str(options.threads)]
        began = time.perf_counter()
        environment = os.environ | {"FERRULE_CACHE_DIR": str(folder / "cache")}
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as job:
            while not ((log := out / "metrics.jsonl").exists() and log.stat().st_size):
                if job.poll() is not None:
                    sys.exit(f"the job ended with status {job.returncode}")
                time.sleep(0.02)
            seconds.append(time.perf_counter() - began)
            job.kill()
    print(f"To the first step: {seconds[0]:.1f} s, and then {seconds[1]:.1f} s, ratio {seconds[1] / seconds[0]:.2f}")


def export(name: str, folder: Path, options: argparse.Namespace) -> None:
    job_for(CASES[name], folder, options)


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (speed, quality, export)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=[*measures, "start"])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--steps", type=int, help=f"in place of the case's own number; at least {WARM_STEPS + 1}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--test-rows", type=int, help="judge on only the first rows of the test file")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for chosen in [None] if arguments.measure == "start" else arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            if chosen is None:
                start(Path(temporary), arguments)
            else:
                measures[arguments.measure](chosen, Path(temporary), arguments)
