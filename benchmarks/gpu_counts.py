"""Count what the CUDA provider would launch and move, with no GPU. It fails if a figure is short.

    python benchmarks/gpu_counts.py [decode encoder training tensor_cores] [--list]

The provider's host code runs on the tests' stand-in, which here records launches and computes nothing. A kernel is
taken to move each of its tensors once. A layer's figures are the difference between models of two layers and of one.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import ferrule
from ferrule import module as m
from ferrule.generation import Generator
from ferrule.graph import dims
from ferrule_ep_cuda import first_use
from ferrule_ep_cuda.blas import Gemm
from ferrule_simt.executable import SimtExecutable

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from gpu import models, stand_in

WIDTH = 768  # BERT-base's, in batches of 8 by 128 tokens.
HEADS = 12
BATCH = (8, 128)


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    bytes: int
    flops: int
    on_tensor_cores: bool


def kernels_of(executable: SimtExecutable) -> Iterator[Kernel]:
    module = executable.module
    frame = executable._frame
    sizes = {x.buffer: x.type.size * x.type.dtype.itemsize for x in (*module.inputs, *module.outputs)}
    sizes |= {x.buffer: x.size for x in module.body if isinstance(x, m.Alloc)}
    sizes |= {buffer: x.nbytes for buffer, x in module.constants.items()}
    counted = set()
    for queued in frame.queued:
        launch = executable._launches[queued.statement]
        buffers = {launch.buffers[slot][0] for slot in queued.call.slots}
        kind = frame.kinds[queued.statement]
        yield Kernel(
            f"{launch.work.node} ({launch.work.op})",
            kind,
            sum(dims.evaluate(sizes.get(buffer, 0), frame.sizes) for buffer in buffers),
            0 if queued.statement in counted else dims.evaluate(launch.work.flops, frame.sizes),
            "cuBLAS" in kind or "tensor cores" in kind,
        )
        # A second batch axis takes a call for each of its turns.
        turns = queued.launch.numbers[4] if isinstance(queued.call, Gemm) else 1
        yield from [Kernel(launch.work.node, kind, 0, 0, True)] * (turns - 1)
        counted.add(queued.statement)


def record(action: Callable[[], object]) -> list[Kernel]:
    found: list[Kernel] = []
    run = SimtExecutable.run

    def noting(executable: SimtExecutable, *arguments: Any) -> Any:
        results = run(executable, *arguments)
        if executable.module.name != first_use.GRAPH_NAME:
            found.extend(kernels_of(executable))
        return results

    with mock.patch.object(SimtExecutable, "run", noting):
        action()
    return found


def inference(data: bytes, feed: dict[str, np.ndarray]) -> list[Kernel]:
    options = ferrule.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = ferrule.InferenceSession(data, options, ["cuda"])
    return record(lambda: session.run(None, feed))


def training_step(data: bytes, rows: dict[str, np.ndarray]) -> list[Kernel]:
    from ferrule_ep_training import Trainer

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(data)
        settings = {"provider": "cuda", "precision": "bfloat16", "loss": "loss", "eval_share": 0, "progress": False}
        trainer = Trainer(
            Path(folder, "model.onnx"), rows, Path(folder, "out"), batch_size=BATCH[0], steps=1, **settings
        )
        return record(trainer.fit)


def one_layer(count: Callable[[int], list[Kernel]], is_listed: bool) -> tuple[int, int]:
    one, two = count(1), count(2)
    for kernel in one if is_listed else ():
        print(f"    {kernel.bytes / 1e6:7.1f} MB  {kernel.kind:30} {kernel.name}")
    return len(two) - len(one), sum(kernel.bytes for kernel in two) - sum(kernel.bytes for kernel in one)


def least_bytes() -> int:
    """Of a layer's six products and its attention, each reading its factors and writing its result in 16 bits."""
    activation = 2 * BATCH[0] * BATCH[1] * WIDTH
    return (4 * 2 + 2 * 5 + 4) * activation + 2 * 12 * WIDTH**2


Figures = Iterator[tuple[str, float, float]]  # A name, the figure, and the most that it may be.


def decode(parts: Any, is_listed: bool) -> Figures:
    for weights in ("float16", "int4"):
        with tempfile.TemporaryDirectory() as folder:
            models.language_folder(Path(folder), layers=4, width=256, vocabulary=5000, weights=weights)
            generator = Generator(folder, providers=["cuda"])
            steps = []
            for length in (16, 1500):
                stream = iter(generator.stream([0] * length, max_tokens=16, temperature=1.0, end_tokens=[]))
                for _ in range(12):
                    parts.runtime.calls.clear()
                    next(stream)
                steps.append(parts.runtime.calls.copy())
                del stream
        yield (
            f"decoding, {weights}: launches for a token",
            max(x["launchKernel"] + x["cublasLtMatmul"] + x["graphLaunch"] for x in steps),
            1,
        )
        print(f"decoding, {weights}: {steps[0]['bytes copied']} bytes are copied for a token")
        yield (
            f"decoding, {weights}: further bytes at depth 1,500",
            steps[1]["bytes copied"] - steps[0]["bytes copied"],
            0,
        )


def encoder(parts: Any, is_listed: bool) -> Figures:
    feed = models.tokens(*BATCH, 9)
    count, moved = one_layer(lambda n: inference(models.encoder(n, WIDTH, HEADS, 9, dtype=np.float16), feed), is_listed)
    yield "an encoder layer in float16: kernels", count, 10
    yield "an encoder layer in float16: bytes, over the least", moved / least_bytes(), 1.5


def training(parts: Any, is_listed: bool) -> Figures:
    rows = models.tokens(*BATCH, 9) | {"labels": np.zeros(BATCH[0], np.int64)}
    count, moved = one_layer(lambda n: training_step(models.encoder(n, WIDTH, HEADS, 9, classes=3), rows), is_listed)
    optimizer = 12 * WIDTH**2 * 4 * 7  # AdamW reads four float32 numbers for each weight, and writes three.
    yield "its training step in bfloat16: kernels", count, 35
    yield "its training step in bfloat16: bytes, over the least", moved / (3 * least_bytes() + optimizer), 1.5


def tensor_cores(parts: Any, is_listed: bool) -> Figures:
    tokens = np.zeros(BATCH, np.int64)
    cases = {
        "minilm": inference(models.encoder(vocabulary=9), models.tokens(*BATCH, 9)),
        "resnet50": inference(models.residual_network(), {"image": np.zeros((8, 3, 224, 224), np.float32)}),
        "a Llama's training step": training_step(
            models.llama(2, WIDTH, HEADS, 4, 4096, loss=True), {"input_ids": tokens, "labels": tokens}
        ),
    }
    for name, kernels in cases.items():
        share = sum(x.flops for x in kernels if not x.on_tensor_cores) / sum(x.flops for x in kernels)
        yield f"{name}: percent of the FLOP off tensor cores", 100 * share, 5


def main() -> int:
    jobs = {job.__name__: job for job in (decode, encoder, training, tensor_cores)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(jobs))
    parser.add_argument("--list", action="store_true", help="Show each kernel.")
    arguments = parser.parse_args()
    os.environ["FERRULE_CACHE_DIR"] = "off"
    is_short = False
    with contextlib.ExitStack() as stack:
        parts = stack.enter_context(stand_in.installed(None))
        for name in arguments.jobs or jobs:
            for title, figure, most in jobs[name](parts, arguments.list):
                print(f"{title}: {figure:.3g} (at most {most}){' SHORT' * (figure > most)}", flush=True)
                is_short |= figure > most
    return is_short


if __name__ == "__main__":
    sys.exit(main())
