"""The memory and traffic of jobs on models that are large for their workers. Linux only.

    python benchmarks/large.py lora       # LoRA on a 466 M Llama, 512 tokens
    python benchmarks/large.py qlora      # 4-bit LoRA on a 1.7 B Llama, from the export to the saved result
    python benchmarks/large.py sharded    # full training of the 466 M Llama: one worker, and then 4 sharded ones
    python benchmarks/large.py traffic    # the bytes that one of 2 workers sends in a step, with each sharding
    python benchmarks/large.py quality    # SmolLM2-135M: held-out loss of 4-bit LoRA against LoRA

The two Llamas have seeded weights, and are made in --folder (30 GB in all). The larger has SmolLM2-1.7B's sizes.
FERRULE_DATA names a folder with shakespeare.txt. A process's memory is its peak resident set, shared pages included.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

TEXT = Path(os.environ.get("FERRULE_DATA", "data"), "shakespeare.txt")
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "466M": {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4},
    "1.7B": {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "tie_word_embeddings": True},
}
GIB = 2**30


def llama(folder: Path, size: str) -> Path:
    """In bfloat16 and in several files, as published models are."""
    if not (folder / size / "tokenizer.json").exists():
        subprocess.run([sys.executable, __file__, "make", "--folder", folder, "--size", size], check=True)
    return folder / size


def make(folder: Path, size: str) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=24, **SIZES[size])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.requires_grad_(False).parameters():
        weight.copy_(torch.randn(weight.shape) * 0.02 if weight.ndim > 1 else torch.ones(()))
    model.save_pretrained(folder / size, max_shard_size="500MB")
    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder / size)


def role(process: psutil.Process, driver: psutil.Process) -> str:
    command = " ".join(process.cmdline())
    if process.pid == driver.pid:
        return "driver"
    return "exporter" if "huggingface.py" in command else "worker" if "RayTrainWorker" in command else "other"


def finetune(model: Path | str, data: Path, out: Path, *flags: str) -> tuple[dict[str, list[float]], list[dict]]:
    """The peak of each process in GiB, by its role, and the job's metrics. "together" adds up those alive at once."""
    command = [sys.executable, "-m", "ferrule", "finetune", model, "--data", data, "--out", out, "--overwrite", *flags]
    driver = psutil.Popen(list(map(str, command)))
    seen: dict[int, tuple[str, float]] = {}
    together = 0.0
    while driver.poll() is None:
        total = 0.0
        with contextlib.suppress(psutil.Error):
            for process in (driver, *driver.children(recursive=True)):
                with contextlib.suppress(psutil.Error, OSError, ValueError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peak, now = (int(n) * 1024 / GIB for n in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))
                    seen[process.pid] = role(process, driver), peak
                    total += now
        together = max(together, total)
        time.sleep(0.2)
    if driver.returncode:
        sys.exit(driver.returncode)
    peaks = {name: [peak for kind, peak in seen.values() if kind == name] for name in ("exporter", "driver", "worker")}
    peaks = {name: found for name, found in peaks.items() if found} | {"together": [together]}
    print("; ".join(f"{name} {', '.join(f'{x:.2f}' for x in found)} GiB" for name, found in peaks.items()), flush=True)
    return peaks, [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def text(folder: Path, characters: int) -> Path:
    (path := folder / f"text-{characters}.txt").write_text(TEXT.read_text()[:characters])
    return path


def lora(folder: Path, flags: list[str]) -> None:
    job = ["--lora=8", "--steps=2", "--batch-size=2", "--max-length=512", "--eval-share=0.01", *flags]
    finetune(llama(folder, "466M"), text(folder, 50_000), folder / "out", *job)


def qlora(folder: Path, flags: list[str]) -> None:
    job = ["--lora=8", "--frozen-weights=4bit", "--steps=1", "--batch-size=1", "--max-length=512", "--eval-share=0.01"]
    finetune(llama(folder, "1.7B"), text(folder, 50_000), folder / "out", *job, *flags)


def sharded(folder: Path, flags: list[str]) -> None:
    """Five examples on four workers, one in each pass: one worker makes two passes in a step."""
    job = ["--steps=3", "--batch-size=5", "--max-length=64", "--micro-batch-tokens=64", "--eval-share=0", *flags]
    given = llama(folder, "466M"), text(folder, 50_000), folder / "out"
    alone, expected = finetune(*given, *job)
    split, found = finetune(*given, *job, "--workers=4", "--shard=parameters")
    print(f"The largest sharded worker has {max(split['worker']) / alone['driver'][0]:.1%} of one worker's memory")
    print("The first worker sent, in GiB:", *(f"{row['sent_bytes'] / GIB:.2f}" for row in found))
    print("Losses:", *(f"{a['loss']:.6f} and {b['loss']:.6f};" for a, b in zip(expected, found, strict=True)))


def traffic(folder: Path, flags: list[str]) -> None:
    job = ["--steps=2", "--batch-size=2", "--max-length=64", "--eval-share=0", "--workers=2", *flags]
    for options in (
        ["--shard=optimizer"],
        ["--shard=optimizer", "--exchange-precision=bfloat16"],
        ["--shard=parameters"],
        ["--shard=parameters", "--lora=8", "--frozen-weights=4bit"],
    ):
        rows = finetune(llama(folder, "466M"), text(folder, 50_000), folder / "out", *job, *options)[1]
        print(*options, f"sent {rows[-1]['sent_bytes'] / GIB:.2f} GiB in a step of one pass", flush=True)


def quality(folder: Path, flags: list[str]) -> None:
    job = ["--lora=8", "--steps=40", "--batch-size=2", "--max-length=128", "--eval-share=0.05", "--eval-first", *flags]
    losses = []
    for form in ("float32", "4bit"):
        rows = finetune(SMALL, text(folder, 200_000), folder / "out", *job, f"--frozen-weights={form}")[1]
        losses.append(rows[-1]["eval_loss"])
        print(f"{form}: held-out loss {rows[0]['eval_loss']:.4f} before, and {losses[-1]:.4f} after")
    print(f"4 bits cost {losses[1] / losses[0] - 1:.2%}")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (lora, qlora, sharded, traffic, quality)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=[*cases, "make"])
    parser.add_argument("--folder", type=Path, default=Path("large-models"))
    parser.add_argument("--size", choices=SIZES, default="466M", help="of the model to make")
    arguments, others = parser.parse_known_args()  # The others go to `ferrule finetune`.
    arguments.folder.mkdir(exist_ok=True)
    if arguments.case == "make":
        make(arguments.folder, arguments.size)
    else:
        cases[arguments.case](arguments.folder, others)
