"""Time the CUDA provider on a MiniLM-sized encoder, beside onnxruntime's CUDA provider or else PyTorch.

    python benchmarks/gpu_speed.py [--rounds N]

All take host arrays and give host arrays, in float32 with TF32 allowed. The weights are random, so nothing is
downloaded. Then a forward and backward pass in bfloat16 races PyTorch's. Each target is 1.2 times the peer's speed.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from ferrule.providers import move

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from gpu import models
from gpu.gradients import gradient_step

Run = Callable[[dict[str, np.ndarray]], np.ndarray]

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 6, 384, 12, 30522, 128
CLASSES = 3
TARGETS = {1: 1.2, 32: 1.2}
TRAINING_BATCH = 32


def onnxruntime_peer(data: bytes) -> Run | None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError:
        return None
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return None
    session = onnxruntime.InferenceSession(data, providers=["CUDAExecutionProvider"])
    return (lambda feed: session.run(None, feed)[0]) if session.get_providers()[0] == "CUDAExecutionProvider" else None


def torch_peer(device: str = "cuda", *, trains: bool = False) -> Run | None:
    try:
        import torch
        from torch.nn import functional
    except ImportError:
        return None
    if device == "cuda" and not torch.cuda.is_available():
        return None
    torch.set_float32_matmul_precision("high")
    w = {name: torch.from_numpy(x).to(device) for name, x in models.encoder_weights(LAYERS, WIDTH, VOCABULARY).items()}

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, w[f"{name}_w"].T, w[f"{name}_b"])

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, (WIDTH,), w[f"{name}_w"], w[f"{name}_b"])

    def forward(feed: dict[str, np.ndarray]) -> Any:
        ids, seen = (torch.from_numpy(feed[name]).to(device) for name in ("input_ids", "attention_mask"))
        x, mask = w["table"][ids], (1.0 - seen[:, None, None]) * -10000
        for n in range(LAYERS):
            q, k, v = (linear(x, f"{name}{n}").unflatten(-1, (HEADS, -1)).transpose(1, 2) for name in "qkv")
            attended = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            x = norm(linear(attended, f"o{n}") + x, f"first{n}")
            x = norm(linear(functional.gelu(linear(x, f"up{n}")), f"down{n}") + x, f"second{n}")
        return x

    @torch.inference_mode()
    def run(feed: dict[str, np.ndarray]) -> np.ndarray:
        return forward(feed).cpu().numpy()

    head = torch.from_numpy(models.head_weight(WIDTH, CLASSES)).to(device)
    trained = [x.requires_grad_(trains) for x in (*w.values(), head)]

    def train(feed: dict[str, np.ndarray]) -> np.ndarray:
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(forward(feed).mean(1) @ head, torch.from_numpy(feed["labels"]).to(device))
        torch.autograd.grad(loss, trained)
        return loss.detach().cpu().numpy()

    return train if trains else run


def ferrule_run(data: bytes, *, is_captured: bool) -> Run:
    options = ferrule.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ferrule.InferenceSession(data, options, [("cuda", {"enable_cuda_graph": is_captured})])
    graphs = {batch: ferrule.RunOptions() for batch in TARGETS}
    for batch, graph in graphs.items():
        graph.add_run_config_entry("gpu_graph_id", str(batch))
    return lambda feed: session.run(None, feed, graphs[len(feed["input_ids"])])[0]


def compare(rounds: int, length: int = LENGTH, warm_up: int = 10) -> None:
    data = models.encoder(LAYERS, WIDTH, HEADS, VOCABULARY)
    runs = {"Ferrule": ferrule_run(data, is_captured=False), "Ferrule, CUDA graph": ferrule_run(data, is_captured=True)}
    peer_name, peer = "onnxruntime", onnxruntime_peer(data)
    if peer is None:
        peer_name, peer = "PyTorch", torch_peer()
    if peer is None:
        print("Neither onnxruntime-gpu nor PyTorch can use the GPU, so there is no peer.")
    else:
        runs[peer_name] = peer
    cpu = ferrule.InferenceSession(data, providers=["cpu"])
    for batch, target in TARGETS.items():
        feed = models.tokens(batch, length)
        race(f"{batch:2} x {length}", runs, peer_name, feed, cpu.run(None, feed)[0], target, rounds, warm_up)


def compare_training(rounds: int, length: int = LENGTH, warm_up: int = 10) -> None:
    data = models.encoder(LAYERS, WIDTH, HEADS, VOCABULARY, CLASSES)
    step = gradient_step(data, "cuda", in_bfloat16=True)
    runs: dict[str, Run] = {"Ferrule": lambda feed: move(step(feed)[0], None)}
    if (peer := torch_peer(trains=True)) is not None:
        runs["PyTorch"] = peer
    feed = models.tokens(TRAINING_BATCH, length, VOCABULARY) | {"labels": np.arange(TRAINING_BATCH) % CLASSES}
    (expected,) = ferrule.InferenceSession(data, providers=["cpu"]).run(None, feed)
    race("training", runs, "PyTorch", feed, expected, 1.2, rounds, warm_up)


def race(
    title: str,
    runs: dict[str, Run],
    peer: str,
    feed: dict[str, np.ndarray],
    expected: np.ndarray,
    target: float,
    rounds: int,
    warm_up: int,
) -> None:
    times = {name: list[float]() for name in runs}
    for _ in range(warm_up + rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            result = run(feed)
            times[name].append(time.perf_counter() - start)
            if len(times[name]) == warm_up:
                np.testing.assert_allclose(result, expected, atol=0.05, err_msg=name)  # TF32 keeps 10 bits.
    medians = {name: statistics.median(own[warm_up:]) for name, own in times.items()}
    for name, seconds in medians.items():
        verdict = ""
        if peer in runs and name != peer:
            ratio = medians[peer] / seconds
            verdict = f"  {ratio:.2f} times {peer} (target {target}: {'met' if ratio >= target else 'missed'})"
        print(f"{title}  {name:20} {seconds * 1e3:8.3f} ms{verdict}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    compare(arguments.rounds)
    compare_training(arguments.rounds)
